// The reducer averages the parts that this peer owns: hivemind's TensorPartReducer. A part is reduced once every sender
// that has not been dropped has delivered it. The sum is in the members' order, whoever came first.
#include "net/averaging/allreduce/internal.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

// The most that one stream may have delivered without having been answered.
#define STREAM_CREDIT_BYTES (8 * MIB)
#define SIGNS_OF_LIFE_PER_SILENCE 3
#define WEIGHT_MAX 1e30

struct delivery {
    size_t part, message_bytes;
};

// One stream from a sender.
struct incoming_stream {
    struct allreduce_service *service;
    struct reducer *reducer; // NULL until its group is known
    struct list link;        // in the service's early streams, or in the reducer's streams
    handle stream;
    struct peer_id peer;
    size_t member;
    struct payload *first_message; // kept until the stream has been routed
    ARRAY(struct delivery) deliveries;
    size_t answered;
    bool is_apiary, has_ended, holds_answers;
};

// One part that this peer owns.
struct slot {
    struct job job;
    struct reducer *reducer;
    struct contribution *contributions; // by member; NULL until the first comes
    size_t awaited;
    uint32_t missing; // 1 + the index of a member that is left out of the mean, or 0
    bool is_mean;     // its answers are the mean, and not differences to it
    enum {
        SLOT_OPEN,
        SLOT_REDUCING,
        SLOT_REDUCED
    } state;
};

struct sender_state {
    size_t deliveries, open_streams, absent_ticks;
    bool is_dropped, has_connected;
};

struct reducer {
    struct allreduce *allreduce;
    struct slot *slots;
    size_t count, unreduced;
    struct sender_state *senders; // by member
    struct list streams;
    handle ticker;
    bool gives_means; // this peer and all senders so far accept the mean as their answer
};

static struct world *world_of(const struct reducer *reducer)
{
    return reducer->allreduce->context->world;
}

static size_t member_count(const struct reducer *reducer)
{
    return reducer->allreduce->group->count;
}

static const struct part *part_of(const struct slot *slot)
{
    const struct allreduce *allreduce = slot->reducer->allreduce;
    return &allreduce->context->tensors.parts
                .items[first_part_of(allreduce, allreduce->group->own) + (size_t)(slot - slot->reducer->slots)];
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

// Answers go in the order in which the parts came on that stream.
static void answer(void *context)
{
    struct incoming_stream *incoming = context;
    struct reducer *reducer = incoming->reducer;
    if (!reducer || (incoming->holds_answers && !incoming->has_ended))
        return;
    for (; incoming->answered < incoming->deliveries.count; incoming->answered++) {
        const struct delivery *delivery = &incoming->deliveries.items[incoming->answered];
        struct slot *slot = &reducer->slots[delivery->part];
        if (slot->state != SLOT_REDUCED || !has_delivered(slot, incoming->member))
            return;
        struct tensor *delta = &slot->contributions[incoming->member].tensor;
        Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
        fields.code = CODE_AVERAGED_PART;
        fields.missing = incoming->is_apiary ? slot->missing : 0;
        fields.is_mean = slot->is_mean;
        struct payload *message = averaging_write_data(&fields, delta);
        size_t size = message->size;
        if (world_send(world_of(reducer), incoming->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
        reducer->allreduce->group->members[incoming->member].bytes_sent += size;
        payload_release(delta->data);
        delta->data = NULL;
        world_grant(world_of(reducer), incoming->stream, incoming->holds_answers ? 0 : delivery->message_bytes);
    }
    if (incoming->has_ended)
        world_finish(world_of(reducer), incoming->stream);
}

static void reduce(struct job *job, struct device_queue *queue)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    slot->is_mean =
        slot->is_mean && part_reduce_to_mean(part_of(slot), slot->contributions, member_count(slot->reducer));
    if (!slot->is_mean)
        part_reduce(part_of(slot), queue, slot->contributions, member_count(slot->reducer),
                    slot->reducer->allreduce->context->options.alpha);
}

static void on_reduced(struct job *job, enum failure failure)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    struct reducer *reducer = slot->reducer;
    slot->state = SLOT_REDUCED;
    for (size_t member = 0; member < member_count(reducer); member++) {
        const struct contribution *each = &slot->contributions[member];
        if (each->is_bad || (failure && !each->is_own))
            reducer_drop_sender(reducer, member,
                                failure ? outcome_of(failure).detail
                                        : "it sent a part of the wrong size, or one that is not finite");
        reducer->allreduce->has_changed_values |= each->tensor.data != NULL;
        slot->missing = each->tensor.data || each->is_own ? slot->missing : (uint32_t)member + 1;
    }
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        answer(incoming);
    if (--reducer->unreduced == 0)
        world_cancel(world_of(reducer), reducer->ticker);
    allreduce_release(reducer->allreduce);
}

static void count_arrival(struct slot *slot)
{
    if (--slot->awaited > 0)
        return;
    struct allreduce *allreduce = slot->reducer->allreduce;
    *contribution_to(slot, allreduce->group->own) = (struct contribution){.weight = allreduce->weight, .is_own = true};
    double floats = (double)(part_of(slot)->count * allreduce->group->count);
    slot->state = SLOT_REDUCING;
    slot->is_mean = slot->reducer->gives_means;
    // Each contribution is read. Then the mean is written and copied, or else a difference for each is written.
    double moved_floats =
        floats + (slot->is_mean ? 3 * (double)part_of(slot)->count : floats + (double)part_of(slot)->count);
    slot->job = (struct job){reduce, on_reduced, "reduce", .flops = 3 * floats, .bytes = moved_floats * sizeof(float)};
    slot->job.codec = allreduce->context->options.codec;
    slot->job.coded_bytes =
        2 * (floats - (double)part_of(slot)->count) * sizeof(float); // each part in, and its delta out
    allreduce->pending++;
    averaging_compute(allreduce->context, &slot->job);
}

void reducer_drop_sender(struct reducer *reducer, size_t member, const char *cause)
{
    if (reducer->senders[member].is_dropped)
        return;
    reducer->senders[member].is_dropped = true;
    allreduce_lose(reducer->allreduce, member, "as a sender, %s", cause);
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        if (incoming->member == member)
            world_cancel(world_of(reducer), incoming->stream);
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

// Returns NULL if it has taken the part, and else what is wrong with it.
static const char *take_part(struct incoming_stream *incoming, const Pb__AveragingData *fields, struct tensor tensor,
                             size_t message_bytes)
{
    struct reducer *reducer = incoming->reducer;
    struct sender_state *sender = &reducer->senders[incoming->member];
    size_t index = fields->part ? fields->part - 1 : sender->deliveries;
    if (!(fields->weight >= 0 && fields->weight < WEIGHT_MAX))
        return "its weight is negative or not finite";
    if (sender->is_dropped || index >= reducer->count || reducer->slots[index].state != SLOT_OPEN ||
        has_delivered(&reducer->slots[index], incoming->member))
        return "it sent a part that was not due";
    sender->deliveries++;
    *ARRAY_APPEND(incoming->deliveries) = (struct delivery){index, message_bytes};
    *contribution_to(&reducer->slots[index], incoming->member) = (struct contribution){tensor, fields->weight};
    count_arrival(&reducer->slots[index]);
    return NULL;
}

static void take_message(struct incoming_stream *incoming, const struct payload *message)
{
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    const char *fault = !fields       ? "it sent a malformed message"
                        : tensor.data ? take_part(incoming, fields, tensor, message->size)
                                      : NULL;
    if (fault) {
        payload_release(tensor.data);
        reducer_drop_sender(incoming->reducer, incoming->member, fault);
    }
    if (!tensor.data || incoming->holds_answers)
        world_grant(incoming->service->context->world, incoming->stream, message->size);
    arena_free(&arena);
}

static void refuse(struct incoming_stream *incoming, enum averaging_code code)
{
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = code;
    world_send(incoming->service->context->world, incoming->stream, averaging_write_data(&fields, NULL));
    world_finish(incoming->service->context->world, incoming->stream);
}

static void on_ended(void *context)
{
    struct incoming_stream *incoming = context;
    incoming->has_ended = true;
    if (!incoming->reducer && !incoming->first_message)
        refuse(incoming, CODE_INTERNAL_ERROR);
    answer(incoming);
}

static void join_reducer(struct incoming_stream *incoming, struct reducer *reducer)
{
    struct allreduce *allreduce = reducer->allreduce;
    incoming->reducer = reducer;
    // A stock sender that owns no part reads nothing until it has sent everything.
    incoming->holds_answers =
        !incoming->is_apiary && allreduce->ends[incoming->member] == first_part_of(allreduce, incoming->member);
    reducer->senders[incoming->member].has_connected = true;
    reducer->senders[incoming->member].open_streams++;
    list_append(&reducer->streams, &incoming->link);
    allreduce->pending++;
    world_grant(incoming->service->context->world, incoming->stream, STREAM_CREDIT_BYTES);
    take_message(incoming, incoming->first_message);
    answer(incoming);
}

// Hands a stream to the reducer of the group that its first message names, or holds it, or refuses it.
static void route(struct incoming_stream *incoming)
{
    struct allreduce_service *service = incoming->service;
    struct reducer *reducer = service->running ? service->running->reducer : NULL;
    if (service->is_expected && !service->running) {
        mark_reached(MARK_EARLY_PARTS);
        list_append(&service->early_streams, &incoming->link);
        return;
    }
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(incoming->first_message, &tensor, &arena);
    const struct group *group = reducer ? reducer->allreduce->group : NULL;
    while (group && incoming->member < group->count &&
           !peer_id_equal(&group->members[incoming->member].peer, &incoming->peer))
        incoming->member++;
    if (!fields || !group || !span_equal(proto_span(fields->group_id), group->id) || incoming->member == group->count) {
        mark_reached(MARK_WRONG_GROUP);
        refuse(incoming, CODE_BAD_GROUP_ID);
    } else if (fields->code != CODE_PART_FOR_AVERAGING || reducer->senders[incoming->member].is_dropped ||
               reducer->senders[incoming->member].open_streams == CONNECTIONS_MAX) {
        refuse(incoming, CODE_CANCELLED);
    } else {
        incoming->is_apiary = fields->is_apiary;
        reducer->gives_means &= fields->takes_mean != 0;
        join_reducer(incoming, reducer);
    }
    payload_release(tensor.data);
    payload_release(incoming->first_message);
    incoming->first_message = NULL;
    arena_free(&arena);
}

void reducer_route_early_streams(struct allreduce_service *service)
{
    for (struct incoming_stream *incoming;
         (incoming = LIST_POP(&service->early_streams, struct incoming_stream, link));)
        route(incoming);
}

static bool is_greeting(const struct payload *message)
{
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    bool is = fields && fields->is_apiary && !tensor.data;
    payload_release(tensor.data);
    arena_free(&arena);
    return is;
}

// The first message uses up all credit, so no second one comes before the stream has been routed.
static void on_message(void *context, struct payload *message)
{
    struct incoming_stream *incoming = context;
    if (incoming->reducer) {
        take_message(incoming, message);
    } else if (!incoming->first_message) {
        if (is_greeting(message))
            averaging_show_life(incoming->service->context->world, incoming->stream);
        incoming->first_message = payload_retain(message);
        route(incoming);
    }
}

static void on_closed(void *context, struct outcome outcome)
{
    struct incoming_stream *incoming = context;
    struct reducer *reducer = incoming->reducer;
    list_remove(&incoming->link);
    if (reducer) {
        struct sender_state *sender = &reducer->senders[incoming->member];
        // A sender that has delivered all parts counts, whether or not it stays for its answers.
        bool was_last = --sender->open_streams == 0;
        if (sender->deliveries < reducer->count && (outcome.failure || (was_last && !incoming->is_apiary)))
            reducer_drop_sender(reducer, incoming->member,
                                outcome.failure == FAILURE_TIMEOUT ? "it fell silent"
                                : outcome.failure                  ? outcome.detail
                                                                   : "it ended early");
        allreduce_release(reducer->allreduce);
    }
    payload_release(incoming->first_message);
    free(incoming->deliveries.items);
    free(incoming);
}

void reducer_handle_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, answer, on_closed};
    struct allreduce_service *service = context;
    struct incoming_stream *incoming = NEW(struct incoming_stream);
    *incoming = (struct incoming_stream){service, .stream = request->id, .peer = *request->from};
    world_accept(service->context->world, request->id,
                 &(struct stream_reader){&EVENTS, incoming, 1, service->context->options.silence_ns});
}

// Sends signs of life, so that senders who wait for a slower member do not take this peer for dead. It also drops
// members that have had no stream open for too long.
static void tick(void *context, enum failure failure)
{
    struct reducer *reducer = context;
    struct allreduce *allreduce = reducer->allreduce;
    for (size_t member = 0; member < member_count(reducer) && failure != FAILURE_CANCELLED; member++) {
        struct sender_state *sender = &reducer->senders[member];
        bool is_awaited = member != allreduce->group->own && sender->deliveries < reducer->count;
        sender->absent_ticks = sender->open_streams ? 0 : sender->absent_ticks + 1;
        if (is_awaited && (failure || sender->absent_ticks > SIGNS_OF_LIFE_PER_SILENCE *
                                                                 (allreduce->group->members[member].is_apiary ? 1 : 3)))
            reducer_drop_sender(reducer, member,
                                failure                 ? outcome_of(failure).detail
                                : sender->has_connected ? "it ended early"
                                                        : "it never sent anything");
    }
    LIST_EACH (incoming, &reducer->streams, struct incoming_stream, link)
        if (incoming->is_apiary && !failure)
            averaging_show_life(incoming->service->context->world, incoming->stream);
    if (failure || reducer->unreduced == 0)
        allreduce_release(allreduce);
    else
        reducer->ticker = world_after(
            world_of(reducer), allreduce->context->options.silence_ns / SIGNS_OF_LIFE_PER_SILENCE, tick, reducer);
}

struct reducer *reducer_start(struct allreduce *allreduce)
{
    size_t own = allreduce->group->own, count = allreduce->ends[own] - first_part_of(allreduce, own);
    struct reducer *reducer = NEW(struct reducer);
    *reducer = (struct reducer){allreduce, NEW_ARRAY(struct slot, count), count, count,
                                NEW_ARRAY(struct sender_state, allreduce->group->count)};
    list_init(&reducer->streams);
    reducer->gives_means = takes_mean(&allreduce->context->options);
    for (size_t i = 0; i < count; i++) {
        reducer->slots[i] = (struct slot){.reducer = reducer, .awaited = allreduce->group->count};
        count_arrival(&reducer->slots[i]); // this peer's own contribution
    }
    allreduce->pending++;
    reducer->ticker = world_after(world_of(reducer), allreduce->context->options.silence_ns / SIGNS_OF_LIFE_PER_SILENCE,
                                  tick, reducer);
    return reducer;
}

void reducer_free(struct reducer *reducer)
{
    for (size_t i = 0; i < reducer->count; i++) {
        for (size_t member = 0; reducer->slots[i].contributions && member < member_count(reducer); member++)
            payload_release(reducer->slots[i].contributions[member].tensor.data);
        free(reducer->slots[i].contributions);
    }
    free(reducer->slots);
    free(reducer->senders);
    free(reducer);
}
