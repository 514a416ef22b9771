// A pool of pinned (page-locked) memory for copies to and from a GPU. Allocate from it with block_allocate_in. The
// memory comes in slabs, which a thread of the pool pins ahead of need, so that allocating and releasing never wait for
// a device.
#pragma once

#include "base/block.h"
#include "base/error.h"

// Smaller blocks are ordinary ones, since copying them costs less than a transfer of their own.
#define BLOCK_POOL_MIN_BYTES (32 * KIB)
// This is also the size of the largest pinned block.
#define BLOCK_POOL_SLAB_BYTES (32 * MIB)

struct block_pool_options {
    size_t limit_bytes;
    // Both run on the pool's thread. After `pin` has failed, the pool grows no further.
    bool (*pin)(void *context, void *slab, size_t bytes);
    void (*unpin)(void *context, void *slab);
    void *context;
};

// Returns once the first slabs are pinned. Returns NULL if the pool's thread cannot start.
struct block_pool *block_pool_open(const struct block_pool_options *options, struct error *error);
// Unpins all slabs, and nothing may be allocated afterwards. Blocks stay valid as ordinary memory, and the pool is
// freed with the last of them. NULL is ignored.
void block_pool_close(struct block_pool *pool);
// Returns a block's bytes to its pool. Only block_release calls it.
void block_pool_take_back(const struct block *block);
