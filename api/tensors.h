// Checks a caller's tensors and states, and converts them to the types of compute/tensor.h.
#pragma once

#include "api/apiary.h"
#include "compute/tensor.h"

// Each tensor's data is one slice. Start with zeros, and call caller_tensors_free after a failure too.
struct caller_tensors {
    struct tensor *items;
    size_t count;
};

struct caller_state {
    struct span metadata; // the caller's own bytes
    struct caller_tensors tensors;
};

// For the averaged tensors. Without `has_values`, their data are empty.
bool caller_tensors_borrow(struct caller_tensors *tensors, const apiary_tensor *given, size_t count, bool has_values,
                           struct error *error);
// For tensors that a download writes, which therefore must not overlap. `given` may be NULL.
bool caller_state_borrow(struct caller_state *state, const apiary_state *given, const struct caller_tensors *averaged,
                         struct error *error);
bool caller_state_copy(struct caller_state *state, const apiary_state *given, struct error *error);
void caller_tensors_free(struct caller_tensors *tensors);
