#include "base/payload.h"

#include "base/checksum.h"
#include "base/hash.h"

#include <assert.h>
#include <stdlib.h>

struct payload *payload_with_slices(size_t slice_count, size_t size)
{
    struct payload *payload = allocate(sizeof *payload + slice_count * sizeof(struct slice));
    atomic_init(&payload->references, 1);
    payload->slice_count = (uint32_t)slice_count;
    payload->size = size;
    return payload;
}

struct payload *payload_of_block(struct block *block, size_t size)
{
    struct payload *payload = payload_with_slices(1, size);
    payload->slices[0] = (struct slice){block, 0, size};
    return payload;
}

struct payload *payload_of_slice(struct slice slice)
{
    struct payload *payload = payload_with_slices(1, slice.size);
    payload->slices[0] = (struct slice){block_retain(slice.block), slice.offset, slice.size};
    return payload;
}

struct payload *payload_allocate(size_t size, uint8_t **bytes)
{
    struct block *block = block_allocate(size);
    *bytes = block->data;
    return payload_of_block(block, size);
}

struct payload *payload_copy_of(struct span bytes)
{
    uint8_t *copy;
    struct payload *payload = payload_allocate(bytes.size, &copy);
    if (bytes.size)
        memcpy(copy, bytes.data, bytes.size);
    return payload;
}

// Walks the slices that cover a range, trimmed to it.
struct walk {
    const struct slice *next;
    size_t skip_bytes, left_bytes;
};

static struct walk walk_over(const struct payload *payload, size_t offset, size_t size)
{
    assert(offset <= payload->size && size <= payload->size - offset);
    return (struct walk){payload->slices, offset, size};
}

static bool walk_next(struct walk *walk, struct slice *slice)
{
    if (walk->left_bytes == 0)
        return false;
    while (walk->skip_bytes >= walk->next->size)
        walk->skip_bytes -= walk->next++->size;
    *slice = *walk->next++;
    slice->offset += walk->skip_bytes;
    slice->size = MIN(slice->size - walk->skip_bytes, walk->left_bytes);
    walk->skip_bytes = 0;
    walk->left_bytes -= slice->size;
    return true;
}

struct payload *payload_part(const struct payload *payload, size_t offset, size_t size)
{
    struct slice slice;
    size_t count = 0;
    for (struct walk walk = walk_over(payload, offset, size); walk_next(&walk, &slice);)
        count++;
    struct payload *part = payload_with_slices(count, size);
    count = 0;
    for (struct walk walk = walk_over(payload, offset, size); walk_next(&walk, &slice);) {
        block_retain(slice.block);
        part->slices[count++] = slice;
    }
    return part;
}

struct payload *payload_join(struct payload *const *payloads, size_t count)
{
    size_t slice_count = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        slice_count += payloads[i]->slice_count;
        size += payloads[i]->size;
    }
    struct payload *joined = payload_with_slices(slice_count, size);
    struct slice *next = joined->slices;
    for (size_t i = 0; i < count; i++) {
        for (uint32_t j = 0; j < payloads[i]->slice_count; j++) {
            block_retain(payloads[i]->slices[j].block);
            *next++ = payloads[i]->slices[j];
        }
    }
    return joined;
}

void payload_release(struct payload *payload)
{
    if (!payload || !references_drop(&payload->references))
        return;
    for (uint32_t i = 0; i < payload->slice_count; i++)
        block_release(payload->slices[i].block);
    free(payload);
}

void payload_read(const struct payload *payload, size_t offset, void *destination, size_t size)
{
    uint8_t *next = destination;
    struct slice slice;
    for (struct walk walk = walk_over(payload, offset, size); walk_next(&walk, &slice); next += slice.size) {
        if (slice.block->data)
            memcpy(next, slice_span(&slice).data, slice.size);
        else
            memset(next, 0, slice.size);
    }
}

struct span payload_flatten(const struct payload *payload, struct arena *arena)
{
    if (payload->slice_count == 1 && payload->slices[0].block->data)
        return slice_span(&payload->slices[0]);
    void *copy = arena_allocate(arena, payload->size);
    payload_read(payload, 0, copy, payload->size);
    return span_of(copy, payload->size);
}

const float *payload_probes(const struct payload *payload)
{
    if (payload->slice_count == 0)
        return NULL;
    const struct block *shadow = payload->slices[0].block;
    size_t offset = 0;
    for (uint32_t i = 0; i < payload->slice_count; offset += payload->slices[i++].size)
        if (payload->slices[i].block != shadow || payload->slices[i].offset != offset)
            return NULL;
    return offset == shadow->capacity ? shadow->probes : NULL;
}

bool payload_has_borrowed(const struct payload *payload)
{
    for (uint32_t i = 0; i < payload->slice_count; i++)
        if (payload->slices[i].block->is_borrowed)
            return true;
    return false;
}

void slice_copy_borrowed(struct slice *slice)
{
    if (!slice->block->is_borrowed)
        return;
    struct block *copy = block_allocate(slice->size);
    memcpy(copy->data, slice_span(slice).data, slice->size);
    block_release(slice->block);
    *slice = (struct slice){copy, 0, slice->size};
}

uint64_t payload_hash(uint64_t seed, const struct payload *payload)
{
    for (uint32_t i = 0; i < payload->slice_count; i++) {
        const struct slice *slice = &payload->slices[i];
        seed = slice->block->data ? checksum_quick(seed, slice_span(slice))
                                  : checksum_quick(hash_combine(seed, slice->size),
                                                   span_of(slice->block->probes, SHADOW_PROBES * sizeof(float)));
    }
    return seed;
}
