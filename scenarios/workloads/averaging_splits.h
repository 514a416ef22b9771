// Notices a swarm that has come apart. Each part's steps succeed, but the parts no longer train one model.
//
// Groups of g among n peers mix everybody's values in log_g(n) rounds. Peers count as split off if their groups have
// not linked them to the largest part over one round more than that.
#pragma once

#include "base/samples.h"
#include "net/averaging/averager.h"

// Zero-initialize it. The steps are plain numbers, so that ranks can send them.
struct splits {
    struct samples numbers;
};

struct split_summary {
    uint64_t steps, full_steps; // taken while split off
    uint64_t first_round;       // these three describe the first part that split off
    uint32_t first_peer, first_size;
};

// `rounds_done` counts the step's own round.
void splits_add_step(struct splits *splits, uint32_t peer, uint64_t rounds_done, const struct step_report *report);
struct split_summary splits_summarize(struct splits *splits, size_t peer_count, size_t group_size);
