// A region is the reference-counted buffer of one tensor, and a pool bounds how many bytes of regions a peer holds.
// Pools reuse their regions, since touching new memory is far slower than sending it.
#pragma once

#include "base/list.h"
#include "compute/tensor_memory.h"
#include "net/transfer/transport.h"
#include "net/world.h"

struct region_pool;

// Retain and release it on the peer's thread only. Whoever takes it from a pool fills it in a job, before offering it.
struct region {
    // The first five fields are read-only views of `memory`, which owns the bytes. They are fixed once it is allocated.
    size_t size;
    bool on_device;
    struct block *block; // NULL unless the bytes are in the host's memory
    struct device *device;
    uint8_t *device_memory;
    struct tensor_transport *transport; // the transport that it can be offered through, besides tcp
    void *transport_state;

    struct tensor_memory memory;
    struct region_pool *pool;
    struct list in_idle;
    unsigned references;
    bool is_unusable; // a broken transfer may still access it, or its allocation failed
};

struct region_pool_options {
    size_t limit_bytes; // a larger tensor waits until it can have the pool to itself
    bool on_device;
    enum tensor_contents contents;
    struct tensor_transport *transport; // for a pool whose regions are offered; it must outlive them
};

// The callback owns the region's only reference. `region` is NULL after a failure.
typedef void region_fn(void *context, struct outcome outcome, struct region *region);

struct region_pool *region_pool_open(struct world *world, const struct region_pool_options *options);
// Nothing may be taken from the pool afterwards. It is freed once all of its regions have been released. NULL is
// ignored.
void region_pool_close(struct region_pool *pool);

// Frees idle regions, the least recently used first, until no more than so many regions and bytes are left idle.
void region_pool_trim(struct region_pool *pool, size_t count, size_t bytes);

// Takes a region once the pool has room; requests are served in order. `size` is at least 1. Returns a handle for
// world_cancel.
handle region_take(struct region_pool *pool, size_t size, region_fn *done, void *context);
// Creates a region that belongs to no pool and has no memory yet.
struct region *region_create_empty(size_t size);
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
