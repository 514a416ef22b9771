#include "cli/real/loop_peer.h"

#include "base/log.h"

#include <event2/event.h>
#include <signal.h>

static void on_signal(evutil_socket_t number, short what, void *context)
{
    (void)number;
    (void)what;
    struct member *member = context;
    if (member->on_signal)
        member->on_signal(member);
    else
        member_stop(member, member->status_on_signal);
}

bool member_open(struct member *member, struct device *device, struct error *error)
{
    static const int SIGNALS[] = {SIGINT, SIGTERM};
    if (!peer_flags_finish(&member->flags, error) ||
        !swarm_peer_open(&member->self, &member->flags.options, member->is_outside_dht, device, error))
        return false;
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < COUNT_OF(SIGNALS); i++) {
        member->signals[i] = evsignal_new(member->self.loop->events, SIGNALS[i], on_signal, member);
        event_add(member->signals[i], NULL);
    }
    return true;
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct member *member = context;
    if (!member->self.peer)
        return;
    if (joined.warning)
        log_warning("%s", joined.warning);
    if (!joined.error) {
        member->joined(member);
        return;
    }
    log_error("cannot join the swarm: %s", joined.error);
    member_stop(member, EXIT_FAILED);
}

int member_run(struct member *member, void (*joined)(struct member *member))
{
    member->joined = joined;
    swarm_peer_join(&member->self, on_joined, member);
    loop_run(member->self.loop);
    return member->exit_status;
}

void member_stop(struct member *member, int exit_status)
{
    if (member->self.peer)
        member->exit_status = exit_status;
    swarm_peer_stop(&member->self);
}

void member_announce(struct member *member)
{
    apiary_peer_info info = swarm_peer_describe(&member->self);
    peer_announce(&info, member->is_outside_dht);
}

void member_close(struct member *member)
{
    for (size_t i = 0; i < COUNT_OF(member->signals); i++)
        if (member->signals[i])
            event_free(member->signals[i]);
    swarm_peer_close(&member->self);
    peer_flags_free(&member->flags);
}
