// The transfer workload's receiver: fetches each tensor and checks its pattern.
#include "scenarios/workloads/transfer.h"
#include "scenarios/workloads/transfer_pattern.h"

#include <stdlib.h>

struct transfer_receiver {
    struct party party;
    handle round_request;
    unsigned awaited_regions;
    ARRAY(struct region *) first_regions;
};

// One call of TAKE_HANDLER.
struct taking {
    struct marking marking;
    struct party *party;
    handle request;
};

struct raw_stream {
    struct marking marking;
    struct party *party;
    struct peer_id sender;
    handle stream;
    struct flow *flow;
    bool started, closed, waiting; // `waiting` is set while a region or a job is pending
};

static uint64_t read_serial(const struct payload *message)
{
    uint8_t serial[SERIAL_BYTES];
    payload_read(message, 0, serial, sizeof serial);
    return read_big_endian(serial, sizeof serial);
}

static void end_taking(struct marking *marking, const char *fault)
{
    struct taking *taking = CONTAINER_OF(marking, struct taking, marking);
    if (fault)
        world_refuse(taking->party->world, taking->request, fault);
    else
        world_reply(taking->party->world, taking->request, payload_with_slices(0, 0));
    region_release(marking->region);
    free(taking);
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    struct taking *taking = context;
    if (!region || layout->dtype != DTYPE_INT8 || region->size != taking->party->size->bytes) {
        end_taking(&taking->marking, region ? "the tensor has another type or size" : outcome.detail);
        return;
    }
    taking->marking.region = region_retain(region);
    pattern_check(taking->party->world, &taking->marking);
}

static void on_take(void *context, const struct request *request)
{
    struct party *party = context;
    if (!party->pool || request->message->size <= SERIAL_BYTES) {
        world_refuse(party->world, request->id, "no round has begun, or the request is malformed");
        return;
    }
    uint8_t every_byte;
    payload_read(request->message, SERIAL_BYTES, &every_byte, 1);
    struct taking *taking = NEW(struct taking);
    taking->party = party;
    taking->request = request->id;
    taking->marking.serial = read_serial(request->message);
    taking->marking.every_byte = every_byte;
    taking->marking.done = end_taking;
    struct payload *reference =
        payload_part(request->message, SERIAL_BYTES + 1, request->message->size - SERIAL_BYTES - 1);
    transfer_fetch(party->node,
                   &(struct fetch){reference, party->pool, party->transport, party->size->bytes, on_fetched, taking});
    payload_release(reference);
}

// Returns true if the stream has closed. In that case `raw` is freed too, unless it is still waiting.
static bool free_if_closed(struct raw_stream *raw)
{
    if (!raw->closed)
        return false;
    if (!raw->waiting) {
        region_release(raw->marking.region);
        free(raw);
    }
    return true;
}

static void on_raw_received(void *context, struct outcome outcome)
{
    struct raw_stream *raw = context;
    flow_end(raw->flow, !outcome.failure);
    raw->flow = NULL;
    if (outcome.failure) {
        world_refuse(raw->party->world, raw->stream, outcome.detail);
        return;
    }
    raw->waiting = true;
    pattern_check(raw->party->world, &raw->marking);
}

static void invite_next(struct raw_stream *raw)
{
    struct party *party = raw->party;
    if (tensor_transport_hands_over(party->transport)) {
        region_release(raw->marking.region);
        raw->marking.region = region_bare(party->size->bytes);
    }
    struct error error;
    struct flow_options options = {party->world,     raw->stream,     &raw->sender, raw->marking.region,
                                   party->transport, on_raw_received, raw};
    if (!(raw->flow = inflow_start(&options, &error)))
        world_refuse(party->world, raw->stream, error.message);
}

static void on_raw_checked(struct marking *marking, const char *fault)
{
    struct raw_stream *raw = CONTAINER_OF(marking, struct raw_stream, marking);
    raw->waiting = false;
    marking->serial++;
    if (free_if_closed(raw))
        return;
    if (fault)
        world_refuse(raw->party->world, raw->stream, fault);
    else
        invite_next(raw);
}

static void on_raw_region(void *context, struct outcome outcome, struct region *region)
{
    struct raw_stream *raw = context;
    raw->waiting = false;
    raw->marking.region = region;
    if (free_if_closed(raw))
        return;
    if (region)
        invite_next(raw);
    else
        world_refuse(raw->party->world, raw->stream, outcome.detail);
}

static void on_raw_message(void *context, struct payload *message)
{
    struct raw_stream *raw = context;
    struct party *party = raw->party;
    if (raw->flow) {
        inflow_message(raw->flow, message);
    } else if (!raw->started && message->size == SERIAL_BYTES) {
        raw->started = true;
        raw->marking.serial = read_serial(message);
        raw->waiting = !tensor_transport_hands_over(party->transport);
        if (raw->waiting)
            region_take(party->pool, party->size->bytes, on_raw_region, raw);
        else
            invite_next(raw);
    }
}

static void on_raw_ended(void *context)
{
    struct raw_stream *raw = context;
    flow_end(raw->flow, true); // the last invitation only acknowledged a flow, so nothing is in flight
    raw->flow = NULL;
    world_finish(raw->party->world, raw->stream);
}

static void on_raw_closed(void *context, struct outcome outcome)
{
    (void)outcome; // the sender sees the same outcome and reports it
    struct raw_stream *raw = context;
    flow_end(raw->flow, false);
    raw->closed = true;
    free_if_closed(raw);
}

static void on_raw(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_raw_message, on_raw_ended, NULL, on_raw_closed};
    struct party *party = context;
    if (!party->pool) {
        world_refuse(party->world, request->id, "no round has begun");
        return;
    }
    struct raw_stream *raw = NEW(struct raw_stream);
    raw->party = party;
    raw->sender = *request->from;
    raw->stream = request->id;
    raw->marking.done = on_raw_checked;
    world_accept(party->world, request->id, &(struct stream_reader){&EVENTS, raw, FLOW_CREDIT_BYTES, NEVER_NS});
}

static void on_first_region(void *context, struct outcome outcome, struct region *region)
{
    struct transfer_receiver *receiver = context;
    if (region)
        *ARRAY_APPEND(receiver->first_regions) = region;
    else
        party_fail(&receiver->party, "allocate", outcome);
    if (--receiver->awaited_regions > 0)
        return;
    while (receiver->first_regions.count > 0)
        region_release(receiver->first_regions.items[--receiver->first_regions.count]);
    world_reply(receiver->party.world, receiver->round_request, payload_with_slices(0, 0));
}

// All of the pool's regions are allocated here, so that no timed test pays for first touching their memory.
static void on_round(void *context, const struct request *request)
{
    struct transfer_receiver *receiver = context;
    struct party *party = &receiver->party;
    uint8_t round[2] = {TRANSPORT_COUNT};
    struct error error;
    if (request->message->size == sizeof round)
        payload_read(request->message, 0, round, sizeof round);
    if (round[0] >= TRANSPORT_COUNT || round[1] >= party->params->size_count || receiver->awaited_regions) {
        world_refuse(party->world, request->id, "there is no such round");
    } else if (!party_begin_round(party, round[0], round[1], &error)) {
        world_refuse(party->world, request->id, error.message);
    } else if (tensor_transport_hands_over(party->transport)) {
        world_reply(party->world, request->id, payload_with_slices(0, 0));
    } else {
        receiver->round_request = request->id;
        for (; receiver->awaited_regions < party->size->depth; receiver->awaited_regions++)
            region_take(party->pool, party->size->bytes, on_first_region, receiver);
    }
}

static void on_watch(void *context, const struct request *request)
{
    struct party *party = context;
    struct stream_reader reader = party_watch_reader(party);
    world_accept(party->world, request->id, &reader);
    party_keep_watch(party, request->id);
}

struct transfer_receiver *transfer_receiver_begin(struct run *run)
{
    struct transfer_receiver *receiver = NEW(struct transfer_receiver);
    struct party *party = &receiver->party;
    if (party_start(party, run, RECEIVER_PEER)) {
        world_serve(party->world, WATCH_HANDLER, HANDLER_STREAM, on_watch, party);
        world_serve(party->world, ROUND_HANDLER, HANDLER_CALL, on_round, receiver);
        world_serve(party->world, TAKE_HANDLER, HANDLER_CALL, on_take, party);
        world_serve(party->world, RAW_HANDLER, HANDLER_STREAM, on_raw, party);
        run_send_to_other_side(run, json_pack("{s:b}", "listening", true));
    }
    return receiver;
}

void transfer_receiver_stopped(struct transfer_receiver *receiver)
{
    party_stopped(&receiver->party);
    free(receiver->first_regions.items);
    receiver->first_regions.items = NULL;
}
