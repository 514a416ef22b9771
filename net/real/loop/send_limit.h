// Fits the data that waits in and before a socket to the connection's rate. Bytes cannot be overtaken once they are
// encrypted, so this bounds how long a small message waits behind bulk data. The rate is inferred from how long the
// socket stays full, which costs a connection that never fills it no clock reading and no system call.
#pragma once

#include "base/memory.h"
#include "base/units.h"

#define SEND_LIMIT_MAX_BYTES (256 * KIB)

struct send_limit {
    size_t bytes;          // the socket's TCP_NOTSENT_LOWAT; below the maximum, also the size of a write
    size_t written_bytes;  // since the limit was last chosen
    int64_t full_ns;       // how long the socket has been full in that time
    int64_t full_since_ns; // 0 while it has room
};

void send_limit_init(struct send_limit *limit, int descriptor);
// Call it after each write. `is_full` says that the socket took less than it was offered.
void send_limit_count(struct send_limit *limit, int descriptor, size_t written_bytes, bool is_full);
// Call it when the socket may have room again.
void send_limit_resume(struct send_limit *limit);
// Sets the maximum, so that the last bytes of a closing connection fit into the socket.
void send_limit_lift(struct send_limit *limit, int descriptor);

static inline bool send_limit_binds(const struct send_limit *limit)
{
    return limit->bytes < SEND_LIMIT_MAX_BYTES;
}
