#include "compute/sparse.h"

#include <math.h>

#define TILE_SIDE 64
#define INDEX_BITS 12
#define ENTRY_BITS 14
#define LEVELS_BYTES (SPARSE_LEVELS * sizeof(float))
// The distance between two levels' borders, in deviations. The mean lies at MIDDLE_CODE.
#define STEP_DEVIATIONS 1.5
#define MIDDLE_CODE 2

#define EACH_ENTRY(entry, chunks)                                                                                      \
    for (size_t number = 0; number < (chunks)->count; number++)                                                        \
        for (size_t entry = number * (chunks)->k, end = entry + entry_count(chunks, number); entry < end; entry++)

static size_t entry_count(const struct chunks *chunks, size_t number)
{
    return MIN(chunks->k, chunk_at(chunks, number).size);
}

struct chunks sparse_chunks_of(const struct tensor *tensor, unsigned k)
{
    struct chunks chunks = tensor->rank == 2 ? (struct chunks){tensor->shape[0], tensor->shape[1], TILE_SIDE, TILE_SIDE}
                                             : (struct chunks){1, tensor_count(tensor), 1, CHUNK_VALUES};
    chunks.count = divide_up(chunks.rows, chunks.chunk_rows) * divide_up(chunks.columns, chunks.chunk_columns);
    chunks.k = k;
    return chunks;
}

size_t sparse_message_bytes(const struct chunks *chunks)
{
    size_t entries = 0;
    for (size_t number = 0; number < chunks->count; number++)
        entries += entry_count(chunks, number);
    return LEVELS_BYTES + round_up(divide_up(entries * ENTRY_BITS, 8), sizeof(float));
}

// A value that is not finite makes every level so, for which receivers refuse the message.
void sparse_quantize(const struct chunks *chunks, const float *kept, float levels[SPARSE_LEVELS], uint8_t *codes)
{
    double count = 0, mean = 0, squares = 0, sums[SPARSE_LEVELS] = {0}, counts[SPARSE_LEVELS] = {0};
    EACH_ENTRY (entry, chunks) {
        mean += kept[entry];
        count++;
    }
    mean /= count;
    EACH_ENTRY (entry, chunks)
        squares += (kept[entry] - mean) * (kept[entry] - mean);
    double step = squares > 0 ? STEP_DEVIATIONS * sqrt(squares / (count - 1)) : 1;
    EACH_ENTRY (entry, chunks) {
        // Halves round to the even code.
        double place = (kept[entry] - mean) / step + MIDDLE_CODE;
        codes[entry] = (uint8_t)((place > 0.5) + (place >= 1.5) + (place > 2.5));
        sums[codes[entry]] += kept[entry] - mean;
        counts[codes[entry]]++;
    }
    for (size_t code = 0; code < SPARSE_LEVELS; code++)
        levels[code] = (float)(mean + sums[code] / MAX(counts[code], 1));
}

void sparse_write(uint8_t *message, const struct chunks *chunks, const float levels[SPARSE_LEVELS],
                  const uint16_t *indices, const uint8_t *codes)
{
    memset(message, 0, sparse_message_bytes(chunks));
    memcpy(message, levels, LEVELS_BYTES);
    message += LEVELS_BYTES;
    uint32_t bits = 0, bit_count = 0;
    EACH_ENTRY (entry, chunks) {
        bits |= (indices[entry] | (uint32_t)codes[entry] << INDEX_BITS) << bit_count;
        for (bit_count += ENTRY_BITS; bit_count >= 8; bit_count -= 8, bits >>= 8)
            *message++ = (uint8_t)bits;
    }
    if (bit_count)
        *message = (uint8_t)bits;
}

void sparse_read(const uint8_t *message, const struct chunks *chunks, uint16_t *indices, float *values)
{
    float levels[SPARSE_LEVELS];
    memcpy(levels, message, LEVELS_BYTES);
    message += LEVELS_BYTES;
    uint32_t bits = 0, bit_count = 0;
    EACH_ENTRY (entry, chunks) {
        for (; bit_count < ENTRY_BITS; bit_count += 8)
            bits |= (uint32_t)*message++ << bit_count;
        indices[entry] = bits % (1 << INDEX_BITS);
        values[entry] = levels[(bits >> INDEX_BITS) % SPARSE_LEVELS];
        bits >>= ENTRY_BITS;
        bit_count -= ENTRY_BITS;
    }
}
