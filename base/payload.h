// Immutable, reference-counted bytes, held as slices of shared blocks, so that cutting and joining copy nothing.
#pragma once

#include "base/arena.h"
#include "base/block.h"

struct slice {
    struct block *block; // a reference of the slice's owner
    size_t offset, size;
};

struct payload {
    atomic_uint references;
    uint32_t slice_count;
    size_t size;
    struct slice slices[];
};

// A payload with unset slices, for the caller to fill.
struct payload *payload_with_slices(size_t slice_count, size_t size);
// The caller fills `*bytes` before it shares the payload.
struct payload *payload_allocate(size_t size, uint8_t **bytes);
struct payload *payload_copy_of(struct span bytes);
// Takes over the caller's reference to the block.
struct payload *payload_of_block(struct block *block, size_t size);
// Takes a reference of its own.
struct payload *payload_of_slice(struct slice slice);
// The range must lie within the payload.
struct payload *payload_part(const struct payload *payload, size_t offset, size_t size);
void payload_release(struct payload *payload);

// Copies out a range that lies within the payload. A shadow reads as zeros.
void payload_read(const struct payload *payload, size_t offset, void *destination, size_t size);
// The payload as one run of bytes: itself if it is one already, else a copy in the arena.
struct span payload_flatten(const struct payload *payload, struct arena *arena);
// The probes of a payload that is one whole shadow, with its pieces in order; else NULL.
const float *payload_probes(const struct payload *payload);
bool payload_has_borrowed(const struct payload *payload);
// Gives the slice a copy of its bytes, if they lie in a borrowed block.
void slice_copy_borrowed(struct slice *slice);
uint64_t payload_hash(uint64_t seed, const struct payload *payload);

static inline struct payload *payload_retain(struct payload *payload)
{
    atomic_fetch_add_explicit(&payload->references, 1, memory_order_relaxed);
    return payload;
}

// Not for a slice of a shadow.
static inline struct span slice_span(const struct slice *slice)
{
    return span_of(slice->block->data + slice->offset, slice->size);
}
