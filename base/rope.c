#include "base/rope.h"

#include <assert.h>
#include <stdlib.h>

// A slice is shared if it is long, or if it is a good part of its block.
#define SHARED_MIN_BYTES (8 * KIB)
#define SHARED_MIN_FRACTION 4
#define COPY_BLOCK_BYTES 960

// Takes over the reference in `slice`.
static void push(struct rope *rope, struct slice slice)
{
    assert(rope->slices || (rope->capacity == 0 && rope->end == 0 && rope->first == 0));
    if (rope->end == rope->capacity) {
        uint32_t count = rope->end - rope->first;
        if (rope->first > count) {
            memmove(rope->slices, rope->slices + rope->first, count * sizeof slice);
            rope->first = 0;
            rope->end = count;
        } else {
            rope->capacity = MAX(4, 2 * rope->capacity);
            rope->slices = reallocate(rope->slices, rope->capacity * sizeof slice);
        }
    }
    rope->slices[rope->end++] = slice;
    rope->size += slice.size;
}

void rope_append_copy(struct rope *rope, struct span bytes)
{
    if (bytes.size == 0)
        return;
    if (rope->size) {
        assert(rope->slices);
        // If the last slice holds the only reference to its block, the bytes after it in that block are free to use.
        struct slice *last = &rope->slices[rope->end - 1];
        size_t end = last->offset + last->size;
        if (last->block->data && !last->block->is_mapping && !last->block->is_borrowed &&
            bytes.size <= last->block->capacity - end && block_is_exclusive(last->block)) {
            memcpy(last->block->data + end, bytes.data, bytes.size);
            last->size += bytes.size;
            rope->size += bytes.size;
            return;
        }
    }
    struct block *block = block_allocate(MAX(bytes.size, COPY_BLOCK_BYTES));
    memcpy(block->data, bytes.data, bytes.size);
    push(rope, (struct slice){block, 0, bytes.size});
}

void rope_append_slice(struct rope *rope, struct slice slice)
{
    if (slice.size == 0)
        return;
    struct slice *last = rope->size ? &rope->slices[rope->end - 1] : NULL;
    bool worth_sharing = slice.size >= SHARED_MIN_BYTES ||
                         (slice.size > COPY_BLOCK_BYTES && slice.size >= slice.block->capacity / SHARED_MIN_FRACTION);
    if (last && last->block == slice.block && last->offset + last->size == slice.offset) {
        last->size += slice.size;
        rope->size += slice.size;
    } else if (worth_sharing || !slice.block->data) {
        block_retain(slice.block);
        push(rope, slice);
    } else {
        rope_append_copy(rope, slice_span(&slice));
    }
}

void rope_append_payload(struct rope *rope, const struct payload *payload)
{
    for (uint32_t i = 0; i < payload->slice_count; i++)
        rope_append_slice(rope, payload->slices[i]);
}

void rope_append_front_of(struct rope *rope, const struct rope *source, size_t size)
{
    assert(size <= source->size);
    for (uint32_t i = source->first; size > 0; i++) {
        struct slice slice = source->slices[i];
        slice.size = MIN(slice.size, size);
        size -= slice.size;
        rope_append_slice(rope, slice);
    }
}

void rope_move(struct rope *rope, struct rope *source, size_t size)
{
    if (rope->size == 0 && size == source->size) {
        *rope = *source;
        *source = (struct rope){0};
        return;
    }
    rope_append_front_of(rope, source, size);
    rope_drop(source, size);
}

void rope_copy_borrowed(struct rope *rope)
{
    for (uint32_t i = rope->first; i < rope->end; i++)
        slice_copy_borrowed(&rope->slices[i]);
}

size_t rope_peek(const struct rope *rope, void *destination, size_t size)
{
    size = MIN(size, rope->size);
    size_t copied = 0;
    for (uint32_t i = rope->first; copied < size; i++) {
        size_t step = MIN(rope->slices[i].size, size - copied);
        memcpy((uint8_t *)destination + copied, slice_span(&rope->slices[i]).data, step);
        copied += step;
    }
    return size;
}

void rope_drop(struct rope *rope, size_t size)
{
    assert(size <= rope->size);
    rope->size -= size;
    while (size > 0) {
        struct slice *front = &rope->slices[rope->first];
        size_t step = MIN(front->size, size);
        front->offset += step;
        front->size -= step;
        size -= step;
        if (front->size == 0) {
            block_release(front->block);
            rope->first++;
        }
    }
    if (rope->size == 0) {
        free(rope->slices);
        *rope = (struct rope){0};
    }
}

struct payload *rope_take(struct rope *rope, size_t size)
{
    assert(size <= rope->size);
    size_t count = 0;
    for (size_t covered = 0; covered < size; count++)
        covered += rope->slices[rope->first + count].size;
    struct payload *payload = payload_with_slices(count, size);
    for (size_t i = 0, left = size; i < count; i++) {
        struct slice slice = rope->slices[rope->first + i];
        slice.size = MIN(slice.size, left);
        left -= slice.size;
        block_retain(slice.block);
        payload->slices[i] = slice;
    }
    rope_drop(rope, size);
    return payload;
}

void rope_clear(struct rope *rope)
{
    rope_drop(rope, rope->size);
}
