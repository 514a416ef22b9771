#include "net/core/changes.h"

#include <stdlib.h>

struct loss {
    struct peer *peer;
    struct peer_id other;
};

void world_observe(struct world *world, const struct network_events *events, void *context)
{
    peer_of(world)->network_events = events;
    peer_of(world)->network_context = context;
}

void world_watch(struct world *world, const struct peer_id *peer, int64_t period_ns)
{
    struct peer *self = peer_of(world);
    if (!self->stopping && self->backend->watch)
        self->backend->watch(self, peer, period_ns);
}

static void deliver_loss(void *context, enum failure failure)
{
    struct loss *loss = context;
    if (!failure && loss->peer->network_events)
        loss->peer->network_events->lost(loss->peer->network_context, &loss->other);
    free(loss);
}

void peer_report_lost(struct peer *peer, const struct peer_id *other, int64_t delay_ns)
{
    if (peer->stopping)
        return;
    struct loss *loss = NEW(struct loss);
    *loss = (struct loss){peer, *other};
    world_after(&peer->world, delay_ns, deliver_loss, loss);
}

static void deliver_move(void *context, enum failure failure)
{
    struct peer *peer = context;
    if (!failure && peer->network_events)
        peer->network_events->moved(peer->network_context);
}

void peer_report_moved(struct peer *peer)
{
    if (!peer->stopping)
        world_after(&peer->world, 0, deliver_move, peer);
}
