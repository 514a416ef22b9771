// Checks a caller's tensors and states, and converts them to the types of compute/tensor.h.
#pragma once

#include "api/apiary.h"
#include "compute/parts.h"

// Each tensor's data is one slice. Start with zeros, and call caller_tensors_free after a failure too.
struct caller_tensors {
    struct tensor *items;
    size_t count;
    struct view *views; // only after caller_tensors_borrow
};

struct caller_state {
    struct span metadata; // the caller's own bytes
    struct caller_tensors tensors;
};

// For tensors that are averaged or trained. Without `has_values`, their data are empty.
bool caller_tensors_borrow(struct caller_tensors *tensors, const apiary_typed_tensor *given, size_t count,
                           bool has_values, struct error *error);
// Makes them float32 for an averager, and gives the traits of those that it must convert. The caller frees these. NULL
// if one has a type that cannot be averaged.
struct part_traits *caller_tensors_as_floats(struct caller_tensors *tensors, struct error *error);
// NULL for a tensor without bytes.
const void *caller_tensor_address(const struct tensor *tensor);
// For tensors that a download writes, which therefore must not overlap. `given` may be NULL.
bool caller_state_borrow(struct caller_state *state, const apiary_state *given, const struct caller_tensors *averaged,
                         struct error *error);
bool caller_state_copy(struct caller_state *state, const apiary_state *given, struct error *error);
void caller_tensors_free(struct caller_tensors *tensors);

// Sets the type and the shape, and leaves the rest as it is.
bool caller_tensor_read_layout(struct tensor *tensor, const apiary_state_tensor *given, struct error *error);
// Appends copies to the list. Clear it after a failure too.
bool caller_tensors_copy_list(struct tensor_list *list, const apiary_state_tensor *given, size_t count,
                              struct error *error);
// `name` is the option's. A `given` of NULL stands for no compression.
bool caller_codec_read(const char *name, const char *given, enum codec *codec, struct error *error);
bool caller_uid_check(const char *uid, struct error *error);
