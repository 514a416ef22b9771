#include "cli/real/loop_peer.h"

#include "base/log.h"

#include <event2/event.h>
#include <signal.h>

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)number;
    (void)what;
    struct loop_peer *loop_peer = context;
    if (loop_peer->on_signal)
        loop_peer->on_signal(loop_peer);
    else
        loop_peer_stop(loop_peer, loop_peer->status_on_signal);
}

bool loop_peer_open(struct loop_peer *loop_peer, struct device *device, struct error *error)
{
    static const int SIGNALS[] = {SIGINT, SIGTERM};
    if (!peer_flags_finish(&loop_peer->flags, error) ||
        !swarm_peer_open(&loop_peer->self, &loop_peer->flags.options, loop_peer->is_outside_dht, device, error))
        return false;
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(SIGNALS); i++) {
        loop_peer->signals[i] = evsignal_new(loop_peer->self.loop->events, SIGNALS[i], on_signal, loop_peer);
        event_add(loop_peer->signals[i], NULL);
    }
    return true;
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct loop_peer *loop_peer = context;
    if (!loop_peer->self.peer)
        return;
    if (joined.warning)
        log_warning("%s", joined.warning);
    if (!joined.error) {
        loop_peer->joined(loop_peer);
        return;
    }
    log_error("cannot join the swarm: %s", joined.error);
    loop_peer_stop(loop_peer, EXIT_FAILED);
}

int loop_peer_run(struct loop_peer *loop_peer, void (*joined)(struct loop_peer *loop_peer))
{
    loop_peer->joined = joined;
    swarm_peer_join(&loop_peer->self, on_joined, loop_peer);
    loop_run(loop_peer->self.loop);
    return loop_peer->exit_status;
}

void loop_peer_stop(struct loop_peer *loop_peer, int exit_status)
{
    if (loop_peer->self.peer)
        loop_peer->exit_status = exit_status;
    swarm_peer_stop(&loop_peer->self);
}

void loop_peer_print_ready(struct loop_peer *loop_peer)
{
    apiary_peer_info info = swarm_peer_describe(&loop_peer->self);
    peer_print_ready(&info, loop_peer->is_outside_dht);
}

void loop_peer_close(struct loop_peer *loop_peer)
{
    for (size_t i = 0; i < COUNT_OF(loop_peer->signals); i++)
        if (loop_peer->signals[i])
            event_free(loop_peer->signals[i]);
    swarm_peer_close(&loop_peer->self);
    peer_flags_free(&loop_peer->flags);
}
