// Collects and reports the training workload's statistics.
#pragma once

#include "scenarios/workloads/training.h"

// Set `run`, and zero-initialize the rest.
struct training_stats {
    struct run *run;
    uint64_t steps, syncs, missed, downloads, members, bytes_sent;
    double matchmaking_s, allreduce_s, download_s;
    double compute_s, working_s; // working_s is all the time from a peer's start to its end
    double total_s, message_bytes, initial_loss;
    struct samples final_losses; // of the peers that have trained until the end
    struct samples states;       // for each sync of each peer: a struct recorded_state
    uint64_t drawn_steps, steps_per_point;
};

// Records what an operation of that peer has reported.
void training_stats_add(struct training_stats *stats, uint32_t peer, const struct diloco_report *report);
// Records the state after a sync, or with a `sync_id` of 0 after a download. That settles what the peer has computed.
void training_stats_add_state(struct training_stats *stats, uint32_t peer, const struct diloco_progress *progress,
                              uint64_t weights_hash, uint64_t sync_id);
// Whether the curve of the loss wants a point from a peer that has come so far.
bool training_stats_wants_loss(const struct training_stats *stats, uint64_t run_steps);
void training_stats_add_loss(struct training_stats *stats, uint64_t run_steps, double loss);
void training_stats_merge(struct training_stats *stats, struct stats_merge *merge);
// It fails the run if peers that should hold the same bits do not.
void training_stats_report(struct training_stats *stats);
void training_stats_free(struct training_stats *stats);
