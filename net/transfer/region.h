// The memory of one tensor, and pools that bound how much of it a peer holds. Regions are used again, since touching
// new memory is far slower than sending it.
#pragma once

#include "base/list.h"
#include "compute/tensor_memory.h"
#include "net/transfer/transport.h"
#include "net/world.h"

struct region_pool;

// References are counted on the peer's thread only. Its taker fills it in a job, before it is offered.
struct region {
    // The first five fields are read-only views of `memory`, which owns the bytes. They are fixed once it is allocated.
    size_t size;
    bool on_device;
    struct block *block; // NULL unless the bytes are in the host's memory
    struct device *device;
    uint8_t *device_memory;
    struct tensor_transport *transport; // that it can be offered through, besides tcp
    void *transport_state;

    struct tensor_memory memory;
    struct region_pool *pool;
    struct list in_idle;
    unsigned references;
    bool is_spoiled; // a transfer broke off, and may still read or write it: it is not used again
};

struct region_pool_options {
    size_t limit_bytes; // a tensor that is larger than this gets its turn alone
    bool on_device;
    enum tensor_contents contents;
    struct tensor_transport *transport; // for a pool whose regions are offered; it must outlive them
};

// The callee owns the region's one reference. `region` is NULL after a failure.
typedef void region_fn(void *context, struct outcome outcome, struct region *region);

struct region_pool *region_pool_open(struct world *world, const struct region_pool_options *options);
// Nothing may be taken from it afterwards. It goes once its regions are back. NULL is ignored.
void region_pool_close(struct region_pool *pool);

// Waits, in order, until the pool has room. `size` is at least 1. world_cancel takes the handle.
handle region_take(struct region_pool *pool, size_t size, region_fn *done, void *context);
// One of no pool, which has no memory yet.
struct region *region_bare(size_t size);
// NULL is ignored.
void region_release(struct region *region);

// For a transport that brings the host memory itself. Takes over the caller's reference to the block.
static inline void region_adopt(struct region *region, struct block *block)
{
    region->block = block;
    tensor_memory_adopt(&region->memory, block);
}

static inline struct region *region_retain(struct region *region)
{
    region->references++;
    return region;
}
