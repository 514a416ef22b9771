// The throughput workload, hivemind's throughput benchmark: peer 0 serves experts, and the other peers call them. In
// `real` the two sides are in different processes, so they share no state and communicate through
// run_send_to_other_side.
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
// Estimates the device memory for the weights, Adam's moments (with backprop) and one queue's workspace.
double throughput_device_bytes(const struct throughput_params *params);

// The server sends {"serving": true} when it is ready, and {"serving": false, "permanent": ...} when a fault hits it.
struct server_side *server_side_begin(struct run *run);
void server_side_start(struct server_side *server_side);
void server_side_lost(struct server_side *server_side, bool permanent);
void server_side_stopped(struct server_side *server_side);
void server_side_report(struct server_side *server_side);
void server_side_end(struct server_side *server_side);

// The clients in this process. Rank 0 counts the clients of all processes that have joined and finished.
struct client_side *client_side_begin(struct run *run);
void client_side_on_message(struct client_side *client_side, const json_t *message);
void client_side_start(struct client_side *client_side, uint32_t peer);
void client_side_lost(struct client_side *client_side, uint32_t peer, bool permanent);
void client_side_merge(struct client_side *client_side, struct stats_merge *merge);
void client_side_report(struct client_side *client_side);
void client_side_end(struct client_side *client_side);
