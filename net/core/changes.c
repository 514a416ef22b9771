#include "net/core/changes.h"

#include <stdlib.h>

struct news {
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
    struct news *news = context;
    if (!failure && news->peer->network_events)
        news->peer->network_events->lost(news->peer->network_context, &news->other);
    free(news);
}

static void report(struct peer *peer, const struct peer_id *other, int64_t delay_ns, timer_fn *deliver)
{
    if (peer->stopping)
        return;
    struct news *news = NEW(struct news);
    *news = (struct news){peer, *other};
    world_after(&peer->world, delay_ns, deliver, news);
}

void peer_report_lost(struct peer *peer, const struct peer_id *other, int64_t delay_ns)
{
    report(peer, other, delay_ns, deliver_loss);
}

void world_observe_circuits(struct world *world, circuit_fn *accepted, void *context)
{
    peer_of(world)->circuit_accepted = accepted;
    peer_of(world)->circuit_context = context;
}

static void deliver_circuit(void *context, enum failure failure)
{
    struct news *news = context;
    if (!failure && news->peer->circuit_accepted)
        news->peer->circuit_accepted(news->peer->circuit_context, &news->other);
    free(news);
}

void peer_report_circuit(struct peer *peer, const struct peer_id *caller, int64_t delay_ns)
{
    report(peer, caller, delay_ns, deliver_circuit);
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
