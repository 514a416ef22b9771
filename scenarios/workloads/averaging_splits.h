// Notices a swarm that has come apart. Each part's steps succeed, but the parts no longer train one model.
//
// Groups of g among n peers mix everybody's values in log_g(n) rounds. Peers count as split off if their groups have
// not linked them to the largest part over one round more than that.
#pragma once

#include "base/samples.h"
#include "net/averaging/averager.h"
#include "scenarios/runner/ledger.h"

// Zero-initialize it. The steps are plain numbers, so that ranks can send them.
struct splits {
    struct samples numbers;
};

struct split_summary {
    uint64_t steps, full_steps; // taken while split off
    uint64_t first_round;       // these three describe the first part that split off
    uint32_t first_peer, first_size;
};

// For a step with a result. `rounds_done` counts the step's own round, and `worth_s` is what the ledger has credited.
void splits_add_step(struct splits *splits, uint32_t peer, uint64_t rounds_done, const struct step_report *report,
                     double worth_s);
// Call it once: it also takes the steps of parts that had split off out of the ledger.
struct split_summary splits_summarize(struct splits *splits, struct ledger *ledger, size_t peer_count,
                                      size_t group_size);
