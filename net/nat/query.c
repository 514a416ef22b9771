#include "net/nat/query.h"

#include <stdlib.h>

struct query {
    struct world *world;
    handle stream;
    struct payload *reply;
    reply_fn *done;
    void *context;
};

static void on_reply(void *context, struct payload *message)
{
    struct query *query = context;
    query->reply = query->reply ? query->reply : payload_retain(message);
    world_cancel(query->world, query->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct query *query = context;
    if (query->reply && outcome.failure != FAILURE_STOPPED)
        query->done(query->context, outcome_of(FAILURE_NONE), query->reply);
    else
        query->done(query->context, outcome.failure ? outcome : outcome_of(FAILURE_DISCONNECTED), NULL);
    payload_release(query->reply);
    free(query);
}

handle query_start(struct world *world, const struct call *call, struct span address)
{
    static const struct stream_events EVENTS = {.message = on_reply, .closed = on_closed};
    struct query *query = NEW(struct query);
    *query = (struct query){world, .done = call->done, .context = call->context};
    query->stream =
        world_open(world, call->to, call->name,
                   &(struct stream_reader){&EVENTS, query, 1, call->timeout_ns, .round_trips = call->round_trips,
                                           .avoids_relays = true, .address = address});
    world_send(world, query->stream, call->request);
    return query->stream;
}
