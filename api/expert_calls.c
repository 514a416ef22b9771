// Implements apiary_call_experts and apiary_get_expert_info. The caller's thread copies and encodes the requests, and a
// job decodes the replies.
#include "api/peer.h"
#include "net/moe/fan_out.h"
#include "net/moe/messages.h"
#include "net/wire/hivemind.pb-c.h"
#include "net/wire/proto.h"

#include <stdlib.h>

#define CALL_TIMEOUT_NS (600 * NS_PER_S)
#define INFO_TIMEOUT_NS (60 * NS_PER_S)
#define REPLY_SIZE_FACTOR 8
#define REPLY_SLACK_BYTES (64 * MIB)
// The expected size may come from the server's own schema.
#define EXPECTED_MAX_BYTES (2 * GIB)
#define SAMPLES_MAX ((int64_t)1 << 28)
// Copying this much takes less than handing a job to another thread.
#define BRIEF_MAX_BYTES (256 * KIB)

struct calling {
    struct fan_out fan_out;
    struct job decoding;
    apiary_peer *peer;
    apiary_task *task;
    int64_t timeout_ns;
    struct arena arena;
};

static bool read_server(struct peer_id *id, const apiary_expert *expert, struct error *error)
{
    return caller_uid_check(expert->uid, error) &&
           ((expert->server && peer_id_from_text(id, span_of_text(expert->server))) ||
            FAIL(error, "the server of %s is not a peer's id", expert->uid));
}

static void calling_free(struct calling *calling)
{
    for (size_t i = 0; i < calling->fan_out.call_count; i++) {
        tensor_list_clear(&calling->fan_out.calls[i]->request);
        tensor_list_clear(&calling->fan_out.calls[i]->reply);
    }
    arena_free(&calling->arena);
    free(calling);
}

static void decode(struct job *job, struct device_queue *queue)
{
    (void)queue;
    const struct fan_out *fan_out = &CONTAINER_OF(job, struct calling, decoding)->fan_out;
    for (size_t i = 0; i < fan_out->call_count; i++) {
        struct fan_call *call = fan_out->calls[i];
        for (size_t j = 0; j < call->reply.count; j++)
            if (!tensor_to_plain(&call->reply.items[j], &call->failure) ||
                !tensor_make_contiguous(&call->reply.items[j], &call->failure))
                tensor_list_clear(&call->reply);
    }
}

static void on_decoded(struct job *job, enum failure failure)
{
    struct calling *calling = CONTAINER_OF(job, struct calling, decoding);
    apiary_task *task = calling->task;
    const char *message = NULL;
    size_t answered = 0;
    for (size_t i = 0; i < calling->fan_out.call_count; i++) {
        const struct fan_call *call = calling->fan_out.calls[i];
        apiary_reply reply = {0};
        if (call->reply.count && !failure)
            reply = (apiary_reply){NULL, task_keep_tensors(task, &call->reply), call->reply.count};
        else
            message = reply.error = arena_print(&task->arena, "%s: %s", call->uid,
                                                failure ? outcome_of(failure).detail : call->failure.message);
        answered += !reply.error;
        *ARRAY_APPEND(task->replies) = reply;
    }
    calling_free(calling);
    task_end(task, !message ? APIARY_DONE : answered ? APIARY_PARTIAL : APIARY_FAILED, message);
}

static void on_called(struct fan_out *fan_out)
{
    struct calling *calling = CONTAINER_OF(fan_out, struct calling, fan_out);
    size_t bytes = 0;
    for (size_t i = 0; i < fan_out->call_count; i++)
        bytes += tensor_list_bytes(&fan_out->calls[i]->reply);
    calling->decoding = (struct job){decode, on_decoded, "decode", .is_brief = bytes <= BRIEF_MAX_BYTES};
    world_compute(fan_out->world, &calling->decoding);
}

static void start_calling(void *context)
{
    struct calling *calling = context;
    if (peer_unready_reason(calling->peer)) {
        task_end(calling->task, APIARY_INVALID, peer_unready_reason(calling->peer));
        calling_free(calling);
        return;
    }
    struct world *world = calling->fan_out.world = dht_world(calling->peer->self.dht);
    calling->fan_out.deadline_ns = calling->timeout_ns ? world_now_ns(world) + calling->timeout_ns : NEVER_NS;
    fan_out_start(&calling->fan_out);
}

static bool read_samples(struct calling *calling, size_t *samples, const apiary_call *given, size_t row_count,
                         struct error *error)
{
    for (size_t row = 0; row < row_count; row++) {
        if (given->samples && (given->samples[row] < 0 || given->samples[row] >= SAMPLES_MAX))
            return FAIL(error, "the sample of row %zu is out of range", row);
        samples[row] = given->samples ? (size_t)given->samples[row] : row;
        calling->fan_out.sample_count = MAX(calling->fan_out.sample_count, samples[row] + 1);
    }
    return true;
}

static bool read_share(struct fan_call *call, const apiary_share *share, const apiary_call *given,
                       const struct tensor_list *tensors, struct error *error)
{
    size_t row_count = tensors->items[0].shape[0], plain_bytes = 0;
    if (!read_server(&call->server, &share->expert, error))
        return false;
    if (share->row_count == 0 || share->first_row > row_count || share->row_count > row_count - share->first_row)
        return FAIL(error, "the share of %s is empty, or is not within the %zu rows", share->expert.uid, row_count);
    for (size_t i = 0; i < tensors->count; i++) {
        enum codec codec = CODEC_NONE;
        if (given->compressions && !caller_codec_read("compression", given->compressions[i], &codec, error))
            return false;
        struct tensor *part = &call->request.items[call->request.count++];
        *part = tensor_rows(&tensors->items[i], share->first_row, share->row_count);
        plain_bytes += part->data->size;
        tensor_compress(part, codec);
    }
    call->expected_reply_bytes = MIN(given->reply_row_bytes, EXPECTED_MAX_BYTES / share->row_count) * share->row_count;
    call->reply_limit_bytes = REPLY_SIZE_FACTOR * MAX(plain_bytes, call->expected_reply_bytes) + REPLY_SLACK_BYTES;
    return true;
}

static bool read_shares(struct calling *calling, const apiary_call *given, const struct tensor_list *tensors,
                        struct error *error)
{
    size_t row_count = tensors->items[0].shape[0];
    if (tensors->count == 0)
        return FAIL(error, "a call needs a tensor");
    for (size_t i = 0; i < tensors->count; i++)
        if (tensors->items[i].rank == 0 || tensors->items[i].shape[0] != row_count || row_count > SAMPLES_MAX)
            return FAIL(error, "tensor %zu is %s, and each needs one row for each sample of the batch", i,
                        tensor_describe(&tensors->items[i]).text);
    size_t *samples = ARENA_ARRAY(&calling->arena, size_t, row_count);
    struct fan_call **calls = ARENA_ARRAY(&calling->arena, struct fan_call *, given->share_count);
    calling->fan_out.calls = calls;
    if (!read_samples(calling, samples, given, row_count, error))
        return false;
    for (const apiary_share *share = given->shares; share < given->shares + given->share_count; share++) {
        struct fan_call *call = calls[calling->fan_out.call_count++] = ARENA_ARRAY(&calling->arena, struct fan_call, 1);
        if (!read_share(call, share, given, tensors, error))
            return false;
        call->uid = arena_print(&calling->arena, "%s", share->expert.uid);
        call->samples = samples + share->first_row;
        call->sample_count = share->row_count;
    }
    return true;
}

apiary_task *apiary_call_experts(apiary_peer *peer, const apiary_call *call)
{
    struct calling *calling = NEW(struct calling);
    struct fan_out *fan_out = &calling->fan_out;
    struct tensor_list tensors = {0};
    struct error error;
    apiary_call given;
    fan_out->grace_ns = NEVER_NS;
    bool valid = options_read(&given, sizeof given, call, &error) &&
                 timeout_read("timeout", given.timeout_s, &calling->timeout_ns, &error) &&
                 timeout_read("timeout_after_k_min", given.timeout_after_k_min_s, &fan_out->grace_ns, &error) &&
                 caller_tensors_copy_list(&tensors, given.tensors, given.tensor_count, &error) &&
                 read_shares(calling, &given, &tensors, &error);
    tensor_list_clear(&tensors);
    if (!valid) {
        calling_free(calling);
        return task_invalid(error.message);
    }
    fan_out->direction = given.is_backward ? BACKWARD : FORWARD;
    fan_out->least_answers = given.k_min;
    fan_out->call_timeout_ns = calling->timeout_ns ? NEVER_NS : CALL_TIMEOUT_NS;
    fan_out->done = on_called;
    calling->peer = peer;
    apiary_task *task = calling->task = task_create();
    peer_run(peer, start_calling, calling);
    return task;
}

const apiary_reply *apiary_reply_at(const apiary_task *call, size_t index)
{
    return task_has_ended(call) && index < call->replies.count ? &call->replies.items[index] : NULL;
}

struct info_call {
    apiary_peer *peer;
    apiary_task *task;
    const char *uid;
    struct peer_id server;
    int64_t timeout_ns;
};

static void on_info(void *context, struct outcome outcome, struct payload *reply)
{
    apiary_task *task = context;
    const Pb__ExpertInfo *info = reply ? proto_unpack_payload(&pb__expert_info__descriptor, reply, &task->arena) : NULL;
    if (info)
        task->result = task_keep(task, proto_span(info->serialized_info));
    task_end(task, info ? APIARY_DONE : APIARY_FAILED, info ? NULL : reply ? "the reply is malformed" : outcome.detail);
}

static void ask_for_info(void *context)
{
    static const struct tensor_list NONE;
    const struct info_call *call = context;
    if (peer_unready_reason(call->peer))
        task_end(call->task, APIARY_INVALID, peer_unready_reason(call->peer));
    else
        world_call(dht_world(call->peer->self.dht),
                   &(struct call){&call->server, MOE_INFO, moe_write(call->uid, &NONE), call->timeout_ns,
                                  .done = on_info, .context = call->task});
}

apiary_task *apiary_get_expert_info(apiary_peer *peer, const apiary_expert *expert, double timeout_s)
{
    struct info_call call = {peer, .uid = expert->uid, .timeout_ns = INFO_TIMEOUT_NS};
    struct error error;
    if (!read_server(&call.server, expert, &error) || !timeout_read("timeout", timeout_s, &call.timeout_ns, &error))
        return task_invalid(error.message);
    call.task = task_create();
    peer_run(peer, ask_for_info, &call);
    return call.task;
}
