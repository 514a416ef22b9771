// The tables at the end of a command.
#pragma once

#include "cli/common/plan.h"

void summary_print_run(const json_t *record, const struct workload *workload, FILE *output);
// A row for each point, with the medians of its runs. `outcomes` has each run's status and metrics, or NULL.
void summary_print_sweep(const struct plan *plan, json_t *const *outcomes, FILE *output);
