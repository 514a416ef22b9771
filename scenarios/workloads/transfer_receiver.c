// The transfer workload's receiver: fetches each tensor and checks its pattern.
#include "scenarios/workloads/transfer.h"
#include "scenarios/workloads/transfer_pattern.h"

#include <stdlib.h>

struct transfer_receiver {
    struct transfer_peer transfer_peer;
    handle round_request;
    unsigned awaited_regions;
    ARRAY(struct region *) first_regions;
};

// One call of TAKE_HANDLER.
struct take_call {
    struct pattern_job pattern_job;
    struct transfer_peer *transfer_peer;
    handle request;
};

struct raw_stream {
    struct pattern_job pattern_job;
    struct transfer_peer *transfer_peer;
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

static void end_take_call(struct pattern_job *pattern_job, const char *fault)
{
    struct take_call *take_call = CONTAINER_OF(pattern_job, struct take_call, pattern_job);
    if (fault)
        world_refuse(take_call->transfer_peer->world, take_call->request, fault);
    else
        world_reply(take_call->transfer_peer->world, take_call->request, payload_with_slices(0, 0));
    region_release(pattern_job->region);
    free(take_call);
}

static void on_fetched(void *context, struct outcome outcome, const struct tensor_layout *layout, struct region *region)
{
    struct take_call *take_call = context;
    if (!region || layout->dtype != DTYPE_INT8 || region->size != take_call->transfer_peer->size->bytes) {
        end_take_call(&take_call->pattern_job, region ? "the tensor has another type or size" : outcome.detail);
        return;
    }
    take_call->pattern_job.region = region_retain(region);
    pattern_check(take_call->transfer_peer->world, &take_call->pattern_job);
}

static void on_take(void *context, const struct request *request)
{
    struct transfer_peer *transfer_peer = context;
    if (!transfer_peer->pool || request->message->size <= SERIAL_BYTES) {
        world_refuse(transfer_peer->world, request->id, "no round has begun, or the request is malformed");
        return;
    }
    uint8_t every_byte;
    payload_read(request->message, SERIAL_BYTES, &every_byte, 1);
    struct take_call *take_call = NEW(struct take_call);
    take_call->transfer_peer = transfer_peer;
    take_call->request = request->id;
    take_call->pattern_job.serial = read_serial(request->message);
    take_call->pattern_job.every_byte = every_byte;
    take_call->pattern_job.done = end_take_call;
    struct payload *reference =
        payload_part(request->message, SERIAL_BYTES + 1, request->message->size - SERIAL_BYTES - 1);
    transfer_fetch(transfer_peer->node, &(struct fetch){reference, transfer_peer->pool, transfer_peer->transport,
                                                        transfer_peer->size->bytes, on_fetched, take_call});
    payload_release(reference);
}

// Returns true if the stream has closed. In that case `raw` is freed too, unless it is still waiting.
static bool free_if_closed(struct raw_stream *raw)
{
    if (!raw->closed)
        return false;
    if (!raw->waiting) {
        region_release(raw->pattern_job.region);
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
        world_refuse(raw->transfer_peer->world, raw->stream, outcome.detail);
        return;
    }
    raw->waiting = true;
    pattern_check(raw->transfer_peer->world, &raw->pattern_job);
}

static void invite_next(struct raw_stream *raw)
{
    struct transfer_peer *transfer_peer = raw->transfer_peer;
    if (tensor_transport_hands_over(transfer_peer->transport)) {
        region_release(raw->pattern_job.region);
        raw->pattern_job.region = region_create_empty(transfer_peer->size->bytes);
    }
    struct error error;
    struct flow_options options = {transfer_peer->world,     raw->stream,     &raw->sender, raw->pattern_job.region,
                                   transfer_peer->transport, on_raw_received, raw};
    if (!(raw->flow = inflow_start(&options, &error)))
        world_refuse(transfer_peer->world, raw->stream, error.message);
}

static void on_raw_checked(struct pattern_job *pattern_job, const char *fault)
{
    struct raw_stream *raw = CONTAINER_OF(pattern_job, struct raw_stream, pattern_job);
    raw->waiting = false;
    pattern_job->serial++;
    if (free_if_closed(raw))
        return;
    if (fault)
        world_refuse(raw->transfer_peer->world, raw->stream, fault);
    else
        invite_next(raw);
}

static void on_raw_region(void *context, struct outcome outcome, struct region *region)
{
    struct raw_stream *raw = context;
    raw->waiting = false;
    raw->pattern_job.region = region;
    if (free_if_closed(raw))
        return;
    if (region)
        invite_next(raw);
    else
        world_refuse(raw->transfer_peer->world, raw->stream, outcome.detail);
}

static void on_raw_message(void *context, struct payload *message)
{
    struct raw_stream *raw = context;
    struct transfer_peer *transfer_peer = raw->transfer_peer;
    if (raw->flow) {
        inflow_message(raw->flow, message);
    } else if (!raw->started && message->size == SERIAL_BYTES) {
        raw->started = true;
        raw->pattern_job.serial = read_serial(message);
        raw->waiting = !tensor_transport_hands_over(transfer_peer->transport);
        if (raw->waiting)
            region_take(transfer_peer->pool, transfer_peer->size->bytes, on_raw_region, raw);
        else
            invite_next(raw);
    }
}

static void on_raw_ended(void *context)
{
    struct raw_stream *raw = context;
    flow_end(raw->flow, true); // the last invitation only acknowledged a flow, so nothing is in flight
    raw->flow = NULL;
    world_finish(raw->transfer_peer->world, raw->stream);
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
    struct transfer_peer *transfer_peer = context;
    if (!transfer_peer->pool) {
        world_refuse(transfer_peer->world, request->id, "no round has begun");
        return;
    }
    struct raw_stream *raw = NEW(struct raw_stream);
    raw->transfer_peer = transfer_peer;
    raw->sender = *request->from;
    raw->stream = request->id;
    raw->pattern_job.done = on_raw_checked;
    world_accept(transfer_peer->world, request->id, &(struct stream_reader){&EVENTS, raw, FLOW_CREDIT_BYTES, NEVER_NS});
}

static void on_first_region(void *context, struct outcome outcome, struct region *region)
{
    struct transfer_receiver *receiver = context;
    if (region)
        *ARRAY_APPEND(receiver->first_regions) = region;
    else
        transfer_peer_fail(&receiver->transfer_peer, "allocate", outcome);
    if (--receiver->awaited_regions > 0)
        return;
    while (receiver->first_regions.count > 0)
        region_release(receiver->first_regions.items[--receiver->first_regions.count]);
    world_reply(receiver->transfer_peer.world, receiver->round_request, payload_with_slices(0, 0));
}

// All of the pool's regions are allocated here, so that no timed test pays for first touching their memory.
static void on_round(void *context, const struct request *request)
{
    struct transfer_receiver *receiver = context;
    struct transfer_peer *transfer_peer = &receiver->transfer_peer;
    uint8_t round[2] = {TRANSPORT_COUNT};
    struct error error;
    if (request->message->size == sizeof round)
        payload_read(request->message, 0, round, sizeof round);
    if (round[0] >= TRANSPORT_COUNT || round[1] >= transfer_peer->params->size_count || receiver->awaited_regions) {
        world_refuse(transfer_peer->world, request->id, "there is no such round");
    } else if (!transfer_peer_begin_round(transfer_peer, round[0], round[1], &error)) {
        world_refuse(transfer_peer->world, request->id, error.message);
    } else if (tensor_transport_hands_over(transfer_peer->transport)) {
        world_reply(transfer_peer->world, request->id, payload_with_slices(0, 0));
    } else {
        receiver->round_request = request->id;
        for (; receiver->awaited_regions < transfer_peer->size->depth; receiver->awaited_regions++)
            region_take(transfer_peer->pool, transfer_peer->size->bytes, on_first_region, receiver);
    }
}

static void on_heartbeat_stream(void *context, const struct request *request)
{
    struct transfer_peer *transfer_peer = context;
    struct stream_reader reader = transfer_peer_heartbeat_reader(transfer_peer);
    world_accept(transfer_peer->world, request->id, &reader);
    transfer_peer_start_heartbeats(transfer_peer, request->id);
}

struct transfer_receiver *transfer_receiver_begin(struct run *run)
{
    struct transfer_receiver *receiver = NEW(struct transfer_receiver);
    struct transfer_peer *transfer_peer = &receiver->transfer_peer;
    if (transfer_peer_start(transfer_peer, run, RECEIVER_PEER)) {
        world_serve(transfer_peer->world, HEARTBEAT_HANDLER, HANDLER_STREAM, on_heartbeat_stream, transfer_peer);
        world_serve(transfer_peer->world, ROUND_HANDLER, HANDLER_CALL, on_round, receiver);
        world_serve(transfer_peer->world, TAKE_HANDLER, HANDLER_CALL, on_take, transfer_peer);
        world_serve(transfer_peer->world, RAW_HANDLER, HANDLER_STREAM, on_raw, transfer_peer);
        run_send_to_other_side(run, json_pack("{s:b}", "listening", true));
    }
    return receiver;
}

void transfer_receiver_stopped(struct transfer_receiver *receiver)
{
    transfer_peer_stopped(&receiver->transfer_peer);
    free(receiver->first_regions.items);
    receiver->first_regions.items = NULL;
}
