// Collects and reports the averaging workload's statistics.
#pragma once

#include "scenarios/runner/activity.h"
#include "scenarios/workloads/averaging_outcomes.h"
#include "scenarios/workloads/averaging_splits.h"
#include "scenarios/workloads/averaging_values.h"

// The mean and the sum of squared deviations, over all peers, of each sampled value after one round.
struct spread {
    double count, means[SAMPLED_INDICES], squares[SAMPLED_INDICES];
};

// Set `run`, and zero-initialize the rest.
struct averaging_stats {
    struct run *run;
    uint64_t full, partial, without_group, all_lost, retried, members, bytes_sent, downloads, failed_downloads;
    uint64_t stale_downloads;
    double most_connections, longest_download_s;
    double step_s, matchmaking_s, allreduce_s, download_s;
    double compute_s, working_s; // working_s is all the time from a peer's start to its end
    double total_s;              // until the last step, on the clock of the process that took it
    struct samples steps_s, allreduces_s;
    struct samples steady_allreduces_s; // all but each peer's first
    struct samples bounds_s;            // one for each full step of a group
    double survey_s;
    uint32_t planning_peer; // 1 + the peer whose plans are noted, when they change
    struct buffer last_plan;
    unsigned noted_plans;
    struct outcomes outcomes;
    struct splits splits;
    ARRAY(struct spread) spreads; // by round
};

// Records a step that has just ended. `is_first` if its peer has had no group before.
void stats_add_step(struct averaging_stats *stats, uint32_t peer, const struct step_report *report,
                    uint64_t rounds_done, bool is_first);
// Records the bytes of any peer's step, also an auxiliary one's, and the bound for its group.
void stats_add_traffic(struct averaging_stats *stats, uint32_t peer, const struct step_report *report,
                       double encoded_bytes);
// Records a peer's values for each round from `first` up to, but not including, `end`.
void stats_add_values(struct averaging_stats *stats, const struct value_sample *values, uint64_t first, uint64_t end);
void stats_merge_ranks(struct averaging_stats *stats, struct stats_merge *merge);
void stats_report(struct averaging_stats *stats);
void stats_free(struct averaging_stats *stats);
