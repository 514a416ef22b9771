// Prints the summary table of a single run or of a sweep.
#pragma once

#include "cli/common/plan.h"

void summary_print_run(const json_t *record, const struct workload *workload, FILE *output);
// Prints a row for each sweep point, with the medians of its runs. `outcomes` has each run's status and metrics, or
// NULL for a run that was not made.
void summary_print_sweep(const struct plan *plan, json_t *const *outcomes, FILE *output);
