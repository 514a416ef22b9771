// Fills a snapshot from this peer's own memory, in jobs on all cores. The state must not change until the callback.
#pragma once

#include "net/averaging/state/snapshot.h"

// `snapshot` is borrowed. It is NULL after a failure, which `error` names.
typedef void capture_done_fn(void *owner, struct snapshot *snapshot, const char *error);

// Makes a complete snapshot, with the float32 tensors in that codec. Data in borrowed blocks is copied, and other data
// is shared.
void capture_state(const struct averaging_context *context, const struct local_state *state, enum codec codec,
                   capture_done_fn *done, void *owner);
// Adds the missing pieces that the state has to a sealed snapshot, which nothing else may change meanwhile.
void capture_matching(const struct averaging_context *context, const struct local_state *state,
                      struct snapshot *snapshot, capture_done_fn *done, void *owner);
