// Reference-counted memory, which payloads share. References may be dropped on any thread.
#pragma once

#include "base/memory.h"

#include <stdatomic.h>

#define SHADOW_PROBES 8

struct block_pool;

struct block {
    atomic_uint references;
    bool is_mapping;  // its pages go back to the kernel with the last reference, and never to a pool
    bool is_borrowed; // see block_borrow
    // For a mapping. The kernel may send straight from its pages, and read them after all references of the sender have
    // gone. So its owner writes to it again only once the receiver has confirmed what was sent.
    bool allows_zero_copy;
    size_t capacity;
    struct block *slab;  // the larger block that it is cut from, or NULL
    uint8_t *data;       // NULL in a shadow, which has a length and no bytes
    const float *probes; // a shadow's SHADOW_PROBES values, which go through the arithmetic in place of its bytes
    struct block *next_free;
    struct block_pool *pool; // that its bytes are part of; NULL for ordinary memory
};

// At least `size` unset bytes. Large blocks are pooled, since touching new memory is far slower than copying.
struct block *block_allocate(size_t size);
// The same, but NULL when there is no room.
struct block *block_try_allocate(size_t size);
// The same two, in pinned memory (base/block_pool.h). Any thread may call them, and they never wait for a device. A
// NULL pool, a small or huge size, or a pool without room gives an ordinary block.
struct block *block_allocate_in(struct block_pool *pool, size_t size);
struct block *block_try_allocate_in(struct block_pool *pool, size_t size);
// A mapping of its own, zeroed and untouched. NULL when there is no room.
struct block *block_try_map(size_t size);
// Takes over what mmap gave.
struct block *block_of_mapping(void *data, size_t size);
struct block *block_shadow(size_t size, const float probes[SHADOW_PROBES]);
void block_release(struct block *block);
// Over memory that stays its owner's, who keeps it until the last reference has gone. It may be a device's.
struct block *block_borrow(void *data);
// Frees the blocks that wait for reuse.
void block_pool_empty(void);

static inline struct block *block_retain(struct block *block)
{
    atomic_fetch_add_explicit(&block->references, 1, memory_order_relaxed);
    return block;
}

// True if the caller's reference is the only one, so that it may write anywhere in the block.
static inline bool block_is_exclusive(struct block *block)
{
    return atomic_load_explicit(&block->references, memory_order_acquire) == 1;
}
