// Takes a whole state from one stock or released donor, over hivemind's rpc_download_state.
#pragma once

#include "net/averaging/state/snapshot.h"

struct stock_fetch_result {
    struct outcome outcome; // of the stream, or FAILURE_MALFORMED if the state is of no use
    struct local_state state;
    // From the metadata: a released donor sends its round, and hivemind's Optimizer its epoch.
    bool has_round, has_revision;
    uint64_t round, revision;
};

// The result is borrowed.
typedef void stock_fetch_done_fn(void *owner, const struct stock_fetch_result *result);

// Unless it `takes_any_state`, the state must have the shapes of the averaged tensors. Returns the stream, whose
// cancelling ends the fetch.
handle stock_fetch_start(const struct averaging_context *context, const struct peer_id *donor, uint64_t least_revision,
                         bool takes_any_state, stock_fetch_done_fn *done, void *owner);
