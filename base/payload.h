// Payloads: immutable, reference-counted bytes, held as slices of shared blocks, so that cutting and joining copy
// nothing.
#pragma once

#include "base/arena.h"
#include "base/block.h"

struct slice {
    struct block *block; // the slice's owner holds one reference to it
    size_t offset, size;
};

struct payload {
    atomic_uint references;
    uint32_t slice_count;
    size_t size;
    struct slice slices[];
};

// Returns a payload whose slices the caller must fill in.
struct payload *payload_with_slices(size_t slice_count, size_t size);
// The caller fills `*bytes` before it shares the payload.
struct payload *payload_allocate(size_t size, uint8_t **bytes);
struct payload *payload_copy_of(struct span bytes);
// Takes over the caller's reference to the block.
struct payload *payload_of_block(struct block *block, size_t size);
// Retains the slice's block; the caller keeps its own reference.
struct payload *payload_of_slice(struct slice slice);
// Returns a new payload that shares a range of this one's bytes. The range must lie within the payload.
struct payload *payload_part(const struct payload *payload, size_t offset, size_t size);
// Returns a new payload that shares the bytes of several, in order.
struct payload *payload_join(struct payload *const *payloads, size_t count);
void payload_release(struct payload *payload);

// Copies out a range that lies within the payload. A shadow reads as zeros.
void payload_read(const struct payload *payload, size_t offset, void *destination, size_t size);
// Returns the payload as contiguous bytes: its own if they are contiguous already, else a copy in the arena.
struct span payload_flatten(const struct payload *payload, struct arena *arena);
// Returns the probes (base/block.h) of a payload that is one whole shadow with its pieces in order; else NULL.
const float *payload_probes(const struct payload *payload);
bool payload_has_borrowed(const struct payload *payload);
// If the slice lies in a borrowed block, replaces it by a copy that the slice owns.
void slice_copy_borrowed(struct slice *slice);
uint64_t payload_hash(uint64_t seed, const struct payload *payload);

static inline struct payload *payload_retain(struct payload *payload)
{
    atomic_fetch_add_explicit(&payload->references, 1, memory_order_relaxed);
    return payload;
}

// The slice must not be a shadow's, which has no bytes.
static inline struct span slice_span(const struct slice *slice)
{
    return span_of(slice->block->data + slice->offset, slice->size);
}
