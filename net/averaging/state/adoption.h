// Makes a complete snapshot this peer's state. Jobs first decode and check all of it, and only then write any of it.
#pragma once

#include "net/averaging/state/snapshot.h"
#include "net/averaging/tensor_lock.h"

enum adoption_outcome {
    ADOPTION_DONE,    // the owner now holds the write lock
    ADOPTION_REFUSED, // the state is malformed or not finite, and nothing has changed
    ADOPTION_STOPPED, // this peer has stopped, and nothing has changed
    ADOPTION_BROKEN,  // this peer has stopped, or its device has failed, while the tensors were being written
};

// `tensors` has all of the snapshot's, decoded; those that went into the averaged tensors have no data. The callee may
// take it over.
typedef void adoption_done_fn(void *owner, enum adoption_outcome outcome, struct local_state *tensors,
                              const char *error);

// Whether a received tensor can take the place of that averaged one.
bool adoption_fits_tensor(const struct averaging_context *context, size_t index, const struct tensor *tensor,
                          struct error *error);
// Whether the first of the tensors can take the place of the averaged ones.
bool adoption_fits(const struct averaging_context *context, const struct tensor *tensors, size_t count,
                   struct error *error);
// How many of the snapshot's first tensors go into the own state: none, the averaged ones, or all of the own.
size_t adoption_target_count(const struct averaging_context *context, const struct local_state *own,
                             const struct snapshot *snapshot);
// `own` must stay as it is until the callback.
void adoption_start(const struct averaging_context *context, struct tensor_lock *lock, const struct local_state *own,
                    struct snapshot *snapshot, adoption_done_fn *done, void *owner);
