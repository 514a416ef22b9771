// The block that one thread reads or decrypts into, for all of its connections. Messages share it instead of copying
// from it. When none does any more it is used again from the start, while it is still in the cache.
#pragma once

#include "base/payload.h"

#define READ_BLOCK_BYTES (512 * KIB)

// All zeros has no block yet. Release `block` to drop it.
struct read_buffer {
    struct block *block;
    size_t used_bytes;
    struct block_pool *_Atomic pool; // for its next blocks, or NULL. Another thread may set it
};

// All that is left of the block, which is `least_bytes` or more. Borrowed, as is the next function's result.
struct slice read_buffer_room(struct read_buffer *buffer, size_t least_bytes);
// Gives the first `size` bytes of that room, which have been filled.
struct slice read_buffer_commit(struct read_buffer *buffer, size_t size);
