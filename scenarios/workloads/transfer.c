#include "scenarios/workloads/transfer.h"

#include <stdlib.h>

#define PHASE_JOIN 0
#define BYTES_PER_TRANSFER 4e3

static const struct metric_spec METRICS[] = {
    {"transfer_time_s", UNIT_SECONDS, true},
    {"transfers", UNIT_COUNT, true},
    {"verified_bytes", UNIT_BYTES, true},
    {"*-throughput_new_send_per_recv", UNIT_SECONDS},
    {"*-throughput_same_send_per_recv", UNIT_SECONDS},
    {"*-latency_test", UNIT_SECONDS},
    {"*-raw_latency", UNIT_SECONDS},
    {"*-raw_throughput", UNIT_SECONDS},
    {"device_memory_bytes", UNIT_BYTES},
    {0},
};

// A peer is NULL if it is in another process.
struct pair {
    struct run *run;
    struct transfer_sender *sender;
    struct transfer_receiver *receiver;
    struct transfer_stats stats;
};

static struct requirements requirements(const void *untyped)
{
    const struct transfer_params *params = untyped;
    struct requirements requirements = {
        .transports = params->named_transports,
        .touches_all = true,
        .device_per_peer = params->on_device || params->transports & (1U << TRANSPORT_CUDA_IPC | 1U << TRANSPORT_NCCL),
        .to_shrink = "leave out the largest size, or lower --max_in_flight"};
    for (const struct transfer_size *size = params->sizes; size < params->sizes + params->size_count; size++) {
        requirements.state_bytes = MAX(requirements.state_bytes, BYTES_PER_TRANSFER * (double)size->transfers);
        requirements.tensor_bytes = MAX(requirements.tensor_bytes, 2.0 * size->depth * (double)size->bytes);
        requirements.moved_bytes += (double)(2 * size->transfers + LATENCY_TRANSFERS) * (double)size->bytes;
    }
    return requirements;
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    (void)params;
    (void)peer;
    return false;
}

static void *begin(struct run *run)
{
    struct pair *pair = NEW(struct pair);
    pair->run = run;
    if (run_is_local(run, SENDER_PEER)) {
        pair->sender = transfer_sender_begin(run, &pair->stats);
        run_begin_phase(run, PHASE_JOIN, 0, NULL);
    }
    if (run_is_local(run, RECEIVER_PEER))
        pair->receiver = transfer_receiver_begin(run);
    return pair;
}

static void peer_stopped(void *state, uint32_t peer)
{
    struct pair *pair = state;
    if (peer == SENDER_PEER)
        transfer_sender_stopped(pair->sender);
    else
        transfer_receiver_stopped(pair->receiver);
}

static void peer_back(void *state, uint32_t peer)
{
    run_fail(((struct pair *)state)->run, "peer %u has crashed, and its transfers cannot be taken up again", peer);
}

static void on_message(void *state, const json_t *message)
{
    (void)message;
    transfer_sender_connect(((struct pair *)state)->sender);
}

static void report(void *state)
{
    struct pair *pair = state;
    if (pair->sender)
        transfer_report(pair->run, &pair->stats);
}

static void end(void *state)
{
    struct pair *pair = state;
    free(pair->sender);
    free(pair->receiver);
    free(pair);
}

const struct workload TRANSFER_WORKLOAD = {
    .name = "transfer",
    .phases = "join|transfer",
    .params = TRANSFER_PARAMS,
    .params_size = sizeof(struct transfer_params),
    .metrics = METRICS,
    .isolates_first_peer = true,
    .prepare = transfer_params_prepare,
    .requirements = requirements,
    .is_fault_exempt = is_fault_exempt,
    .begin = begin,
    .peer_stopped = peer_stopped,
    .peer_back = peer_back,
    .on_message = on_message,
    .report = report,
    .end = end,
};
