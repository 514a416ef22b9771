// Compares what the members of each step were told and hold afterwards, for the metric diverged_steps. Each process
// records its own peers' outcomes, and rank 0 compares them all when the run is over.
#pragma once

#include "net/averaging/averager.h"
#include "scenarios/runner/ranks.h"

// Zero-initialize it.
struct outcomes {
    struct samples numbers; // flat, so that ranks can merge them
};

// Whether the step's survivors are compared by their values, and not only by what they were told.
bool outcome_needs_digest(const struct step_report *report);
// Records the step of the member `self`. The members' user data must differ from those of their other steps.
// `values_digest` is used only if the outcome needs it.
void outcomes_add(struct outcomes *outcomes, const struct peer_id *self, const struct step_report *report,
                  uint64_t values_digest);
void outcomes_merge(struct outcomes *outcomes, struct stats_merge *merge);
// Counts each group's step once.
uint64_t outcomes_count_diverged(const struct outcomes *outcomes);
void outcomes_free(struct outcomes *outcomes);
