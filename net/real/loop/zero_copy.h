// Sending without a copy. The pages of a block that allows it (allows_zero_copy) pass through a pipe into the socket,
// and the network card, or on one machine the receiver, reads them where they are.
#pragma once

#include "base/payload.h"

#include <sys/types.h>

// All zeros has no pipe yet.
struct zero_copy {
    int pipe_ends[2];
    size_t piped_bytes; // they stay at the front of the caller's queue until they are sent
    bool is_open;
    bool has_failed; // the system does not allow it, so everything is copied
};

bool zero_copy_wants(const struct zero_copy *zero_copy, const struct slice *slice);
// True if the front of the queue is now in the pipe, and must leave through zero_copy_send.
bool zero_copy_take(struct zero_copy *zero_copy, const struct slice *front);
// Returns as send does.
ssize_t zero_copy_send(struct zero_copy *zero_copy, int socket, size_t *offered_bytes);
void zero_copy_close(struct zero_copy *zero_copy);
