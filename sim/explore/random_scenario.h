// Generates a small random scenario from a seed: a workload, its parameters, a network and faults.
#pragma once

#include "base/buffer.h"

// Returns the names of the workloads that can be generated, as "a|b|c".
const char *draw_workload_names(void);
// Appends the scenario as TOML. `allowed` has a bit for each of those workloads. Returns the index of the chosen one.
int random_scenario_write(struct buffer *text, uint64_t seed, uint32_t allowed);
