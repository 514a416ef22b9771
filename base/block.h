// Reference-counted blocks of memory, which payloads share. References may be dropped on any thread.
#pragma once

#include "base/memory.h"

#include <stdatomic.h>

#define SHADOW_PROBES 8

struct block_pool;

struct block {
    atomic_uint references;
    bool is_mapping;  // its pages go back to the kernel with the last reference, and never to a pool
    bool is_borrowed; // see block_borrow
    // Set only on a mapping or a borrowed block. It lets the kernel send straight from the pages, which the kernel may
    // then read after the sender has dropped all its references. The owner must not write to them again until the
    // receiver has confirmed what was sent.
    bool allows_zero_copy;
    size_t capacity;
    struct block *slab;  // the larger block that it is cut from, or NULL
    uint8_t *data;       // NULL in a shadow block, which stands for data in a simulation and has only a length
    const float *probes; // a shadow's SHADOW_PROBES sample values, which are computed on in place of its bytes
    size_t probe_rows;   // how many times it has that many, one row after the other
    struct block *next_free;
    struct block_pool *pool; // the pinned pool that its bytes belong to; NULL for ordinary memory
};

// Allocates at least `size` uninitialized bytes. Large blocks are pooled, since touching new memory is far slower than
// copying.
struct block *block_allocate(size_t size);
// Like block_allocate, but returns NULL when there is no memory.
struct block *block_try_allocate(size_t size);
// Like the two above, but in pinned memory (base/block_pool.h). Any thread may call them, and they never wait for a
// device. A NULL pool, a small or huge size, or a pool without room gives an ordinary block.
struct block *block_allocate_in(struct block_pool *pool, size_t size);
struct block *block_try_allocate_in(struct block_pool *pool, size_t size);
// Makes a block from a new anonymous mapping, zeroed and untouched. Returns NULL when there is no memory.
struct block *block_try_map(size_t size);
// Takes ownership of a mapping that mmap returned.
struct block *block_of_mapping(void *data, size_t size);
struct block *block_shadow(size_t size, const float probes[SHADOW_PROBES]);
// The shadow of a matrix, with probes for each of its rows.
struct block *block_shadow_of_rows(size_t size, const float *probes, size_t rows);
void block_release(struct block *block);
// Wraps memory without owning it. The owner must keep the memory, which may be a device's, until the block's last
// reference has gone.
struct block *block_borrow(void *data);
// Whether the process could get so much more memory now. It empties the pool before it says no.
bool block_has_room(size_t size);
// Frees the ordinary blocks that are pooled for reuse.
void block_pool_empty(void);

// Returns true if that was the last reference. Its holder is then alone, and saves the locked instruction.
static inline bool references_drop(atomic_uint *references)
{
    return atomic_load_explicit(references, memory_order_acquire) == 1 ||
           atomic_fetch_sub_explicit(references, 1, memory_order_acq_rel) == 1;
}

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
