#include "net/moe/client.h"

#include "net/moe/messages.h"

#include <stdlib.h>

struct pending_call {
    struct world *world;
    handle operation;
    char *uid;
    struct tensor_list inputs;
    struct moe_sender sender;
    struct tensor_reader outputs;
    bool malformed;
    struct error error;
    expert_reply_fn *done;
    void *context;
};

static void complete(void *context, struct outcome outcome)
{
    struct pending_call *call = context;
    if (!outcome.failure && !call->malformed)
        call->malformed = !tensor_reader_finish(&call->outputs, &call->error) ||
                          (call->outputs.list.count == 0 && !FAIL(&call->error, "the reply has no tensor"));
    if (call->malformed && outcome.failure != FAILURE_STOPPED)
        outcome = (struct outcome){FAILURE_MALFORMED, call->error.message};
    call->done(call->context, outcome, outcome.failure ? NULL : &call->outputs.list);
    tensor_reader_clear(&call->outputs);
    tensor_list_clear(&call->inputs);
    free(call->uid);
    free(call);
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    struct pending_call *call = context;
    call->malformed = reply && !moe_read(reply, NULL, &call->outputs, &call->error);
    complete(call, outcome);
}

static void on_chunk(void *context, struct payload *message)
{
    struct pending_call *call = context;
    call->malformed = !moe_read(message, NULL, &call->outputs, &call->error);
    if (call->malformed)
        world_cancel(call->world, call->operation);
    else
        world_grant(call->world, call->operation, message->size);
}

static void pump(void *context)
{
    struct pending_call *call = context;
    moe_sender_pump(&call->sender, call->world, call->operation);
}

handle expert_call(struct world *world, const struct expert_call *call)
{
    static const struct stream_events EVENTS = {.message = on_chunk, .writable = pump, .closed = complete};
    struct pending_call *pending = NEW(struct pending_call);
    pending->world = world;
    pending->outputs.limit_bytes = call->reply_limit_bytes;
    pending->done = call->done;
    pending->context = call->context;
    // Count the uncompressed size too, since the reply may come uncompressed and must also fit into a unary message.
    // hivemind answers bfloat16 at 4 bytes a value.
    size_t plain_bytes = 0;
    for (const struct tensor *input = call->inputs->items; input < call->inputs->items + call->inputs->count; input++)
        plain_bytes += tensor_count(input) * dtype_bytes(input->dtype == DTYPE_BFLOAT16 ? DTYPE_FLOAT32 : input->dtype);
    plain_bytes = MAX(plain_bytes, call->expected_reply_bytes);
    if (MAX(plain_bytes, tensor_list_bytes(call->inputs)) <= MOE_UNARY_MAX_BYTES)
        return world_call(world, &(struct call){.to = call->server,
                                                .name = call->direction == FORWARD ? MOE_FORWARD : MOE_BACKWARD,
                                                .request = moe_write(call->uid, call->inputs),
                                                .timeout_ns = call->timeout_ns,
                                                .done = on_reply,
                                                .context = pending});
    pending->uid = duplicate_text(call->uid);
    pending->inputs = tensor_list_share(call->inputs);
    pending->sender = (struct moe_sender){.uid = pending->uid, .tensors = &pending->inputs};
    pending->operation =
        world_open(world, call->server, call->direction == FORWARD ? MOE_FORWARD_STREAM : MOE_BACKWARD_STREAM,
                   &(struct stream_reader){&EVENTS, pending, MOE_CHUNK_BYTES, call->timeout_ns});
    pump(pending);
    return pending->operation;
}
