#include "compute/tensor_set.h"

#include "base/hash.h"

#include <stdlib.h>

#define PROBE_BYTES (SHADOW_PROBES * sizeof(float))
// A payload is checked for NaNs in pieces of this many values.
#define PIECE_VALUES 32768
// Pieces of a part keep the alignment that it has on a device.
#define PIECE_ALIGNMENT_VALUES 64
// Each piece has its own copy of a codec's table, and is at least this many times as large.
#define PIECE_TABLES_MIN 16

size_t part_capacity(enum codec codec, size_t part_bytes)
{
    return MAX(part_bytes / (codec == CODEC_NONE ? 4 : codec <= CODEC_FLOAT16 ? 2 : 1), 1);
}

static struct payload *allocate_zeros(size_t size)
{
    uint8_t *bytes;
    struct payload *zeros = payload_allocate(size, &bytes);
    memset(bytes, 0, size);
    return zeros;
}

// All parts of a blank set share `zeros`, which is NULL for any other.
static void cut_into_parts(struct tensor_set *set, size_t index, struct part_layout layout, bool on_device,
                           struct payload *zeros)
{
    struct tensor *tensor = &set->tensors[index];
    enum codec codec = layout.tensor_codecs ? layout.tensor_codecs[index] : layout.codec;
    const struct part_traits *traits = set->traits ? &set->traits[index] : NULL;
    bool is_gathered = traits && traits->is_gathered, is_view = traits && traits->view.data;
    size_t capacity = is_gathered ? tensor_count(tensor) : part_capacity(codec, layout.part_bytes);
    // The parts keep their borders, so peers that do compress such a tensor still agree on those.
    if (!layout.tensor_codecs && codec > CODEC_FLOAT16 && tensor_count(tensor) <= SMALL_TENSOR_VALUES)
        codec = CODEC_NONE;
    size_t count = tensor_count(tensor), part_count = MAX(divide_up(count, capacity), 1);
    bool shadow = !tensor->data;
    tensor->data = shadow ? allocate_zeros(part_count * PROBE_BYTES) : payload_retain(zeros ? zeros : tensor->data);
    struct slice whole = tensor->data->slices[0];
    for (size_t i = 0; i < part_count; i++) {
        size_t size = MIN(capacity, count - i * capacity);
        struct slice bytes =
            shadow ? (struct slice){whole.block, i * PROBE_BYTES, PROBE_BYTES}
                   : (struct slice){whole.block, whole.offset + (zeros ? 0 : i * capacity * sizeof(float)),
                                    size * sizeof(float)};
        *ARRAY_APPEND(set->parts) =
            (struct part){size,         bytes,
                          shadow,       index,
                          i * capacity, on_device && !shadow && !zeros && !is_gathered ? &set->device : NULL,
                          codec,        layout.is_blank,
                          is_view,      .traits = traits};
    }
}

void tensor_set_init(struct tensor_set *set, const struct tensor *tensors, size_t count, struct part_layout layout,
                     bool on_device)
{
    *set = (struct tensor_set){
        duplicate(tensors, count * sizeof *tensors), count, .first_parts = NEW_ARRAY(size_t, count + 1),
        .traits = layout.traits ? duplicate(layout.traits, count * sizeof *layout.traits) : NULL};
    struct payload *zeros =
        layout.is_blank ? allocate_zeros(part_capacity(CODEC_COUNT - 1, layout.part_bytes) * sizeof(float)) : NULL;
    for (size_t i = 0; i < count; i++) {
        cut_into_parts(set, i, layout, on_device, zeros);
        set->first_parts[i + 1] = set->parts.count;
    }
    payload_release(zeros);
    for (size_t i = 0; i < set->parts.count; i++)
        set->encoded_bytes += part_encoded_bytes(&set->parts.items[i]);
}

void tensor_set_free(struct tensor_set *set)
{
    for (size_t i = 0; i < set->tensor_count; i++)
        payload_release(set->tensors[i].data);
    free(set->tensors);
    free(set->first_parts);
    free(set->traits);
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

static size_t piece_count_of(const struct part *part, size_t least_bytes)
{
    least_bytes = MAX(least_bytes, PIECE_TABLES_MIN * codec_bytes(part->codec, 0, 1));
    return MAX(MIN(part_encoded_bytes(part) / least_bytes, part->count / PIECE_ALIGNMENT_VALUES), 1);
}

struct part_pieces tensor_set_cut(const struct tensor_set *set, size_t least_bytes)
{
    size_t total = 0;
    for (size_t i = 0; i < set->parts.count; i++)
        total += piece_count_of(&set->parts.items[i], least_bytes);
    struct part_pieces pieces = {NEW_ARRAY(struct part, total), .spare_probes = block_allocate(total * PROBE_BYTES)};
    memset(pieces.spare_probes->data, 0, total * PROBE_BYTES);
    for (const struct part *part = set->parts.items; part < set->parts.items + set->parts.count; part++) {
        size_t count = piece_count_of(part, least_bytes), units = part->count / PIECE_ALIGNMENT_VALUES;
        for (size_t i = 0, first = 0; i < count; i++) {
            size_t end = i + 1 < count ? (i + 1) * units / count * PIECE_ALIGNMENT_VALUES : part->count;
            struct part piece = *part;
            piece.count = end - first;
            piece.first += first;
            if (!part->shadow)
                piece.bytes = (struct slice){part->bytes.block, part->bytes.offset + first * sizeof(float),
                                             piece.count * sizeof(float)};
            else if (i > 0)
                piece.bytes = (struct slice){pieces.spare_probes, pieces.count * PROBE_BYTES, PROBE_BYTES};
            pieces.items[pieces.count++] = piece;
            first = end;
        }
    }
    return pieces;
}

void part_pieces_free(struct part_pieces *pieces)
{
    block_release(pieces->spare_probes);
    free(pieces->items);
}

struct payload *tensor_set_filler(const struct tensor_set *set, size_t bytes)
{
    static const float ZEROS[SHADOW_PROBES];
    return set->parts.items->shadow ? payload_of_block(block_shadow(bytes, ZEROS), bytes) : allocate_zeros(bytes);
}

bool tensor_set_has_room(const struct tensor_set *set, size_t bytes)
{
    return set->parts.items->shadow || block_has_room(bytes);
}

static const struct part *first_part_of(const struct tensor_set *set, size_t index)
{
    return &set->parts.items[set->first_parts[index]];
}

size_t tensor_set_part_values(const struct tensor_set *set, size_t index)
{
    return first_part_of(set, index)->count;
}

// A run of a tensor's values as one part. It is not for shadows.
static struct part range_of(const struct tensor_set *set, size_t index, size_t first, size_t count)
{
    struct part range = *first_part_of(set, index);
    range.count = count;
    range.first = first;
    range.bytes.offset += first * sizeof(float);
    range.bytes.size = count * sizeof(float);
    return range;
}

// A shadow payload carries one set of probes: those of the part in which it begins.
struct payload *tensor_set_read(const struct tensor_set *set, size_t index, size_t first, size_t count,
                                struct device_queue *queue)
{
    const struct part *parts = first_part_of(set, index);
    size_t bytes = count * sizeof(float);
    if (parts->shadow)
        return payload_of_block(block_shadow(bytes, part_values(&parts[first / MAX(parts->count, 1)])), bytes);
    struct error ignored; // the peer's next step reports a lost device
    struct part range = range_of(set, index, first, count);
    struct block *block = block_try_allocate(bytes);
    if (block && parts_read(&range, 1, queue, block->data, &ignored))
        return payload_of_block(block, bytes);
    block_release(block);
    return NULL;
}

bool tensor_set_accepts(const struct tensor_set *set, size_t index, const struct payload *values)
{
    if (first_part_of(set, index)->shadow)
        return values->size == 0 ||
               (payload_probes(values) && floats_are_finite(payload_probes(values), SHADOW_PROBES));
    float piece[PIECE_VALUES];
    bool is_finite = true;
    for (size_t offset = 0; offset < values->size; offset += sizeof piece) {
        payload_read(values, offset, piece, MIN(values->size - offset, sizeof piece));
        is_finite &= floats_are_finite(piece, MIN(values->size - offset, sizeof piece) / sizeof *piece);
    }
    return is_finite;
}

bool tensor_set_write(const struct tensor_set *set, size_t index, size_t first, const struct payload *values,
                      struct device_queue *queue, struct error *error)
{
    const struct part *parts = first_part_of(set, index);
    size_t count = values->size / sizeof(float);
    if (count == 0)
        return true;
    if (!parts->shadow) {
        struct part range = range_of(set, index, first, count);
        return parts_write(&range, 1, queue, values, error);
    }
    for (size_t i = divide_up(first, parts->count); i < divide_up(first + count, parts->count); i++)
        memcpy(part_values(&parts[i]), payload_probes(values), PROBE_BYTES);
    return true;
}
