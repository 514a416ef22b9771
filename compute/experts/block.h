// One block of a batch: where its inputs go in the workspace, and what it costs.
#pragma once

#include "compute/experts/layers.h"

// Returns a pass with its input, mask and gradient in place at the start of `scratch`. The caller adds the queue and
// weights.
struct pass block_lay_out(const struct expert_spec *spec, enum direction direction, size_t samples, size_t positions,
                          float *scratch);
// Measures the cost by running the class on a device that only counts. `spec` must come from spec_as_computed.
struct expert_cost block_cost(const struct expert_spec *spec, enum direction direction, size_t samples,
                              size_t positions);

static inline size_t block_samples(size_t block_rows, size_t positions)
{
    return positions < block_rows ? block_rows / positions : 1;
}

static inline bool spec_learns(const struct expert_spec *spec, enum direction direction)
{
    return direction == BACKWARD && spec->optimizer.kind != OPTIMIZER_NONE;
}
