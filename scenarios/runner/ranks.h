// Coordinates a run whose peers are spread over several processes, called ranks. Rank 0 begins the phases, injects the
// faults, merges the statistics and reports the run. Ranks exchange JSON messages in causal order: a message arrives
// after every message that its sender had received or sent before.
#pragma once

#include "base/samples.h"
#include "base/scheduler.h"

#include <jansson.h>

struct run;

// For workloads. Each function takes ownership of the message and passes it to the workload's `on_message`: before
// returning if the target is this process, and later otherwise.
void run_send_to_rank_zero(struct run *run, json_t *message);
void run_send_to_host_of(struct run *run, uint32_t peer, json_t *message);
void run_send_to_all(struct run *run, json_t *message);
// For a workload that isolates its first peer: sends from that peer's side to the other side, or back. Delivery is
// always deferred, even when both sides are in one process.
void run_send_to_other_side(struct run *run, json_t *message);

// Returns false unless the message has a valid peer number under that key.
bool message_get_peer(const struct run *run, const json_t *message, const char *key, uint32_t *peer);

// For a workload's `merge` callback, which must pass the same values in the same order in every process. Other ranks
// send their values, and rank 0 merges them into its own.
struct stats_merge;
void merge_count(struct stats_merge *merge, uint64_t *count);
void merge_sum(struct stats_merge *merge, double *sum);
void merge_max(struct stats_merge *merge, double *most);
void merge_samples(struct stats_merge *merge, struct samples *samples);

// The run environment calls this when a message arrives from another rank.
void run_receive_message(struct run *run, uint32_t from_rank, const json_t *message);
// The run environment calls this when another rank's process is gone. `cause` is an error message that names the rank.
void run_lose_rank(struct run *run, uint32_t rank, const char *cause);

// The rest is for the runner only.
struct ranks {
    struct task delivery, deadline;
    json_t *inbox; // messages from run_send_to_other_side, when there is only one process
    json_t *stats; // on rank 0, by rank; null until that rank has sent its statistics or is lost
    uint64_t reported_items;
    int64_t reported_advanced_ns;
};

void ranks_init(struct run *run);
// Takes ownership of the message.
void ranks_send(struct run *run, uint32_t rank, json_t *message);
// Sends this process's progress to rank 0.
void ranks_send_progress(struct run *run);
// Call it when this process has finished. Once the statistics that it needs have arrived, the workload reports and the
// run is over.
void ranks_finish(struct run *run);
void ranks_free(struct run *run);
