// A rope: a queue of bytes that shares large runs and copies small ones. It builds payloads, and holds what a
// connection has yet to send or to parse. Zero-initialize it for an empty rope. An empty rope holds no memory.
#pragma once

#include "base/payload.h"

struct rope {
    struct slice *slices;
    uint32_t first, end, capacity;
    size_t size;
};

void rope_append_copy(struct rope *rope, struct span bytes);
// Retains the slice's block. A slice too small to be worth keeping the whole block for is copied instead.
void rope_append_slice(struct rope *rope, struct slice slice);
void rope_append_payload(struct rope *rope, const struct payload *payload);
// Appends the first `size` bytes of `source`, which keeps them.
void rope_append_front_of(struct rope *rope, const struct rope *source, size_t size);
// Moves the first `size` bytes of `source`.
void rope_move(struct rope *rope, struct rope *source, size_t size);

// Copies the bytes that lie in borrowed blocks, so that the rope no longer refers to any.
void rope_copy_borrowed(struct rope *rope);

// Copies up to `size` bytes from the front, and returns how many. Those bytes must not be a shadow's.
size_t rope_peek(const struct rope *rope, void *destination, size_t size);
void rope_drop(struct rope *rope, size_t size);
// Removes the first `size` bytes and returns them as a payload.
struct payload *rope_take(struct rope *rope, size_t size);
void rope_clear(struct rope *rope);
