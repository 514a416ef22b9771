// Zero-copy sending with vmsplice and splice. The pages of a block that has allows_zero_copy pass through a pipe into
// the socket. The network card, or the receiver on the same machine, then reads them where they are.
#pragma once

#include "base/payload.h"

#include <sys/types.h>

// Zero-initialize it. The pipe is opened at first use.
struct zero_copy {
    int pipe_ends[2];
    size_t piped_bytes; // bytes in the pipe; they also stay at the front of the caller's queue until they are sent
    bool is_open;
    bool has_failed; // the system does not allow it, so everything is copied
};

bool zero_copy_wants(const struct zero_copy *zero_copy, const struct slice *slice);
// Tries to put `front`, the first slice of the caller's queue, into the pipe. Returns true if the pipe holds bytes,
// which must then leave through zero_copy_send.
bool zero_copy_take(struct zero_copy *zero_copy, const struct slice *front);
// The result and errno are as for send(2).
ssize_t zero_copy_send(struct zero_copy *zero_copy, int socket, size_t *offered_bytes);
void zero_copy_close(struct zero_copy *zero_copy);
