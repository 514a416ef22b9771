// hivemind's throughput benchmark: peer 0 serves experts, and the others call them. In `real` the two halves are in
// different processes, so they share no state and speak through run_tell.
#pragma once

#include "compute/expert.h"
#include "scenarios/runner/run.h"

enum {
    PHASE_JOIN,
    PHASE_SERVE
};

struct throughput_params {
    uint64_t num_experts, num_clients, num_batches_per_client, num_handlers, hid_dim, batch_size, max_batch_size;
    bool backprop;
    int expert_cls;
    double duration_s;
};

struct expert_spec throughput_expert_spec(const struct run *run);
// The weights, with backprop Adam's moments, and one queue's workspace.
double throughput_device_bytes(const struct throughput_params *params);

// The server tells {"serving": true} when it is ready, and {"serving": false, "for_good": ...} when it is lost.
struct serving *serving_begin(struct run *run);
void serving_start(struct serving *serving);
void serving_lost(struct serving *serving, bool for_good);
void serving_stopped(struct serving *serving);
void serving_report(struct serving *serving);
void serving_end(struct serving *serving);

// The clients of this process. The lead counts those that have joined and finished in all of them.
struct clientele *clientele_begin(struct run *run);
void clientele_hear(struct clientele *clientele, const json_t *note);
void clientele_start(struct clientele *clientele, uint32_t peer);
void clientele_lost(struct clientele *clientele, uint32_t peer, bool for_good);
void clientele_pool(struct clientele *clientele, struct pool_of_figures *pool);
void clientele_report(struct clientele *clientele);
void clientele_end(struct clientele *clientele);
