// Bundles: runs of consecutive shadow parts that travel as one message, which saves a simulation the events of each
// part. Only an atomic, flat all-reduce has them, and only if `bundling` in the options allows it.
//
// A sender's further connections carry their parts side by side, and finish each wave together. So one stream stands
// for several connections, and one bundle for a wave on them. A sender with a single connection bundles parts in a row.
// The reducer takes a bundle apart, reduces each part by itself, and answers with one bundle.
#pragma once

#include "net/averaging/allreduce/allreduce.h"

// The most parts in a bundle. All are 1 if the all-reduce goes part by part.
struct bundle_limits {
    size_t side_by_side; // and so the most connections in a stream
    size_t in_a_row;
    size_t at_first; // in a row, before the round trip is known. On a long path, slow start would hold a bundle up
};

struct bundle_limits bundles_choose_limits(const struct averaging_context *context, const struct allreduce_plan *plan);
