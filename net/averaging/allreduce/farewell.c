// A peer that leaves an all-reduce tells each member that may own parts to go on without it. A stock reducer has no
// timeout by default, and would wait for ever.
#include "net/averaging/allreduce/internal.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// It vanishes beside any real weight.
#define TOKEN_WEIGHT 1e-30

struct farewell {
    struct allreduce *allreduce;
    size_t member, unsent;
    handle stream;
};

static struct world *world_of(const struct farewell *farewell)
{
    return farewell->allreduce->context->world;
}

// A stock reducer bans a sender whose first message has another code than PART_FOR_AVERAGING. But an auxiliary one that
// is left alone divides by a weight of 0, and would send the NaNs to its next group. So it gets a single 0 for each
// part, which it broadcasts to that part's size, with a token weight. It refuses those that are too many.
static struct payload *write_message(const struct farewell *farewell)
{
    static const float ZERO = 0;
    const struct group *group = farewell->allreduce->group;
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = CODE_CANCELLED;
    fields.group_id = proto_bytes(group->id);
    fields.is_apiary = true;
    if (group->members[farewell->member].mode != MODE_AUX || group->members[farewell->member].is_apiary)
        return averaging_write_data(&fields, NULL);
    fields.code = CODE_PART_FOR_AVERAGING;
    fields.weight = TOKEN_WEIGHT;
    struct tensor token = {DTYPE_FLOAT32, 1, {1}, payload_copy_of(span_of(&ZERO, sizeof ZERO))};
    struct payload *message = averaging_write_data(&fields, &token);
    payload_release(token.data);
    return message;
}

static void send_messages(void *context)
{
    struct farewell *farewell = context;
    for (; farewell->unsent > 0; farewell->unsent--) {
        struct payload *message = write_message(farewell);
        if (world_send(world_of(farewell), farewell->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
    }
    world_finish(world_of(farewell), farewell->stream);
}

static void on_message(void *context, struct payload *message)
{
    struct farewell *farewell = context;
    world_grant(world_of(farewell), farewell->stream, message->size);
}

static void on_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct farewell *farewell = context;
    struct allreduce *allreduce = farewell->allreduce;
    free(farewell);
    allreduce_release(allreduce);
}

handle farewell_send(struct allreduce *allreduce, size_t member)
{
    static const struct stream_events EVENTS = {.message = on_message, .writable = send_messages, .closed = on_closed};
    const struct averaging_context *context = allreduce->context;
    const struct group_member *to = &allreduce->group->members[member];
    struct farewell *farewell = NEW(struct farewell);
    *farewell = (struct farewell){allreduce, member,
                                  to->mode == MODE_AUX && !to->is_apiary ? context->exchanged->parts.count : 1};
    farewell->stream = world_open(context->world, &to->peer, context->reduce_handler,
                                  &(struct stream_reader){&EVENTS, farewell, STREAM_MESSAGE_MAX_BYTES,
                                                          STOCK_REDUCER_FACTOR * context->options.silence_ns});
    allreduce->pending++;
    send_messages(farewell);
    return farewell->stream;
}
