// Sending without a copy. The pages of a block that allows it (may_lend) pass through a pipe into the socket, and the
// network card, or on one machine the receiver, reads them where they are.
#pragma once

#include "base/payload.h"

#include <sys/types.h>

// All zeros has no pipe yet.
struct lender {
    int pipe_ends[2];
    size_t piped_bytes; // they stay at the front of the caller's queue until they are sent
    bool is_open;
    bool has_failed; // the system does not allow it, so everything is copied
};

bool lender_wants(const struct lender *lender, const struct slice *slice);
// True if the front of the queue is now in the pipe, and must leave through lender_send.
bool lender_take(struct lender *lender, const struct slice *front);
// Returns as send does.
ssize_t lender_send(struct lender *lender, int socket, size_t *offered_bytes);
void lender_close(struct lender *lender);
