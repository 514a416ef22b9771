// The reducer averages the parts that this peer owns: hivemind's TensorPartReducer. A part is reduced once every sender
// that has not been dropped has delivered it. The sum is in the members' order, whoever came first.
#include "compute/shadow_memo.h"
#include "net/averaging/allreduce/internal.h"
#include "net/marks.h"

#include <stdlib.h>

// The most that one stream may have delivered without having been answered.
#define STREAM_CREDIT_BYTES (8 * MIB)

// One part that this peer owns.
struct slot {
    struct job job;
    struct reducer *reducer;
    struct contribution *contributions; // by member; NULL until the first comes
    struct part stand_in;               // if this peer is leaving: a part without values, of the size that came first
    size_t awaited;
    int64_t delivered_ns; // when the latest came
    uint32_t missing;     // 1 + the index of a member that is left out of the mean, or 0
    bool is_mean;         // its answers are the mean, and not differences to it
    enum {
        SLOT_OPEN,
        SLOT_REDUCING,
        SLOT_REDUCED
    } state;
};

struct sender_state {
    size_t deliveries, open_streams;
    bool is_dropped;
};

struct reducer {
    struct allreduce *allreduce;
    struct slot *slots;
    size_t count, open_slots;
    struct sender_state *senders; // by member
    struct list streams;
    struct shadow_memo memo;
    bool gives_means; // this peer and all senders so far accept the mean as their answer
    // It keeps the all-reduce going while a slot is open. An atomic one lets go at its first loss, in a callback of its
    // own, since whoever drops a member still uses the all-reduce.
    bool is_abandoned;
};

static struct world *world_of(const struct reducer *reducer)
{
    return reducer->allreduce->context->world;
}

static size_t member_count(const struct reducer *reducer)
{
    return reducer->allreduce->group->count;
}

static size_t part_index_of(const struct slot *slot)
{
    const struct allreduce *allreduce = slot->reducer->allreduce;
    return first_part_of(allreduce, allreduce->group->own) + (size_t)(slot - slot->reducer->slots);
}

static const struct part *part_of(const struct slot *slot)
{
    if (slot->reducer->allreduce->plan.is_leaving)
        return &slot->stand_in;
    return &slot->reducer->allreduce->context->exchanged->parts.items[part_index_of(slot)];
}

static struct contribution *contribution_to(struct slot *slot, size_t member)
{
    if (!slot->contributions)
        slot->contributions = NEW_ARRAY(struct contribution, member_count(slot->reducer));
    return &slot->contributions[member];
}

static bool has_delivered(const struct slot *slot, size_t member)
{
    return slot->contributions && slot->contributions[member].tensor.data;
}

// If it is not, the stream notes the slot that it waits for.
static bool is_ready(struct incoming_stream *incoming, const struct delivery *delivery)
{
    for (size_t index = delivery->part; index < delivery->part + delivery->part_count; index++) {
        const struct slot *slot = &incoming->reducer->slots[index];
        incoming->awaited_slot = index;
        if (slot->state != SLOT_REDUCED || !has_delivered(slot, incoming->member))
            return false;
    }
    return true;
}

static struct payload *write_answer(const struct incoming_stream *incoming, const struct delivery *delivery)
{
    const struct reducer *reducer = incoming->reducer;
    const struct slot *slot = &reducer->slots[delivery->part];
    const struct tensor *answer = &slot->contributions[incoming->member].tensor;
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = CODE_AVERAGED_PART;
    fields.missing = incoming->is_apiary && !reducer->allreduce->plan.staging ? slot->missing : 0;
    fields.is_mean = slot->is_mean;
    if (delivery->part_count == 1)
        return averaging_write_data(&fields, answer);
    struct tensor bundle = shadow_resize(answer, delivery->part_count * part_of(slot)->count);
    struct payload *message = averaging_write_data(&fields, &bundle);
    payload_release(bundle.data);
    return message;
}

// Answers go in the order in which the parts came on that stream.
void reducer_send_answers(struct incoming_stream *incoming)
{
    struct reducer *reducer = incoming->reducer;
    if (incoming->holds_answers && !incoming->has_ended)
        return;
    for (; incoming->answered < incoming->deliveries.count; incoming->answered++) {
        const struct delivery *delivery = &incoming->deliveries.items[incoming->answered];
        if (!is_ready(incoming, delivery))
            return;
        struct payload *message = write_answer(incoming, delivery);
        size_t size = message->size;
        if (world_send(world_of(reducer), incoming->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
        reducer->allreduce->group->members[incoming->member].bytes_sent += size;
        for (size_t index = delivery->part; index < delivery->part + delivery->part_count; index++) {
            struct tensor *answer = &reducer->slots[index].contributions[incoming->member].tensor;
            payload_release(answer->data);
            answer->data = NULL;
        }
        incoming->unanswered_bytes -= delivery->message_bytes;
        world_grant(world_of(reducer), incoming->stream, incoming->holds_answers ? 0 : delivery->message_bytes);
    }
    if (incoming->has_ended)
        world_finish(world_of(reducer), incoming->stream);
}

// A stock or released sender clamps what does not fit float16. Its part is made malformed, so that it is left out.
static void spoil_clamped_parts(struct slot *slot)
{
    const struct group *group = slot->reducer->allreduce->group;
    for (size_t member = 0; member < group->count; member++)
        if (!group->members[member].info.is_known && tensor_may_be_clamped(&slot->contributions[member].tensor))
            slot->contributions[member].tensor.dtype = DTYPE_COUNT;
}

static void reduce(struct job *job, struct device_queue *queue)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    const struct allreduce *allreduce = slot->reducer->allreduce;
    const struct part *part = part_of(slot);
    spoil_clamped_parts(slot);
    struct shadow_memo *memo = &slot->reducer->memo;
    if (!shadow_memo_recall(memo, part, slot->contributions, allreduce->group->count, slot->is_mean)) {
        slot->is_mean = slot->is_mean && part_reduce_to_mean(part, queue, slot->contributions, allreduce->group->count);
        if (!slot->is_mean)
            part_reduce_to_deltas(part, queue, slot->contributions, allreduce->group->count);
        shadow_memo_keep(memo, part, slot->contributions, slot->is_mean);
    }
    if (allreduce->plan.is_leaving)
        return;
    struct contribution *own = &slot->contributions[allreduce->group->own];
    struct part_answer answer = {own->tensor, slot->is_mean};
    // The mean's own check has passed. A difference of finite values can still overflow.
    own->is_bad = allreduce->plan.staging ? !slot->is_mean && !part_accepts(part, &answer)
                                          : !part_apply(part, queue, &answer, allreduce->context->options.alpha);
}

static void take_own_answer(struct slot *slot, bool is_sound)
{
    struct allreduce *allreduce = slot->reducer->allreduce;
    struct tensor *own = &slot->contributions[allreduce->group->own].tensor;
    if (!is_sound)
        allreduce_lose(allreduce, allreduce->group->own, "", OWN_FAULT);
    if (is_sound && allreduce->plan.staging)
        allreduce_stage(allreduce, part_index_of(slot), (struct part_answer){*own, slot->is_mean});
    else
        payload_release(own->data);
    own->data = NULL;
}

static void on_reduced(struct job *job, enum failure failure)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    struct reducer *reducer = slot->reducer;
    struct allreduce *allreduce = reducer->allreduce;
    slot->state = SLOT_REDUCED;
    double total_weight = 0;
    for (size_t member = 0; member < member_count(reducer); member++) {
        const struct contribution *each = &slot->contributions[member];
        total_weight += each->tensor.data ? each->weight : 0;
        if (member == allreduce->group->own)
            continue;
        if (each->is_bad || failure) {
            struct error cause;
            describe_bad_tensor(&cause, part_of(slot), &each->tensor);
            reducer_drop_sender(reducer, member, failure ? outcome_of(failure).detail : cause.message);
        }
        allreduce->status.has_changed_values |= each->tensor.data && !allreduce->plan.staging;
        slot->missing = each->tensor.data ? slot->missing : (uint32_t)member + 1;
    }
    allreduce->status.has_no_weight |= total_weight == 0 && !slot->missing;
    take_own_answer(slot, !failure && !slot->contributions[allreduce->group->own].is_bad);
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        if (incoming->awaited_slot == (size_t)(slot - reducer->slots))
            reducer_send_answers(incoming);
    allreduce_release(allreduce);
}

static bool answers_with_mean(const struct slot *slot)
{
    const struct allreduce *allreduce = slot->reducer->allreduce;
    bool is_uncompressed = part_of(slot)->codec == CODEC_NONE;
    for (size_t member = 0; member < allreduce->group->count; member++)
        is_uncompressed &= slot->contributions[member].tensor.codec == CODEC_NONE;
    return allreduce->plan.encodes_means ||
           (is_uncompressed && (allreduce->plan.staging || slot->reducer->gives_means));
}

static void count_arrival(struct slot *slot)
{
    if (--slot->awaited > 0)
        return;
    struct allreduce *allreduce = slot->reducer->allreduce;
    const struct part *part = part_of(slot);
    *contribution_to(slot, allreduce->group->own) =
        (struct contribution){.weight = allreduce->plan.weight, .is_own = !allreduce->plan.is_leaving};
    slot->state = SLOT_REDUCING;
    slot->is_mean = answers_with_mean(slot);
    double own = (double)part->count, all = own * (double)allreduce->group->count;
    // Each contribution is read, and the mean or a difference for each is written. Unless it is staged, it is applied.
    double moved_floats = all + (slot->is_mean ? own : all) + (allreduce->plan.staging ? 0 : 2 * own);
    slot->job = (struct job){reduce, on_reduced, "reduce", .flops = 3 * all, .bytes = moved_floats * sizeof(float)};
    slot->job.codec = part->codec;
    slot->job.coded_bytes = (slot->is_mean ? all : 2 * (all - own)) * sizeof(float);
    // The last job takes over the reducer's hold on the all-reduce.
    allreduce->pending += --slot->reducer->open_slots > 0;
    averaging_compute(allreduce->context, &slot->job);
}

static void on_abandoned(void *context, enum failure failure)
{
    (void)failure;
    allreduce_release(context);
}

// A result that lacks a member will never be applied, so the open slots stay open.
static void abandon(struct reducer *reducer)
{
    if (!reducer->is_abandoned && reducer->open_slots > 0)
        world_after(world_of(reducer), 0, on_abandoned, reducer->allreduce);
    reducer->is_abandoned = true;
}

void reducer_drop_sender(struct reducer *reducer, size_t member, const char *cause)
{
    if (reducer->senders[member].is_dropped)
        return;
    reducer->senders[member].is_dropped = true;
    allreduce_lose(reducer->allreduce, member, "as a sender, ", cause);
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        if (incoming->member == member)
            world_cancel(world_of(reducer), incoming->stream);
    if (reducer->allreduce->plan.staging) {
        abandon(reducer);
        return;
    }
    for (struct slot *slot = reducer->slots; slot < reducer->slots + reducer->count; slot++) {
        if (slot->state == SLOT_OPEN && has_delivered(slot, member)) {
            payload_release(slot->contributions[member].tensor.data);
            slot->contributions[member].tensor.data = NULL;
            mark_reached(MARK_DELIVERY_VOIDED);
        } else if (slot->state == SLOT_OPEN) {
            count_arrival(slot);
        }
    }
}

static bool is_due(const struct slot *slot, size_t member)
{
    return slot->state == SLOT_OPEN && !has_delivered(slot, member);
}

// Returns how many parts from that slot on a tensor of so many values stands for. 0 if it fits no run of due parts.
static size_t count_bundled(const struct slot *slot, size_t member, size_t value_count)
{
    const struct reducer *reducer = slot->reducer;
    const struct part *part = part_of(slot);
    if (value_count == part->count)
        return 1;
    size_t count = part->count && value_count % part->count == 0 ? value_count / part->count : 0;
    if (count > MIN(reducer->allreduce->bundles.side_by_side, (size_t)(reducer->slots + reducer->count - slot)) ||
        parts_count_joinable(part, count) != count)
        return 0;
    for (size_t i = 1; i < count; i++)
        if (!is_due(&slot[i], member))
            return 0;
    return count;
}

static void fill_slot(struct slot *slot, size_t member, struct contribution contribution)
{
    struct reducer *reducer = slot->reducer;
    reducer->senders[member].deliveries++;
    *contribution_to(slot, member) = contribution;
    if (slot->awaited == 1 && member_count(reducer) > 2)
        monitor_blame(reducer->allreduce, member, slot->delivered_ns);
    slot->delivered_ns = world_now_ns(world_of(reducer));
    if (!reducer->is_abandoned)
        count_arrival(slot);
}

// Returns NULL if it has taken the part, and else what is wrong with it.
static const char *take_part(struct incoming_stream *incoming, const Pb__AveragingData *fields, struct tensor tensor,
                             size_t message_bytes, struct error *cause)
{
    struct reducer *reducer = incoming->reducer;
    struct sender_state *sender = &reducer->senders[incoming->member];
    size_t index = fields->part ? fields->part - 1 : sender->deliveries;
    if (!(fields->weight >= 0 && fields->weight < WEIGHT_MAX))
        return "its weight is negative, not finite, or 1e30 or more";
    if (index >= reducer->count)
        return "it sent more parts than this peer owns: all members need the same compression and part_size_bytes";
    struct slot *slot = &reducer->slots[index];
    if (sender->is_dropped || !is_due(slot, incoming->member))
        return "it sent a part that was not due";
    size_t count = tensor_count(&tensor);
    if (reducer->allreduce->plan.is_leaving && !slot->contributions && count <= STREAM_MESSAGE_MAX_BYTES)
        slot->stand_in = (struct part){count, {.size = count * sizeof(float)}};
    size_t part_count = count_bundled(slot, incoming->member, count);
    struct tensor each = part_count > 1 ? shadow_resize(&tensor, part_of(slot)->count) : tensor;
    if (part_count == 0 || !each.data) {
        describe_bad_tensor(cause, part_of(slot), &tensor);
        return cause->message;
    }
    if (part_count > 1)
        payload_release(tensor.data);
    if (incoming->answered == incoming->deliveries.count)
        incoming->awaited_slot = index;
    incoming->unanswered_bytes += message_bytes;
    *ARRAY_APPEND(incoming->deliveries) = (struct delivery){index, message_bytes, part_count};
    for (size_t i = 0; i < part_count; i++) {
        each.data = i > 0 ? payload_retain(each.data) : each.data;
        fill_slot(&slot[i], incoming->member, (struct contribution){each, fields->weight});
    }
    return NULL;
}

void reducer_take_message(struct incoming_stream *incoming, const struct payload *message)
{
    struct arena arena = {0};
    struct tensor tensor;
    struct error cause;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    const char *fault = !fields       ? "it sent a malformed message"
                        : tensor.data ? take_part(incoming, fields, tensor, message->size, &cause)
                                      : NULL;
    monitor_hear(incoming->reducer->allreduce, incoming->member);
    if (fault) {
        payload_release(tensor.data);
        reducer_drop_sender(incoming->reducer, incoming->member, fault);
    }
    if (!tensor.data || incoming->holds_answers)
        world_grant(world_of(incoming->reducer), incoming->stream, message->size);
    arena_free(&arena);
}

bool reducer_accepts_stream(const struct reducer *reducer, size_t member)
{
    return !reducer->senders[member].is_dropped && reducer->senders[member].open_streams < CONNECTIONS_MAX;
}

void reducer_add_stream(struct reducer *reducer, struct incoming_stream *incoming, bool takes_means)
{
    struct allreduce *allreduce = reducer->allreduce;
    incoming->reducer = reducer;
    // A stock sender that owns no part reads nothing until it has sent everything.
    incoming->holds_answers =
        !incoming->is_apiary && allreduce->plan.ends[incoming->member] == first_part_of(allreduce, incoming->member);
    reducer->gives_means &= takes_means;
    reducer->senders[incoming->member].open_streams++;
    list_append(&reducer->streams, &incoming->link);
    allreduce->pending++;
    world_grant(world_of(reducer), incoming->stream, STREAM_CREDIT_BYTES * allreduce->bundles.side_by_side);
}

void reducer_remove_stream(struct incoming_stream *incoming, struct outcome outcome)
{
    struct reducer *reducer = incoming->reducer;
    struct sender_state *sender = &reducer->senders[incoming->member];
    // A sender that has delivered all parts counts, whether or not it stays for its answers.
    bool was_last = --sender->open_streams == 0;
    if (sender->deliveries < reducer->count && (outcome.failure || (was_last && !incoming->is_apiary)))
        reducer_drop_sender(reducer, incoming->member, outcome.failure ? outcome.detail : "it ended early");
    allreduce_release(reducer->allreduce);
}

enum sender_wait reducer_wait_for(const struct reducer *reducer, size_t member)
{
    const struct sender_state *sender = &reducer->senders[member];
    bool owes_parts = sender->deliveries < reducer->count;
    if (sender->is_dropped || member == reducer->allreduce->group->own || (!sender->open_streams && !owes_parts))
        return WAIT_NONE;
    if (!sender->open_streams)
        return WAIT_FOR_STREAM;
    if (!owes_parts)
        return WAIT_FOR_END;
    // A stock sender goes on until it runs out of credit or of parts, and then waits for this peer.
    if (!reducer->allreduce->group->members[member].is_apiary)
        LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
            if (incoming->member == member &&
                (incoming->has_ended ||
                 (!incoming->holds_answers && incoming->unanswered_bytes >= STREAM_CREDIT_BYTES)))
                return WAIT_FOR_END;
    return WAIT_FOR_PARTS;
}

double reducer_progress(const struct reducer *reducer, size_t member)
{
    return (double)reducer->senders[member].deliveries / (double)reducer->count;
}

void reducer_send_keepalives(struct reducer *reducer)
{
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        if (incoming->is_apiary)
            averaging_show_life(world_of(reducer), incoming->stream);
}

struct reducer *reducer_start(struct allreduce *allreduce)
{
    size_t own = allreduce->group->own, count = allreduce->plan.ends[own] - first_part_of(allreduce, own);
    struct reducer *reducer = NEW(struct reducer);
    *reducer = (struct reducer){allreduce, NEW_ARRAY(struct slot, count), count, count,
                                NEW_ARRAY(struct sender_state, allreduce->group->count)};
    list_init(&reducer->streams);
    reducer->gives_means = takes_mean(&allreduce->context->options) && !allreduce->plan.is_leaving;
    allreduce->pending++;
    for (size_t i = 0; i < count; i++) {
        reducer->slots[i] = (struct slot){.reducer = reducer, .awaited = allreduce->group->count};
        count_arrival(&reducer->slots[i]); // this peer's own contribution
    }
    return reducer;
}

void reducer_free(struct reducer *reducer)
{
    for (size_t i = 0; i < reducer->count; i++) {
        for (size_t member = 0; reducer->slots[i].contributions && member < member_count(reducer); member++)
            payload_release(reducer->slots[i].contributions[member].tensor.data);
        free(reducer->slots[i].contributions);
    }
    shadow_memo_free(&reducer->memo);
    free(reducer->slots);
    free(reducer->senders);
    free(reducer);
}
