// What the averaging workload measures.
#pragma once

#include "results/timeline.h"
#include "scenarios/workloads/averaging_values.h"

// Of the peers' values after one round.
struct spread {
    double count, means[SAMPLED_INDICES], squares[SAMPLED_INDICES];
};

// Start with {run}.
struct averaging_figures {
    struct run *run;
    uint64_t full, partial, without_group, all_lost, members, bytes_sent, downloads, failed_downloads;
    double most_connections;
    double step_s, matchmaking_s, allreduce_s, download_s;
    double compute_s, working_s; // the second is all the time from a peer's start to its end
    double total_s;              // until the last step, on the clock of the process that took it
    struct samples steps_s, allreduces_s;
    uint64_t *region_bytes;       // from, to
    ARRAY(struct spread) spreads; // by round
};

// For a step that has just ended.
void figures_add_step(struct averaging_figures *figures, uint32_t peer, const struct step_report *report);
// The values that a peer had after each of the rounds from `first` to before `end`.
void figures_add_values(struct averaging_figures *figures, const struct value_sample *values, uint64_t first,
                        uint64_t end);
// The peer has spent the time since its last entry in that way, up to `ago_ns` before now.
void figures_add_activity(struct averaging_figures *figures, uint32_t peer, enum peer_activity activity,
                          int64_t ago_ns);
void figures_pool(struct averaging_figures *figures, struct pool_of_figures *pool);
void figures_report(struct averaging_figures *figures);
void figures_free(struct averaging_figures *figures);
