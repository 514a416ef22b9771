// The training workload's parameters, and the interface between its files.
#pragma once

#include "net/training/diloco.h"
#include "scenarios/workloads/averaging.h"

#define ALGORITHM_NAMES "data_parallel|local_sgd|diloco|streaming_diloco|sparse_loco"
enum algorithm {
    ALGORITHM_DATA_PARALLEL,
    ALGORITHM_LOCAL_SGD,
    ALGORITHM_DILOCO,
    ALGORITHM_STREAMING_DILOCO,
    ALGORITHM_SPARSE_LOCO,
};

struct training_params {
    struct averaging_params averaging; // only those that the two workloads share are set
    int algorithm;
    uint64_t sync_every, min_group_size, fragments, delay_steps, top_k;
    double learning_rate, outer_lr, outer_momentum, mixing;
};

// All but the mode and the bandwidth, which are each peer's own.
struct diloco_options training_options(const struct training_params *params);
// The values that stand in for the planner's own model, beside the small one.
uint64_t training_ballast_count(const struct training_params *params);

// The workload's callbacks, defined in training_peers.c.
void *training_begin(struct run *run);
void training_start_peer(void *state, uint32_t peer);
void training_peer_lost(void *state, uint32_t peer, bool permanent);
void training_peer_stopped(void *state, uint32_t peer);
void training_on_message(void *state, const json_t *message);
void training_merge(void *state, struct stats_merge *merge);
void training_report(void *state);
void training_end(void *state);
