// A lower bound on the time of an all-reduce, from the scenario's network alone. docs/model.md derives it.
#pragma once

#include "sim/simulation.h"

// `bytes` is the size of the encoded tensors.
double allreduce_bound_s(const struct simulation *simulation, const uint32_t *peers, size_t count, double bytes);
