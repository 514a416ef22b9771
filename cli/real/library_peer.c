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

bool library_peer_start(struct library_peer *library_peer, struct error *error)
{
    apiary_error cause;
    sigset_t signals = ending_signals();
    if (!peer_flags_finish(&library_peer->flags, error))
        return false;
    signal(SIGPIPE, SIG_IGN);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    library_peer->peer = apiary_peer_start(&library_peer->flags.options, &cause);
    return library_peer->peer || FAIL(error, "%s", cause.message);
}

bool library_peer_pause(struct library_peer *library_peer, double duration_s)
{
    sigset_t signals = ending_signals();
    int64_t duration_ns = to_ns(duration_s);
    int number = sigtimedwait(&signals, NULL, &(struct timespec){duration_ns / NS_PER_S, duration_ns % NS_PER_S});
    library_peer->signal = number > 0 ? number : library_peer->signal;
    return !library_peer->signal;
}

apiary_status library_peer_await(struct library_peer *library_peer, apiary_task *task)
{
    apiary_status status = APIARY_PENDING;
    apiary_release(library_peer->task);
    library_peer->task = task;
    while (status == APIARY_PENDING && library_peer_pause(library_peer, 0))
        status = apiary_wait(task, SIGNAL_DELAY_MAX_S);
    return status;
}

bool library_peer_join(struct library_peer *library_peer)
{
    apiary_status status = library_peer_await(library_peer, apiary_join(library_peer->peer));
    if (status == APIARY_DONE && *apiary_message(library_peer->task))
        log_warning("%s", apiary_message(library_peer->task));
    else if (status == APIARY_FAILED)
        log_error("cannot join the swarm: %s", apiary_message(library_peer->task));
    return status == APIARY_DONE;
}

apiary_peer_info library_peer_describe(const struct library_peer *library_peer)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(library_peer->peer, &info);
    return info;
}

int library_peer_stop(struct library_peer *library_peer, int exit_status)
{
    apiary_release(library_peer->task);
    apiary_peer_stop(library_peer->peer);
    peer_flags_free(&library_peer->flags);
    return library_peer->signal ? 128 + library_peer->signal : exit_status;
}
