#include "cli/real/survey/pings.h"

#include "cli/real/survey/messages.h"

#include <math.h>
#include <stdlib.h>

#define PINGS_PER_PEER 10
#define TIMEOUT_NS (10 * NS_PER_S)
// Pings that went out together would queue behind each other on a slow link.
#define SPACING_NS (3 * NS_PER_MS)

struct target {
    struct pings *pings;
    struct peer_id peer;
    unsigned answers;
    int64_t sent_ns;
};

struct pings {
    struct world *world;
    struct target targets[SURVEY_MACHINES_MAX];
    double round_trips_s[SURVEY_MACHINES_MAX];
    size_t count, unfinished;
    pings_done_fn *done;
    void *context;
};

static void answer_ping(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_copy_of((struct span){0}));
}

void pings_serve(struct world *world)
{
    world_serve(world, SURVEY_PING, HANDLER_CALL, answer_ping, world);
}

static void finish_target(struct pings *pings)
{
    if (--pings->unfinished > 0)
        return;
    pings->done(pings->context, pings->round_trips_s, pings->count);
    free(pings);
}

static timer_fn send_ping;

static void on_answer(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct target *target = context;
    struct pings *pings = target->pings;
    double *least_s = &pings->round_trips_s[target - pings->targets];
    if (!outcome.failure)
        *least_s = fmin(*least_s, to_seconds(world_now_ns(pings->world) - target->sent_ns));
    if (outcome.failure || ++target->answers == PINGS_PER_PEER)
        finish_target(pings);
    else
        world_after(pings->world, (int64_t)pings->count * SPACING_NS, send_ping, target);
}

// The first ping dials anew, since a connection that the other side has made does not show that this one can make any.
static void send_ping(void *context, enum failure failure)
{
    struct target *target = context;
    struct world *world = target->pings->world;
    if (failure || target->peer.size == 0 || peer_id_equal(&target->peer, &world->self)) {
        finish_target(target->pings);
        return;
    }
    target->sent_ns = world_now_ns(world);
    world_call(world, &(struct call){&target->peer, SURVEY_PING, payload_copy_of((struct span){0}), TIMEOUT_NS,
                                     .fresh_connection = target->answers == 0, .done = on_answer, .context = target});
}

void pings_start(struct world *world, const struct peer_id *peers, size_t count, pings_done_fn *done, void *context)
{
    struct pings *pings = NEW(struct pings);
    *pings = (struct pings){world, .count = count, .unfinished = count, .done = done, .context = context};
    for (size_t i = 0; i < count; i++) {
        pings->targets[i] = (struct target){pings, peers[i]};
        pings->round_trips_s[i] = NAN;
        world_after(world, (int64_t)i * SPACING_NS, send_ping, &pings->targets[i]);
    }
}
