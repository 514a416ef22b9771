// Taking the state from a donor: hivemind's load_state_from_peers. The tensors do not change until a whole state has
// come, with the right shapes and only finite values.
//
// state      event                                   action
// listing    the DHT gives PREFIX.all_averagers      picks a donor of the highest priority, at random
// receiving  a chunk comes                           checks its shape, and keeps it
//            the stream fails, or a chunk is wrong   discards all, and tries the next donor; fails if none is left
//            the stream ends                         asks for the tensors' write lock
// adopting   the lock is granted                     decodes and checks all tensors, and then overwrites its own
//
// A donor is given up when nothing has moved for 3 times silence_ns.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/tensor_lock.h"

struct download;

struct download_result {
    const char *error; // NULL after success
    bool has_round;    // a stock donor sends none
    uint64_t round;
    uint64_t revision; // a released donor sends none, and its round stands in
};

// After success the owner holds the write lock, so that nobody is given the new tensors under the old revision. The
// download is freed when this returns.
typedef void download_done_fn(void *owner, const struct download_result *result);

// A donor whose revision is below `least_revision` is passed over.
struct download *download_start(struct averaging_context *context, struct tensor_lock *lock, uint64_t least_revision,
                                download_done_fn *done, void *owner);
// Makes it end soon.
void download_cancel(struct download *download);
