// The transfer workload's sender: runs and times every test for each transport and size.
#include "base/rope.h"
#include "base/text.h"
#include "scenarios/workloads/transfer.h"
#include "scenarios/workloads/transfer_pattern.h"

#include <stdlib.h>

#define PHASE_TRANSFER 1
#define UNTIMED TEST_COUNT

// A round runs these passes in order, skipping the tests that were not requested.
static const struct pass {
    enum transfer_test test;
    enum {
        VERIFYING,
        WARMING,
        TIMING
    } purpose;
} PASSES[] = {
    {UNTIMED, VERIFYING}, {TEST_NEW, WARMING},    {TEST_NEW, TIMING},         {TEST_SAME, WARMING},
    {TEST_SAME, TIMING},  {TEST_LATENCY, TIMING}, {TEST_RAW_LATENCY, TIMING}, {TEST_RAW_THROUGHPUT, TIMING},
};

struct transfer_sender {
    struct transfer_peer transfer_peer;
    struct transfer_stats *stats;
    struct peer_id receiver;
    enum tensor_transport_kind kind;
    size_t size_index;
    const struct pass *pass;
    uint64_t next_serial;

    // These belong to the current pass.
    uint64_t unissued, unanswered;
    int64_t started_ns;
    struct list raw_streams;
    unsigned unready_streams;
};

// One tensor, and the calls that send its reference to the receiver.
struct sending {
    struct pattern_job pattern_job;
    struct transfer_sender *sender;
    uint64_t offer, calls;
};

// A stream of the raw tests. It has one region, and carries one transfer at a time.
struct raw_stream {
    struct pattern_job pattern_job;
    struct transfer_sender *sender;
    struct list in_sender;
    handle stream;
    struct payload *invitation;
    struct flow *flow;
    bool closed, waiting; // `waiting` is set while a region or a job is pending
};

static bool is_latency(enum transfer_test test)
{
    return test == TEST_LATENCY || test == TEST_RAW_LATENCY;
}

static uint64_t count_transfers(const struct pass *pass, const struct transfer_size *size)
{
    if (pass->purpose != TIMING)
        return pass->purpose == VERIFYING ? size->depth : 1;
    return is_latency(pass->test) ? LATENCY_TRANSFERS : size->transfers;
}

static bool is_wanted(const struct transfer_params *params, const struct pass *pass)
{
    return pass->test == UNTIMED || params->tests & 1U << pass->test;
}

static void next_pass(struct transfer_sender *sender);

// Returns true if that was the last answer of the pass.
static bool count_answer(struct transfer_sender *sender)
{
    const struct pass *pass = sender->pass;
    run_advance(sender->transfer_peer.run, 1);
    sender->stats->transfers++;
    if (pass->purpose == VERIFYING)
        sender->stats->verified_bytes += (double)sender->transfer_peer.size->bytes;
    if (--sender->unanswered > 0)
        return false;
    if (pass->purpose == TIMING)
        sender->stats->times_s[sender->kind][sender->size_index][pass->test] =
            to_seconds(world_now_ns(sender->transfer_peer.world) - sender->started_ns) /
            (is_latency(pass->test) ? LATENCY_TRANSFERS : 1);
    return true;
}

static void issue(struct transfer_sender *sender, uint64_t calls);

static void on_answer(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct sending *sending = context;
    struct transfer_sender *sender = sending->sender;
    if (--sending->calls == 0) {
        transfer_release(sender->transfer_peer.node, sending->offer);
        free(sending);
    }
    if (outcome.failure)
        transfer_peer_fail(&sender->transfer_peer, "send", outcome);
    if (!transfer_peer_is_running(&sender->transfer_peer))
        return;
    if (count_answer(sender))
        next_pass(sender);
    else if (sender->unissued > 0)
        issue(sender, 1);
}

static void pass_on(struct sending *sending)
{
    struct transfer_peer *transfer_peer = &sending->sender->transfer_peer;
    uint8_t header[SERIAL_BYTES + 1] = {[SERIAL_BYTES] = sending->pattern_job.every_byte};
    write_big_endian(header, SERIAL_BYTES, sending->pattern_job.serial);
    struct payload *reference = transfer_reference(transfer_peer->node, sending->offer);
    struct rope rope = {0};
    rope_append_copy(&rope, span_of(header, sizeof header));
    rope_append_payload(&rope, reference);
    struct payload *request = rope_take(&rope, rope.size);
    // The call has no timeout, because it may queue for long. The fetch and the heartbeat stream have the deadlines.
    for (uint64_t i = 0; i < sending->calls; i++)
        world_call(transfer_peer->world,
                   &(struct call){&sending->sender->receiver, TAKE_HANDLER, payload_retain(request), NEVER_NS,
                                  .done = on_answer, .context = sending});
    payload_release(request);
    payload_release(reference);
}

static void on_filled(struct pattern_job *pattern_job, const char *fault)
{
    struct sending *sending = CONTAINER_OF(pattern_job, struct sending, pattern_job);
    struct transfer_peer *transfer_peer = &sending->sender->transfer_peer;
    if (!fault) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only a fault comes without a region
        struct tensor_layout layout = {DTYPE_INT8, 1, {pattern_job->region->size}};
        sending->offer = transfer_offer(transfer_peer->node, pattern_job->region, &layout, &sending->sender->receiver);
        pass_on(sending);
    }
    region_release(pattern_job->region);
    if (fault) {
        transfer_peer_fail(transfer_peer, "fill a tensor", (struct outcome){FAILURE_REFUSED, fault});
        free(sending);
    }
}

static void on_region(void *context, struct outcome outcome, struct region *region)
{
    struct sending *sending = context;
    sending->pattern_job.region = region;
    if (region)
        pattern_fill(sending->sender->transfer_peer.world, &sending->pattern_job);
    else
        on_filled(&sending->pattern_job, outcome.detail);
}

// Fills a new tensor and transfers it `calls` times.
static void issue(struct transfer_sender *sender, uint64_t calls)
{
    struct sending *sending = NEW(struct sending);
    sending->sender = sender;
    sending->calls = calls;
    sending->pattern_job.serial = sender->next_serial++;
    sending->pattern_job.every_byte = sender->pass->purpose == VERIFYING;
    sending->pattern_job.done = on_filled;
    sender->unissued -= calls;
    region_take(sender->transfer_peer.pool, sender->transfer_peer.size->bytes, on_region, sending);
}

// Returns true if the stream has closed. In that case `raw` is freed too, unless it is still waiting.
static bool free_if_closed(struct raw_stream *raw)
{
    if (!raw->closed)
        return false;
    if (raw->waiting)
        return true;
    struct transfer_sender *sender = raw->sender;
    list_remove(&raw->in_sender);
    region_release(raw->pattern_job.region);
    payload_release(raw->invitation);
    free(raw);
    if (list_is_empty(&sender->raw_streams) && transfer_peer_is_running(&sender->transfer_peer))
        next_pass(sender);
    return true;
}

static void on_raw_failed(void *context, struct outcome outcome)
{
    transfer_peer_fail(&((struct raw_stream *)context)->sender->transfer_peer, "send", outcome);
}

static void on_raw_filled(struct pattern_job *pattern_job, const char *fault)
{
    struct raw_stream *raw = CONTAINER_OF(pattern_job, struct raw_stream, pattern_job);
    raw->waiting = false;
    pattern_job->serial++;
    if (free_if_closed(raw))
        return;
    struct error error;
    struct flow_options options = {raw->sender->transfer_peer.world,
                                   raw->stream,
                                   &raw->sender->receiver,
                                   pattern_job->region,
                                   .done = on_raw_failed,
                                   .context = raw};
    if (fault || !(raw->flow = outflow_start(&options, raw->invitation, &error)))
        on_raw_failed(raw, (struct outcome){FAILURE_REFUSED, fault ? fault : error.message});
}

static void issue_raw(struct raw_stream *raw)
{
    if (raw->sender->unissued == 0)
        return;
    raw->sender->unissued--;
    raw->waiting = true;
    pattern_fill(raw->sender->transfer_peer.world, &raw->pattern_job);
}

static void count_ready(struct transfer_sender *sender)
{
    if (--sender->unready_streams > 0)
        return;
    sender->started_ns = world_now_ns(sender->transfer_peer.world);
    LIST_EACH (raw, &sender->raw_streams, struct raw_stream, in_sender)
        issue_raw(raw);
}

static void on_raw_message(void *context, struct payload *message)
{
    struct raw_stream *raw = context;
    struct transfer_sender *sender = raw->sender;
    world_grant(sender->transfer_peer.world, raw->stream, message->size);
    if (message->size == 0) {
        if (raw->flow)
            outflow_keepalive(raw->flow);
        return;
    }
    bool is_first = !raw->invitation;
    payload_release(raw->invitation);
    raw->invitation = payload_retain(message);
    if (is_first)
        count_ready(sender);
    if (is_first || !raw->flow)
        return;
    flow_end(raw->flow, true);
    raw->flow = NULL;
    if (!count_answer(sender)) {
        issue_raw(raw);
        return;
    }
    LIST_EACH (each, &sender->raw_streams, struct raw_stream, in_sender)
        world_finish(sender->transfer_peer.world, each->stream);
}

static void on_raw_writable(void *context)
{
    struct raw_stream *raw = context;
    if (raw->flow)
        outflow_writable(raw->flow);
}

static void on_raw_closed(void *context, struct outcome outcome)
{
    struct raw_stream *raw = context;
    if (outcome.failure || raw->sender->unanswered > 0)
        on_raw_failed(raw, outcome.failure ? outcome : outcome_of(FAILURE_DISCONNECTED));
    flow_end(raw->flow, false);
    raw->closed = true;
    free_if_closed(raw);
}

static void on_raw_region(void *context, struct outcome outcome, struct region *region)
{
    static const struct stream_events EVENTS = {on_raw_message, NULL, on_raw_writable, on_raw_closed};
    struct raw_stream *raw = context;
    struct transfer_sender *sender = raw->sender;
    raw->waiting = false;
    if (!(raw->pattern_job.region = region)) {
        on_raw_closed(raw, outcome);
        return;
    }
    uint8_t serial[SERIAL_BYTES];
    write_big_endian(serial, sizeof serial, raw->pattern_job.serial);
    raw->stream = world_open(sender->transfer_peer.world, &sender->receiver, RAW_HANDLER,
                             &(struct stream_reader){&EVENTS, raw, 1, NEVER_NS});
    world_send(sender->transfer_peer.world, raw->stream, payload_copy_of(span_of(serial, sizeof serial)));
}

static void open_raw_streams(struct transfer_sender *sender)
{
    struct transfer_peer *transfer_peer = &sender->transfer_peer;
    bool is_serial =
        is_latency(sender->pass->test) || (transfer_peer->transport && transfer_peer->transport->is_serial);
    for (; sender->unready_streams < (is_serial ? 1 : transfer_peer->size->depth); sender->unready_streams++) {
        struct raw_stream *raw = NEW(struct raw_stream);
        raw->sender = sender;
        raw->pattern_job.serial = sender->next_serial;
        raw->pattern_job.done = on_raw_filled;
        raw->waiting = true;
        sender->next_serial += sender->unissued;
        list_append(&sender->raw_streams, &raw->in_sender);
        region_take(transfer_peer->pool, transfer_peer->size->bytes, on_raw_region, raw);
    }
}

static void start_pass(struct transfer_sender *sender)
{
    enum transfer_test test = sender->pass->test;
    sender->unissued = sender->unanswered = count_transfers(sender->pass, sender->transfer_peer.size);
    sender->started_ns = world_now_ns(sender->transfer_peer.world);
    if (test == TEST_RAW_LATENCY || test == TEST_RAW_THROUGHPUT)
        open_raw_streams(sender);
    else if (test == TEST_SAME || test == TEST_LATENCY)
        issue(sender, test == TEST_SAME ? sender->unissued : 1);
    else
        while (sender->unissued > 0)
            issue(sender, 1);
}

static uint64_t count_transfers_of_transport(const struct transfer_params *params)
{
    uint64_t count = 0;
    for (const struct transfer_size *size = params->sizes; size < params->sizes + params->size_count; size++)
        for (const struct pass *pass = PASSES; pass < PASSES + COUNT_OF(PASSES); pass++)
            count += is_wanted(params, pass) ? count_transfers(pass, size) : 0;
    return count;
}

static void start_round(struct transfer_sender *sender);

static void leave_out(struct transfer_sender *sender, const char *reason)
{
    struct run *run = sender->transfer_peer.run;
    struct span name = text_choice_at(TENSOR_TRANSPORT_NAMES, sender->kind);
    if (sender->transfer_peer.params->named_transports & 1U << sender->kind) {
        run_fail(run, "%.*s cannot run here: %s", (int)name.size, name.data, reason);
        return;
    }
    run_note(run, "%.*s is left out: %s", (int)name.size, name.data, reason);
    run->progress.total -= count_transfers_of_transport(sender->transfer_peer.params);
    sender->kind++;
    start_round(sender);
}

static void on_round_begun(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    struct transfer_sender *sender = context;
    if (!transfer_peer_is_running(&sender->transfer_peer))
        return;
    sender->pass = PASSES;
    if (outcome.failure == FAILURE_REFUSED && sender->size_index == 0)
        leave_out(sender, outcome.detail);
    else if (outcome.failure)
        transfer_peer_fail(&sender->transfer_peer, "reach the receiver", outcome);
    else
        start_pass(sender);
}

static void start_round(struct transfer_sender *sender)
{
    struct transfer_peer *transfer_peer = &sender->transfer_peer;
    struct error error;
    while (sender->kind < TRANSPORT_COUNT && !(transfer_peer->params->transports & 1U << sender->kind))
        sender->kind++;
    if (sender->kind == TRANSPORT_COUNT) {
        run_finish(transfer_peer->run);
    } else if (!transfer_peer_begin_round(transfer_peer, sender->kind, sender->size_index, &error)) {
        leave_out(sender, error.message);
    } else {
        uint8_t round[] = {(uint8_t)sender->kind, (uint8_t)sender->size_index};
        world_call(transfer_peer->world,
                   &(struct call){&sender->receiver, ROUND_HANDLER, payload_copy_of(span_of(round, sizeof round)),
                                  NEVER_NS, .done = on_round_begun, .context = sender});
    }
}

static void next_pass(struct transfer_sender *sender)
{
    while (++sender->pass < PASSES + COUNT_OF(PASSES)) {
        if (is_wanted(sender->transfer_peer.params, sender->pass)) {
            start_pass(sender);
            return;
        }
    }
    sender->size_index = (sender->size_index + 1) % sender->transfer_peer.params->size_count;
    sender->kind += sender->size_index == 0;
    start_round(sender);
}

void transfer_sender_connect(struct transfer_sender *sender)
{
    struct transfer_peer *transfer_peer = &sender->transfer_peer;
    if (!transfer_peer_is_running(transfer_peer))
        return;
    sender->receiver = run_peer_introduce(transfer_peer->run, SENDER_PEER, RECEIVER_PEER);
    struct stream_reader reader = transfer_peer_heartbeat_reader(transfer_peer);
    transfer_peer_start_heartbeats(transfer_peer,
                                   world_open(transfer_peer->world, &sender->receiver, HEARTBEAT_HANDLER, &reader));
    run_begin_phase(transfer_peer->run, PHASE_TRANSFER,
                    count_transfers_of_transport(transfer_peer->params) *
                        (unsigned)__builtin_popcount(transfer_peer->params->transports),
                    "transfers");
    start_round(sender);
}

struct transfer_sender *transfer_sender_begin(struct run *run, struct transfer_stats *stats)
{
    struct transfer_sender *sender = NEW(struct transfer_sender);
    sender->stats = stats;
    sender->next_serial = run->scenario->seed << 32;
    list_init(&sender->raw_streams);
    transfer_peer_start(&sender->transfer_peer, run, SENDER_PEER);
    return sender;
}

void transfer_sender_stopped(struct transfer_sender *sender)
{
    transfer_peer_stopped(&sender->transfer_peer);
}
