#include "compute/tensor_set.h"

#include "base/hash.h"

#include <stdlib.h>

#define PROBE_BYTES (SHADOW_PROBES * sizeof(float))
// A payload is checked for NaNs in pieces of this many values.
#define PIECE_VALUES 32768

size_t part_capacity(enum codec codec, size_t part_bytes)
{
    return MAX(part_bytes / (codec == CODEC_NONE ? 4 : codec <= CODEC_FLOAT16 ? 2 : 1), 1);
}

static void cut_into_parts(struct tensor_set *set, size_t index, struct part_layout layout, bool on_device)
{
    struct tensor *tensor = &set->tensors[index];
    enum codec codec = layout.tensor_codecs ? layout.tensor_codecs[index] : layout.codec;
    size_t capacity = part_capacity(codec, layout.part_bytes);
    // The parts keep their borders, so peers that do compress such a tensor still agree on those.
    if (!layout.tensor_codecs && codec > CODEC_FLOAT16 && tensor_count(tensor) <= SMALL_TENSOR_VALUES)
        codec = CODEC_NONE;
    size_t count = tensor_count(tensor), part_count = MAX(divide_up(count, capacity), 1);
    bool shadow = !tensor->data;
    uint8_t *probes;
    tensor->data = shadow ? payload_allocate(part_count * PROBE_BYTES, &probes) : payload_retain(tensor->data);
    if (shadow)
        memset(probes, 0, tensor->data->size);
    struct slice whole = tensor->data->slices[0];
    for (size_t i = 0; i < part_count; i++) {
        size_t size = MIN(capacity, count - i * capacity);
        struct slice bytes =
            shadow ? (struct slice){whole.block, i * PROBE_BYTES, PROBE_BYTES}
                   : (struct slice){whole.block, whole.offset + i * capacity * sizeof(float), size * sizeof(float)};
        *ARRAY_APPEND(set->parts) =
            (struct part){size, bytes, shadow, index, i * capacity, on_device && !shadow ? &set->device : NULL, codec};
    }
}

void tensor_set_init(struct tensor_set *set, const struct tensor *tensors, size_t count, struct part_layout layout,
                     bool on_device)
{
    *set = (struct tensor_set){duplicate(tensors, count * sizeof *tensors), count,
                               .first_parts = NEW_ARRAY(size_t, count + 1)};
    for (size_t i = 0; i < count; i++) {
        cut_into_parts(set, i, layout, on_device);
        set->first_parts[i + 1] = set->parts.count;
    }
}

void tensor_set_free(struct tensor_set *set)
{
    for (size_t i = 0; i < set->tensor_count; i++)
        payload_release(set->tensors[i].data);
    free(set->tensors);
    free(set->first_parts);
    free(set->parts.items);
}

uint64_t tensor_set_layout_hash(const struct tensor_set *set)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < set->parts.count; i++)
        hash = hash_combine(hash, set->parts.items[i].count);
    return hash;
}

bool tensor_set_is_uncompressed(const struct tensor_set *set)
{
    for (size_t i = 0; i < set->parts.count; i++)
        if (set->parts.items[i].codec != CODEC_NONE)
            return false;
    return true;
}

size_t tensor_set_bytes(const struct tensor_set *set)
{
    size_t bytes = 0;
    for (size_t i = 0; i < set->tensor_count; i++)
        bytes += tensor_bytes(&set->tensors[i]);
    return bytes;
}

static const struct part *first_part_of(const struct tensor_set *set, size_t index)
{
    return &set->parts.items[set->first_parts[index]];
}

static size_t part_count_of(const struct tensor_set *set, size_t index)
{
    return set->first_parts[index + 1] - set->first_parts[index];
}

// A shadow payload carries one set of probes, so those of the tensor's first part stand for all of its parts.
struct tensor tensor_set_copy(const struct tensor_set *set, size_t index, struct device_queue *queue, enum codec codec)
{
    const struct part *parts = first_part_of(set, index);
    struct tensor copy = set->tensors[index];
    if (parts->shadow) {
        copy.codec = codec;
        copy.data = payload_of_block(block_shadow(tensor_bytes(&copy), part_values(parts)), tensor_bytes(&copy));
        return copy;
    }
    struct error ignored; // the peer's next step reports a lost device
    struct block *block = block_try_allocate(tensor_bytes(&copy));
    if (!block || !parts_read(parts, part_count_of(set, index), queue, block->data, &ignored)) {
        block_release(block);
        return (struct tensor){0};
    }
    copy.data = payload_of_block(block, tensor_bytes(&copy));
    tensor_encode(&copy, codec); // if there is no memory for that, the copy stays uncompressed
    return copy;
}

bool tensor_set_decode(const struct tensor_set *set, size_t index, struct tensor *received)
{
    struct error ignored;
    bool shadow = first_part_of(set, index)->shadow;
    const float *probes = shadow ? payload_probes(received->data) : NULL;
    struct payload *decoded = probes   ? payload_copy_of(span_of(probes, PROBE_BYTES))
                              : shadow ? NULL
                                       : tensor_decode(received, &ignored);
    if (!decoded)
        return false;
    payload_release(received->data);
    received->data = decoded;
    float piece[PIECE_VALUES];
    bool is_finite = true;
    for (size_t offset = 0; offset < decoded->size; offset += sizeof piece) {
        payload_read(decoded, offset, piece, MIN(decoded->size - offset, sizeof piece));
        is_finite &= floats_are_finite(piece, MIN(decoded->size - offset, sizeof piece) / sizeof *piece);
    }
    return is_finite;
}

bool tensor_set_write(const struct tensor_set *set, size_t index, struct device_queue *queue,
                      const struct tensor *decoded, struct error *error)
{
    const struct part *parts = first_part_of(set, index);
    size_t count = part_count_of(set, index);
    // Every part of a shadow takes the same probes.
    size_t parts_per_write = parts->shadow ? 1 : count;
    for (size_t first = 0; first < count; first += parts_per_write)
        if (!parts_write(parts + first, parts_per_write, queue, decoded->data, error))
            return false;
    return true;
}
