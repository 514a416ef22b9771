// Accepts the streams of rpc_aggregate_part, and hands each to the reducer of the group that its first message names.
// A stream that comes before this peer has started that all-reduce is held.
#include "net/averaging/allreduce/tree.h"
#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// A stream is held for this multiple of silence_ns at most, while it is not known whether its group will be this
// peer's.
#define HELD_FACTOR_MAX 12

static struct world *world_of(const struct incoming_stream *incoming)
{
    return incoming->service->context->world;
}

static void refuse(struct incoming_stream *incoming, enum averaging_code code)
{
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = code;
    list_remove(&incoming->link);
    world_send(world_of(incoming), incoming->stream, averaging_write_data(&fields, NULL));
    world_finish(world_of(incoming), incoming->stream);
}

static uint64_t attempt_of(struct span id, struct span group_id)
{
    return id.size < group_id.size + ATTEMPT_NUMBER_BYTES
               ? 0
               : read_big_endian(id.data + group_id.size, ATTEMPT_NUMBER_BYTES);
}

// An attempt's id begins with its group's, and attempts only go forward.
static bool is_still_to_come(const struct allreduce_service *service, struct span id)
{
    struct span group = service->group_id;
    if (service->outlook != OUTLOOK_CERTAIN)
        return service->outlook == OUTLOOK_POSSIBLE;
    return id.size >= group.size && memcmp(id.data, group.data, group.size) == 0 &&
           (!service->running || attempt_of(id, group) > attempt_of(service->running->group->id, group));
}

static void route_by(struct incoming_stream *incoming, const Pb__AveragingData *fields)
{
    struct allreduce *allreduce = incoming->service->running;
    bool is_running = fields && allreduce && span_equal(proto_span(fields->group_id), allreduce->group->id);
    incoming->member = is_running ? group_find(allreduce->group, &incoming->peer) : 0;
    if (fields && !is_running && is_still_to_come(incoming->service, proto_span(fields->group_id))) {
        mark_reached(MARK_EARLY_PARTS);
        list_append(&incoming->service->early_streams, &incoming->link);
    } else if (!is_running || !(allreduce->reducer || allreduce->tree) || incoming->member == allreduce->group->count) {
        mark_reached(MARK_WRONG_GROUP);
        refuse(incoming, CODE_BAD_GROUP_ID);
    } else if (allreduce->tree) {
        incoming->tree_stream = tree_streams_adopt(allreduce->tree_streams, incoming->member, incoming->stream);
        if (!incoming->tree_stream)
            refuse(incoming, CODE_CANCELLED);
    } else if (fields->code == CODE_CANCELLED || (allreduce->plan.is_leaving && fields->is_apiary)) {
        refuse(incoming, CODE_CANCELLED);
        reducer_drop_sender(allreduce->reducer, incoming->member, "it has left the group");
    } else if (fields->code != CODE_PART_FOR_AVERAGING ||
               !reducer_accepts_stream(allreduce->reducer, incoming->member)) {
        refuse(incoming, CODE_CANCELLED);
    } else {
        world_cancel(world_of(incoming), incoming->ticker);
        reducer_add_stream(allreduce->reducer, incoming, fields->takes_mean);
        reducer_take_message(incoming, incoming->first_message);
        reducer_send_answers(incoming);
        payload_release(incoming->first_message);
        incoming->first_message = NULL;
    }
}

// An Apiary sender's first message has no part. The keepalive that answers it gives that sender its round trip.
static void route(struct incoming_stream *incoming, bool is_new)
{
    struct arena arena = {0};
    struct tensor tensor;
    const Pb__AveragingData *fields = averaging_read_data(incoming->first_message, &tensor, &arena);
    incoming->is_apiary = fields && fields->is_apiary;
    if (is_new && incoming->is_apiary && !tensor.data)
        averaging_show_life(world_of(incoming), incoming->stream);
    route_by(incoming, fields);
    payload_release(tensor.data);
    arena_free(&arena);
}

void routing_route_early_streams(struct allreduce_service *service)
{
    // Streams that are held again go to the end of the list.
    size_t count = 0;
    LIST_EACH (incoming, &service->early_streams, struct incoming_stream, link)
        count++;
    while (count-- > 0)
        route(LIST_POP(&service->early_streams, struct incoming_stream, link), false);
}

// The first message uses up all credit, so no second one comes before the stream has been routed.
static void on_message(void *context, struct payload *message)
{
    struct incoming_stream *incoming = context;
    if (incoming->reducer) {
        reducer_take_message(incoming, message);
    } else if (incoming->tree_stream) {
        TREE_STREAM_EVENTS.message(incoming->tree_stream, message);
    } else if (!incoming->first_message) {
        peer_watch_reset(&incoming->watch, world_of(incoming));
        incoming->first_message = payload_retain(message);
        route(incoming, true);
    }
}

static void on_writable(void *context)
{
    struct incoming_stream *incoming = context;
    if (incoming->reducer)
        reducer_send_answers(incoming);
    else if (incoming->tree_stream)
        TREE_STREAM_EVENTS.writable(incoming->tree_stream);
}

static void on_ended(void *context)
{
    struct incoming_stream *incoming = context;
    incoming->has_ended = true;
    if (incoming->reducer)
        reducer_send_answers(incoming);
    else if (!incoming->first_message || incoming->tree_stream)
        refuse(incoming, CODE_INTERNAL_ERROR);
}

static void free_if_over(struct incoming_stream *incoming)
{
    if (!incoming->is_closed || incoming->ticker)
        return;
    payload_release(incoming->first_message);
    free(incoming->deliveries.items);
    free(incoming);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct incoming_stream *incoming = context;
    list_remove(&incoming->link);
    world_cancel(world_of(incoming), incoming->ticker);
    if (incoming->reducer)
        reducer_remove_stream(incoming, outcome);
    else if (incoming->tree_stream)
        TREE_STREAM_EVENTS.closed(incoming->tree_stream, outcome);
    incoming->is_closed = true;
    free_if_over(incoming);
}

// Runs until the stream has been routed. After that the all-reduce's monitor watches the sender.
static void tick(void *context, enum failure failure)
{
    struct incoming_stream *incoming = context;
    const struct allreduce_service *service = incoming->service;
    int64_t silence_ns = service->context->options.silence_ns;
    incoming->ticker = 0;
    if (failure || incoming->reducer || incoming->tree_stream || incoming->is_closed) {
        free_if_over(incoming);
        return;
    }
    bool is_held = list_is_linked(&incoming->link);
    // The leader's list may take far longer to come than another member's stream.
    bool awaits_list = service->context->has_leader && incoming->tick_count++ < HELD_FACTOR_MAX * CHECKS_PER_TIMEOUT;
    if (is_held && (service->outlook == OUTLOOK_CERTAIN || awaits_list)) {
        peer_watch_reset(&incoming->watch, world_of(incoming));
        if (incoming->is_apiary)
            averaging_show_life(world_of(incoming), incoming->stream);
    } else if (peer_watch_is_silent(&incoming->watch, world_of(incoming), &incoming->peer, silence_ns, EVIDENCE_BULK)) {
        if (is_held)
            refuse(incoming, CODE_BAD_GROUP_ID);
        else
            world_cancel(world_of(incoming), incoming->stream);
    }
    incoming->ticker = world_after(world_of(incoming), service->context->check_period_ns, tick, incoming);
}

void routing_handle_stream(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_message, on_ended, on_writable, on_closed};
    struct allreduce_service *service = context;
    struct world *world = service->context->world;
    struct incoming_stream *incoming = NEW(struct incoming_stream);
    *incoming = (struct incoming_stream){service, .stream = request->id, .peer = *request->from};
    peer_watch_reset(&incoming->watch, world);
    incoming->ticker = world_after(world, service->context->check_period_ns, tick, incoming);
    world_accept(world, request->id, &(struct stream_reader){&EVENTS, incoming, 1, NEVER_NS});
}
