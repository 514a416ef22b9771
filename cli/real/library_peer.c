#include "cli/real/library_peer.h"

#include "base/log.h"

#include <signal.h>

#define SIGNAL_DELAY_MAX_S 0.05

static sigset_t ending_signals(void)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGINT);
    sigaddset(&signals, SIGTERM);
    return signals;
}

bool guest_start(struct guest *guest, struct error *error)
{
    apiary_error cause;
    sigset_t signals = ending_signals();
    if (!peer_flags_finish(&guest->flags, error))
        return false;
    signal(SIGPIPE, SIG_IGN);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    guest->peer = apiary_peer_start(&guest->flags.options, &cause);
    return guest->peer || FAIL(error, "%s", cause.message);
}

bool guest_pause(struct guest *guest, double duration_s)
{
    sigset_t signals = ending_signals();
    int64_t duration_ns = to_ns(duration_s);
    int number = sigtimedwait(&signals, NULL, &(struct timespec){duration_ns / NS_PER_S, duration_ns % NS_PER_S});
    guest->signal = number > 0 ? number : guest->signal;
    return !guest->signal;
}

apiary_status guest_await(struct guest *guest, apiary_task *task)
{
    apiary_status status = APIARY_PENDING;
    apiary_release(guest->task);
    guest->task = task;
    while (status == APIARY_PENDING && guest_pause(guest, 0))
        status = apiary_wait(task, SIGNAL_DELAY_MAX_S);
    return status;
}

bool guest_join(struct guest *guest)
{
    apiary_status status = guest_await(guest, apiary_join(guest->peer));
    if (status == APIARY_DONE && *apiary_message(guest->task))
        log_warning("%s", apiary_message(guest->task));
    else if (status == APIARY_FAILED)
        log_error("cannot join the swarm: %s", apiary_message(guest->task));
    return status == APIARY_DONE;
}

apiary_peer_info guest_describe(const struct guest *guest)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(guest->peer, &info);
    return info;
}

int guest_leave(struct guest *guest, int exit_status)
{
    apiary_release(guest->task);
    apiary_peer_stop(guest->peer);
    peer_flags_free(&guest->flags);
    return guest->signal ? 128 + guest->signal : exit_status;
}
