// One suite for all back ends: every case runs on the device and on the plain reference, and the results must agree.
#pragma once

#include "compute/expert.h"

struct suite_options {
    const char *only; // the cases whose names contain this; NULL for all
    bool is_quick;    // skips the sizes that are too slow on an emulated GPU
    // Called once for each case. `failure` is NULL if it has passed.
    void (*report)(void *context, const char *name, size_t trials, const char *failure);
    void *context;
};

void suite_run(struct device *device, const struct suite_options *options);
// Returns the inputs of a backward request, with the gradient last. The caller clears it.
struct tensor_list random_expert_inputs(const struct expert_spec *spec, size_t samples, uint32_t positions,
                                        uint64_t seed);
