// The block that one thread reads or decrypts into, for all of its connections. Messages refer to the block instead of
// copying from it. When none does any more, it is reused from the start, while it is still in the cache.
#pragma once

#include "base/payload.h"

#define READ_BLOCK_BYTES (512 * KIB)

// Zero-initialize it. To free it, release `block`.
struct read_buffer {
    struct block *block;
    size_t used_bytes;
    struct block_pool *_Atomic pool; // where new blocks come from, or NULL; another thread may set it
};

// Returns the free part of the block, which is at least `least_bytes`. The slice is borrowed.
struct slice read_buffer_room(struct read_buffer *buffer, size_t least_bytes);
// Marks the first `size` bytes of the free part as filled, and returns them. The slice is borrowed.
struct slice read_buffer_commit(struct read_buffer *buffer, size_t size);
