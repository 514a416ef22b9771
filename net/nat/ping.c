#include "net/nat/ping.h"

#include "net/nat/messages.h"
#include "net/nat/query.h"

#include <stdlib.h>

#define SERVING_IDLE_TIMEOUT_NS (60 * NS_PER_S)
// This leaves time for a lost SYN to be repeated.
#define TIMEOUT_NS (3 * NS_PER_S)
#define TIMEOUT_ROUND_TRIPS 8

struct echo {
    struct world *world;
    handle stream;
};

static void on_block(void *context, struct payload *block)
{
    struct echo *echo = context;
    if (world_send(echo->world, echo->stream, payload_retain(block)) == SEND_FULL) {
        payload_release(block);
        world_cancel(echo->world, echo->stream);
    }
    world_grant(echo->world, echo->stream, block->size);
}

static void on_ended(void *context)
{
    struct echo *echo = context;
    world_finish(echo->world, echo->stream);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    free(context);
}

static void on_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_block, on_ended, NULL, on_closed};
    struct echo *echo = NEW(struct echo);
    *echo = (struct echo){context, request->id};
    world_accept(echo->world, request->id, &(struct stream_reader){&EVENTS, echo, PING_BYTES, SERVING_IDLE_TIMEOUT_NS});
}

void ping_serve(struct world *world)
{
    world_serve(world, PING_PROTOCOL, HANDLER_STREAM, on_stream, world);
}

// The connection is authenticated, so the block need not be random.
struct payload *ping_block(void)
{
    static const uint8_t ZEROS[PING_BYTES];
    return payload_copy_of(span_of(ZEROS, sizeof ZEROS));
}

void ping_once(struct world *world, const struct peer_id *to, struct span address, reply_fn *done, void *context)
{
    query_start(world,
                &(struct call){to, PING_PROTOCOL, ping_block(), TIMEOUT_NS, .done = done, .context = context,
                               .round_trips = TIMEOUT_ROUND_TRIPS},
                address);
}
