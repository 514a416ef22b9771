// Averages the parts that this peer owns. A part is reduced once every sender that is still in has delivered it, always
// in the order of the members, so the result does not depend on who came first.
#include "net/averaging/allreduce.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <math.h>
#include <stdlib.h>

// What one stream may have here, unanswered.
#define INLET_CREDIT_BYTES (8 * MIB)
#define SIGNS_OF_LIFE_PER_SILENCE 3
#define WEIGHT_MAX 1e30

struct delivery {
    size_t part, message_bytes;
};

// One stream from a sender.
struct inlet {
    struct averager *averager;
    struct reducer *reducer; // NULL until its group is known
    struct list link;        // in the averager's early inlets, or in the reducer's
    handle stream;
    struct peer_id peer;
    size_t member;
    struct payload *first_message; // while it is early
    ARRAY(struct delivery) deliveries;
    size_t answered;
    bool is_apiary, has_ended, holds_answers;
};

struct slot {
    struct job job;
    struct reducer *reducer;
    struct contribution *contributions; // by member; NULL until the first comes
    size_t awaited;
    uint32_t missing; // 1 + a member that it lacks
    bool is_mean;     // its answers are the mean, and not differences to it
    enum {
        SLOT_OPEN,
        SLOT_REDUCING,
        SLOT_REDUCED
    } state;
};

struct sender_state {
    size_t deliveries, open_inlets, absent_ticks;
    bool is_dropped, has_come;
};

struct reducer {
    struct allreduce *allreduce;
    struct slot *slots;
    size_t count, unreduced;
    struct sender_state *senders; // by member
    struct list inlets;
    handle ticker;
    bool gives_means; // this peer and all senders so far take them
};

static struct world *world_of(const struct reducer *reducer)
{
    return reducer->allreduce->averager->world;
}

static size_t member_count(const struct reducer *reducer)
{
    return reducer->allreduce->group->count;
}

static const struct part *part_of(const struct slot *slot)
{
    const struct allreduce *allreduce = slot->reducer->allreduce;
    return &allreduce->averager->parts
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
    struct inlet *inlet = context;
    struct reducer *reducer = inlet->reducer;
    if (!reducer || (inlet->holds_answers && !inlet->has_ended))
        return;
    for (; inlet->answered < inlet->deliveries.count; inlet->answered++) {
        const struct delivery *delivery = &inlet->deliveries.items[inlet->answered];
        struct slot *slot = &reducer->slots[delivery->part];
        if (slot->state != SLOT_REDUCED || !has_delivered(slot, inlet->member))
            return;
        struct tensor *delta = &slot->contributions[inlet->member].tensor;
        Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
        fields.code = CODE_AVERAGED_PART;
        fields.missing = inlet->is_apiary ? slot->missing : 0;
        fields.is_mean = slot->is_mean;
        struct payload *message = averaging_write_data(&fields, delta);
        size_t size = message->size;
        if (world_send(world_of(reducer), inlet->stream, message) == SEND_FULL) {
            payload_release(message);
            return;
        }
        reducer->allreduce->group->members[inlet->member].bytes_sent += size;
        payload_release(delta->data);
        delta->data = NULL;
        world_grant(world_of(reducer), inlet->stream, inlet->holds_answers ? 0 : delivery->message_bytes);
    }
    if (inlet->has_ended)
        world_finish(world_of(reducer), inlet->stream);
}

static void reduce(struct job *job, struct device_queue *queue)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    slot->is_mean =
        slot->is_mean && part_reduce_to_mean(part_of(slot), slot->contributions, member_count(slot->reducer));
    if (!slot->is_mean)
        part_reduce(part_of(slot), queue, slot->contributions, member_count(slot->reducer),
                    slot->reducer->allreduce->averager->options.alpha);
}

static void on_reduced(struct job *job, enum failure failure)
{
    struct slot *slot = CONTAINER_OF(job, struct slot, job);
    struct reducer *reducer = slot->reducer;
    slot->state = SLOT_REDUCED;
    for (size_t member = 0; member < member_count(reducer); member++) {
        const struct contribution *each = &slot->contributions[member];
        if (each->is_bad || (failure && !each->is_own))
            reducer_drop(reducer, member,
                         failure ? outcome_of(failure).detail
                                 : "it sent a part of the wrong size, or one that is not finite");
        reducer->allreduce->has_changed |= each->tensor.data != NULL;
        slot->missing = each->tensor.data || each->is_own ? slot->missing : (uint32_t)member + 1;
    }
    LIST_EACH (inlet, &reducer->inlets, struct inlet, link)
        answer(inlet);
    if (--reducer->unreduced == 0)
        world_cancel(world_of(reducer), reducer->ticker);
    allreduce_end_task(reducer->allreduce);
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
    slot->job.codec = allreduce->averager->options.codec;
    slot->job.coded_bytes =
        2 * (floats - (double)part_of(slot)->count) * sizeof(float); // each part in, and its delta out
    allreduce->tasks++;
    averager_compute(allreduce->averager, &slot->job);
}

void reducer_drop(struct reducer *reducer, size_t member, const char *cause)
{
    if (reducer->senders[member].is_dropped)
        return;
    reducer->senders[member].is_dropped = true;
    allreduce_lose(reducer->allreduce, member, "as a sender, %s", cause);
    LIST_EACH (inlet, &reducer->inlets, struct inlet, link)
        if (inlet->member == member)
            world_cancel(world_of(reducer), inlet->stream);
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

// NULL if it was taken, and else what is wrong with it.
static const char *take_part(struct inlet *inlet, const Pb__AveragingData *fields, struct tensor tensor,
                             size_t message_bytes)
{
    struct reducer *reducer = inlet->reducer;
    struct sender_state *sender = &reducer->senders[inlet->member];
    size_t index = fields->part ? fields->part - 1 : sender->deliveries;
    if (!(fields->weight >= 0 && fields->weight < WEIGHT_MAX))
        return "its weight is negative or not finite";
    if (sender->is_dropped || index >= reducer->count || reducer->slots[index].state != SLOT_OPEN ||
        has_delivered(&reducer->slots[index], inlet->member))
        return "it sent a part that was not due";
    sender->deliveries++;
    *ARRAY_APPEND(inlet->deliveries) = (struct delivery){index, message_bytes};
    *contribution_to(&reducer->slots[index], inlet->member) = (struct contribution){tensor, fields->weight};
    count_arrival(&reducer->slots[index]);
    return NULL;
}

static void take_message(struct inlet *inlet, const struct payload *message)
{
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(message, &tensor, &arena);
    const char *fault = !fields       ? "it sent a malformed message"
                        : tensor.data ? take_part(inlet, fields, tensor, message->size)
                                      : NULL;
    if (fault) {
        payload_release(tensor.data);
        reducer_drop(inlet->reducer, inlet->member, fault);
    }
    if (!tensor.data || inlet->holds_answers)
        world_grant(inlet->averager->world, inlet->stream, message->size);
    arena_free(&arena);
}

static void turn_away(struct inlet *inlet, enum averaging_code code)
{
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = code;
    world_send(inlet->averager->world, inlet->stream, averaging_write_data(&fields, NULL));
    world_finish(inlet->averager->world, inlet->stream);
}

static void on_ended(void *context)
{
    struct inlet *inlet = context;
    inlet->has_ended = true;
    if (!inlet->reducer && !inlet->first_message)
        turn_away(inlet, CODE_INTERNAL_ERROR);
    answer(inlet);
}

static void join_reducer(struct inlet *inlet, struct reducer *reducer)
{
    struct allreduce *allreduce = reducer->allreduce;
    inlet->reducer = reducer;
    // A stock sender that owns no part reads nothing until it has sent everything.
    inlet->holds_answers =
        !inlet->is_apiary && allreduce->ends[inlet->member] == first_part_of(allreduce, inlet->member);
    reducer->senders[inlet->member].has_come = true;
    reducer->senders[inlet->member].open_inlets++;
    list_append(&reducer->inlets, &inlet->link);
    allreduce->tasks++;
    world_grant(inlet->averager->world, inlet->stream, INLET_CREDIT_BYTES);
    take_message(inlet, inlet->first_message);
    answer(inlet);
}

// By its first message. While a step has yet to start its all-reduce, the stream waits.
static void place(struct inlet *inlet)
{
    struct averager *averager = inlet->averager;
    struct reducer *reducer = averager->allreduce ? averager->allreduce->reducer : NULL;
    if (averager->step && !averager->allreduce) {
        mark_reached(MARK_EARLY_PARTS);
        list_append(&averager->early_inlets, &inlet->link);
        return;
    }
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(inlet->first_message, &tensor, &arena);
    const struct group *group = reducer ? reducer->allreduce->group : NULL;
    while (group && inlet->member < group->count && !peer_id_equal(&group->members[inlet->member].peer, &inlet->peer))
        inlet->member++;
    if (!fields || !group || !span_equal(proto_span(fields->group_id), group->id) || inlet->member == group->count) {
        mark_reached(MARK_WRONG_GROUP);
        turn_away(inlet, CODE_BAD_GROUP_ID);
    } else if (fields->code != CODE_PART_FOR_AVERAGING || reducer->senders[inlet->member].is_dropped ||
               reducer->senders[inlet->member].open_inlets == CONNECTIONS_MAX) {
        turn_away(inlet, CODE_CANCELLED);
    } else {
        inlet->is_apiary = fields->is_apiary;
        reducer->gives_means &= fields->takes_mean != 0;
        join_reducer(inlet, reducer);
    }
    payload_release(tensor.data);
    payload_release(inlet->first_message);
    inlet->first_message = NULL;
    arena_free(&arena);
}

void inlets_settle_early(struct averager *averager)
{
    for (struct inlet *inlet; (inlet = LIST_POP(&averager->early_inlets, struct inlet, link));)
        place(inlet);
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

// The first message uses up all credit, so no second comes before it is placed.
static void on_message(void *context, struct payload *message)
{
    struct inlet *inlet = context;
    if (inlet->reducer) {
        take_message(inlet, message);
    } else if (!inlet->first_message) {
        if (is_greeting(message))
            averaging_show_life(inlet->averager->world, inlet->stream);
        inlet->first_message = payload_retain(message);
        place(inlet);
    }
}

static void on_closed(void *context, struct outcome outcome)
{
    struct inlet *inlet = context;
    struct reducer *reducer = inlet->reducer;
    list_remove(&inlet->link);
    if (reducer) {
        struct sender_state *sender = &reducer->senders[inlet->member];
        // One that has delivered everything has counted, whether or not it stays for its answers.
        bool was_last = --sender->open_inlets == 0;
        if (sender->deliveries < reducer->count && (outcome.failure || (was_last && !inlet->is_apiary)))
            reducer_drop(reducer, inlet->member,
                         outcome.failure == FAILURE_TIMEOUT ? "it fell silent"
                         : outcome.failure                  ? outcome.detail
                                                            : "it ended early");
        allreduce_end_task(reducer->allreduce);
    }
    payload_release(inlet->first_message);
    free(inlet->deliveries.items);
    free(inlet);
}

void handle_reduce(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, answer, on_closed};
    struct averager *averager = context;
    struct inlet *inlet = NEW(struct inlet);
    *inlet = (struct inlet){averager, .stream = request->id, .peer = *request->from};
    world_accept(averager->world, request->id,
                 &(struct stream_reader){&EVENTS, inlet, 1, averager->options.silence_ns});
}

// Senders that wait here for a slower one must not take this peer for dead. One that has no stream is dropped in time.
static void tick(void *context, enum failure failure)
{
    struct reducer *reducer = context;
    struct allreduce *allreduce = reducer->allreduce;
    for (size_t member = 0; member < member_count(reducer) && failure != FAILURE_CANCELLED; member++) {
        struct sender_state *sender = &reducer->senders[member];
        bool is_awaited = member != allreduce->group->own && sender->deliveries < reducer->count;
        sender->absent_ticks = sender->open_inlets ? 0 : sender->absent_ticks + 1;
        if (is_awaited && (failure || sender->absent_ticks > SIGNS_OF_LIFE_PER_SILENCE *
                                                                 (allreduce->group->members[member].is_apiary ? 1 : 3)))
            reducer_drop(reducer, member,
                         failure            ? outcome_of(failure).detail
                         : sender->has_come ? "it ended early"
                                            : "it never sent anything");
    }
    LIST_EACH (inlet, &reducer->inlets, struct inlet, link)
        if (inlet->is_apiary && !failure)
            averaging_show_life(inlet->averager->world, inlet->stream);
    if (failure || reducer->unreduced == 0)
        allreduce_end_task(allreduce);
    else
        reducer->ticker = world_after(
            world_of(reducer), allreduce->averager->options.silence_ns / SIGNS_OF_LIFE_PER_SILENCE, tick, reducer);
}

struct reducer *reducer_start(struct allreduce *allreduce)
{
    size_t own = allreduce->group->own, count = allreduce->ends[own] - first_part_of(allreduce, own);
    struct reducer *reducer = NEW(struct reducer);
    *reducer = (struct reducer){allreduce, NEW_ARRAY(struct slot, count), count, count,
                                NEW_ARRAY(struct sender_state, allreduce->group->count)};
    list_init(&reducer->inlets);
    reducer->gives_means = takes_mean(allreduce->averager);
    for (size_t i = 0; i < count; i++) {
        reducer->slots[i] = (struct slot){.reducer = reducer, .awaited = allreduce->group->count};
        count_arrival(&reducer->slots[i]); // this peer's own
    }
    allreduce->tasks++;
    reducer->ticker = world_after(world_of(reducer),
                                  allreduce->averager->options.silence_ns / SIGNS_OF_LIFE_PER_SILENCE, tick, reducer);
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
