#include "compute/host_parts.h"

#include "base/memory.h"
#include "compute/half.h"
#include "compute/vectorize.h"

#include <stdlib.h>

#define FLOAT_EXPONENT 0x7f800000
#define HALF_EXPONENT 0x7c00
// Values are located, and halves converted, this many at a time.
#define PIECE_VALUES 2048
// Within a piece, all operands advance together by this many vectors. The processor then fetches ahead in all of them
// at once, which is faster than taking them in turn.
#define STEP_VECTORS 4
#define VECTOR_VALUES 8
#define COPY_STEP_VALUES 64
#define PREFETCH_BYTES (2 * KIB)

// Compilers do not vectorize a loop over a varying number of operands by themselves.
typedef float float_vector __attribute__((vector_size(VECTOR_VALUES * sizeof(float))));

// A message's floats need not be aligned.
static inline float float_at(const uint8_t *bytes, size_t index)
{
    float value;
    memcpy(&value, bytes + index * sizeof value, sizeof value);
    return value;
}

// Only infinities and NaNs have the largest exponent, FLOAT_EXPONENT.
static inline int32_t exponent_of(float value)
{
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & FLOAT_EXPONENT;
}

VECTORIZED static bool floats_in_bytes_are_finite(const uint8_t *bytes, size_t count)
{
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, exponent_of(float_at(bytes, i)));
    return largest != FLOAT_EXPONENT;
}

// It reads the four quarters side by side, since one run alone does not keep the memory busy.
VECTORIZED static bool quarters_are_finite(const float *values, size_t count)
{
    size_t quarter = count / 4;
    int32_t largest = 0;
    for (size_t i = 0; i < quarter; i++) {
        int32_t front = MAX(exponent_of(values[i]), exponent_of(values[quarter + i]));
        int32_t back = MAX(exponent_of(values[2 * quarter + i]), exponent_of(values[3 * quarter + i]));
        largest = MAX(largest, MAX(front, back));
    }
    return largest != FLOAT_EXPONENT && floats_in_bytes_are_finite((const uint8_t *)(values + 4 * quarter), count % 4);
}

bool floats_are_finite(const float *values, size_t count)
{
    return quarters_are_finite(values, count);
}

// Without their signs, halves sort as their bits do, and infinities and NaNs are the largest.
VECTORIZED static int16_t largest_half(const uint8_t *bytes, size_t count)
{
    int16_t largest = 0, bits;
    for (size_t i = 0; i < count; i++) {
        memcpy(&bits, bytes + i * sizeof bits, sizeof bits);
        bits &= INT16_MAX;
        largest = (int16_t)MAX(largest, bits);
    }
    return largest;
}

// Gives a piece's own bytes if they are contiguous, and else a copy in `scratch`.
static const uint8_t *raw_piece(const struct source *source, size_t first, size_t count, void *scratch)
{
    size_t offset = first * source_value_bytes(source), size = count * source_value_bytes(source), within = offset;
    const struct slice *slice = source->data->slices;
    for (; within >= slice->size; slice++)
        within -= slice->size;
    if (within + size <= slice->size && slice->block->data)
        return slice_span(slice).data + within;
    payload_read(source->data, offset, scratch, size);
    return scratch;
}

// Gives a piece as float32.
static const uint8_t *piece_of(const struct source *source, size_t first, size_t count, float *scratch)
{
    uint16_t halves[PIECE_VALUES];
    if (!source->is_half)
        return raw_piece(source, first, count, scratch);
    halves_to_floats(scratch, raw_piece(source, first, count, halves), count);
    return (const uint8_t *)scratch;
}

bool halves_reach(struct payload *halves, int16_t bits)
{
    uint16_t scratch[PIECE_VALUES];
    size_t count = halves->size / sizeof *scratch;
    bool reaches = false;
    for (size_t first = 0, piece; (piece = MIN(count - first, PIECE_VALUES)); first += piece)
        reaches |= largest_half(raw_piece(&(struct source){halves, true}, first, piece, scratch), piece) >= bits;
    return reaches;
}

bool source_is_finite(const struct source *source, size_t count)
{
    if (source->is_half)
        return !halves_reach(source->data, HALF_EXPONENT);
    float scratch[PIECE_VALUES];
    bool holds = true;
    for (size_t first = 0, piece; (piece = MIN(count - first, PIECE_VALUES)); first += piece)
        holds &= floats_in_bytes_are_finite(raw_piece(source, first, piece, scratch), piece);
    return holds;
}

// Saves the previous sums in `old`. False unless all floats are finite.
VECTORIZED static bool add_piece(float *restrict sums, float *restrict old, const uint8_t *restrict floats,
                                 float factor, size_t count)
{
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        float value = float_at(floats, i);
        largest = MAX(largest, exponent_of(value));
        old[i] = sums[i];
        sums[i] += factor * value;
    }
    return largest != FLOAT_EXPONENT;
}

bool host_part_add(const struct part *part, const struct source *delta, float factor)
{
    struct block *old = block_allocate(part->bytes.size);
    float scratch[PIECE_VALUES];
    size_t done = 0;
    bool is_finite = true;
    for (size_t piece; is_finite && (piece = MIN(part_value_count(part) - done, PIECE_VALUES)); done += piece)
        is_finite = add_piece(part_values(part) + done, (float *)(void *)old->data + done,
                              piece_of(delta, done, piece, scratch), factor, piece);
    if (!is_finite)
        memcpy(part_values(part), old->data, done * sizeof(float));
    block_release(old);
    return is_finite;
}

// False, with nothing copied, unless all are finite.
static inline __attribute__((always_inline)) bool copy_if_finite(float *restrict values, const uint8_t *restrict floats,
                                                                 size_t count)
{
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = MAX(largest, exponent_of(float_at(floats, i)));
    if (largest == FLOAT_EXPONENT)
        return false;
    size_t done = 0;
    for (float_vector vector; done + VECTOR_VALUES <= count; done += VECTOR_VALUES) {
        memcpy(&vector, floats + done * sizeof(float), sizeof vector);
        memcpy(values + done, &vector, sizeof vector);
    }
    for (; done < count; done++)
        values[done] = float_at(floats, done);
    return true;
}

// This is a third faster than a check followed by memcpy, which would wait for the source and the target in turn.
VECTORIZED static bool replace_piece(float *values, const uint8_t *floats, size_t count)
{
    size_t first = 0;
    for (; first + COPY_STEP_VALUES <= count; first += COPY_STEP_VALUES) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie beyond the part
        prefetch((const void *)((uintptr_t)(values + first) + PREFETCH_BYTES), COPY_STEP_VALUES * sizeof(float));
        if (!copy_if_finite(values + first, floats + first * sizeof(float), COPY_STEP_VALUES))
            return false;
    }
    return copy_if_finite(values + first, floats + first * sizeof(float), count - first);
}

bool host_part_replace(const struct part *part, const struct source *mean)
{
    float scratch[PIECE_VALUES];
    for (size_t done = 0, piece; (piece = MIN(part_value_count(part) - done, PIECE_VALUES)); done += piece)
        if (!replace_piece(part_values(part) + done, piece_of(mean, done, piece, scratch), piece))
            return false;
    return true;
}

VECTORIZED static void approach_piece(float *restrict values, const uint8_t *restrict mean, float share, size_t count)
{
    for (size_t i = 0; i < count; i++)
        values[i] += share * (float_at(mean, i) - values[i]);
}

void host_part_approach(const struct part *part, const struct source *mean, float share)
{
    float scratch[PIECE_VALUES];
    for (size_t done = 0, piece; (piece = MIN(part_value_count(part) - done, PIECE_VALUES)); done += piece)
        approach_piece(part_values(part) + done, piece_of(mean, done, piece, scratch), share, piece);
}

// One term's piece.
struct operand {
    const uint8_t *floats;
    float *deltas; // NULL if only the mean is wanted
    float share;
};

struct reduction {
    const struct operand *operands;
    size_t operand_count;
    float *mean; // NULL if only the deltas are wanted
    float moves;
};

// Takes that many vectors from the value `first` on, with `size` bytes in each. `probe` gets a NaN if the mean is not
// finite. A term that is not finite makes the mean so too, even with a share of 0.
static inline __attribute__((always_inline)) void reduce_step(const struct reduction *reduction, size_t first,
                                                              size_t vectors, size_t size, float_vector *probe)
{
    const struct operand *end = reduction->operands + reduction->operand_count;
    float_vector mean[STEP_VECTORS] = {0}, value = {0};
    for (const struct operand *operand = reduction->operands; operand < end; operand++) {
        for (size_t i = 0; i < vectors; i++) {
            memcpy(&value, operand->floats + (first + i * VECTOR_VALUES) * sizeof(float), size);
            mean[i] += operand->share * value;
        }
    }
    for (const struct operand *next = reduction->operands; next < end; next++) {
        struct operand operand = *next;
        for (size_t i = 0; operand.deltas && i < vectors; i++) {
            memcpy(&value, operand.floats + (first + i * VECTOR_VALUES) * sizeof(float), size);
            float_vector delta = reduction->moves * (mean[i] - value);
            memcpy(operand.deltas + first + i * VECTOR_VALUES, &delta, size);
        }
    }
    for (size_t i = 0; i < vectors; i++, first += VECTOR_VALUES) {
        *probe += 0 * mean[i];
        if (reduction->mean)
            memcpy(reduction->mean + first, &mean[i], size);
    }
}

// False unless the mean is finite.
VECTORIZED static bool reduce_piece(struct reduction reduction, size_t count)
{
    float_vector probe = {0};
    size_t first = 0;
    for (; first + STEP_VECTORS * VECTOR_VALUES <= count; first += STEP_VECTORS * VECTOR_VALUES)
        reduce_step(&reduction, first, STEP_VECTORS, sizeof(float_vector), &probe);
    for (; first < count; first += VECTOR_VALUES)
        reduce_step(&reduction, first, 1, MIN(count - first, VECTOR_VALUES) * sizeof(float), &probe);
    float probes[VECTOR_VALUES];
    memcpy(probes, &probe, sizeof probes);
    return floats_are_finite(probes, VECTOR_VALUES);
}

// `whole` is for the part's first values. With `checks`, it stops and returns false at a mean that is not finite.
static bool reduce_pieces(struct reduction whole, const struct term *terms, size_t term_count, size_t value_count,
                          bool checks)
{
    size_t room = MIN(value_count, PIECE_VALUES);
    struct block *scratch = block_allocate(term_count * 2 * room * sizeof(float)); // for each term's values and deltas
    struct operand *operands = NEW_ARRAY(struct operand, term_count);
    bool stands = true;
    for (size_t done = 0, piece; stands && (piece = MIN(value_count - done, PIECE_VALUES)); done += piece) {
        struct reduction reduction = {operands, 0, whole.mean ? whole.mean + done : NULL, whole.moves};
        for (const struct term *term = terms; term < terms + term_count; term++) {
            if (!term->source.data)
                continue;
            float *values = (float *)(void *)scratch->data + reduction.operand_count * 2 * room;
            float *deltas = !term->delta           ? NULL
                            : term->source.is_half ? values + room
                                                   : (float *)(void *)term->delta_bytes + done;
            operands[reduction.operand_count++] =
                (struct operand){piece_of(&term->source, done, piece, values), deltas, term->share};
        }
        stands = reduce_piece(reduction, piece) || !checks;
        const struct operand *operand = operands;
        for (const struct term *term = terms; term < terms + term_count; operand += term++->source.data != NULL)
            if (term->delta && term->source.is_half)
                halves_from_floats(term->delta_bytes + 2 * done, operand->deltas, piece);
    }
    free(operands);
    block_release(scratch);
    return stands;
}

bool host_part_deltas(const struct part *part, const struct term *terms, size_t count, bool moves, bool checks)
{
    return reduce_pieces((struct reduction){.moves = moves}, terms, count, part_value_count(part), checks);
}

bool host_part_mean(const struct part *part, const struct term *terms, size_t count, float *mean)
{
    return reduce_pieces((struct reduction){.mean = mean}, terms, count, part_value_count(part), true);
}
