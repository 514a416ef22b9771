#include "compute/codec.h"

#include "base/memory.h"
#include "compute/half.h"
#include "compute/vectorize.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define LEVELS 256
#define TABLE_BYTES (LEVELS * sizeof(float))
#define BLOCK_VALUES 4096
#define UNIFORM_RANGE_IN_DEVIATIONS 6
// Quantiles estimated from this many values are off by only a fraction of a bin.
#define QUANTILE_SAMPLE_MAX 16384
#define PIECE_VALUES 1024

size_t codec_bytes(enum codec codec, size_t count, size_t row_length)
{
    switch (codec) {
    case CODEC_MEANSTD_16BIT:
        return 2 * count + 2 * sizeof(float) * (count ? count / row_length : 0);
    case CODEC_FLOAT16:
        return 2 * count;
    case CODEC_QUANTILE_8BIT:
    case CODEC_UNIFORM_8BIT:
        return sizeof(int64_t) + TABLE_BYTES + count;
    case CODEC_BLOCKWISE_8BIT:
        return 2 * sizeof(int64_t) + divide_up(count, BLOCK_VALUES) * sizeof(float) + TABLE_BYTES + count;
    default:
        return count * sizeof(float);
    }
}

// Returns the sum of (value - centre), or with `squares` the sum of its squares.
VECTORIZED static double sum_about(const float *values, size_t count, double centre, bool squares)
{
    double sums[SUM_LANES] = {0}, total = 0;
    size_t i = 0;
    for (; i + SUM_LANES <= count; i += SUM_LANES)
        for (size_t lane = 0; lane < SUM_LANES; lane++)
            sums[lane] += (values[i + lane] - centre) * (squares ? values[i + lane] - centre : 1);
    for (; i < count; i++)
        total += (values[i] - centre) * (squares ? values[i] - centre : 1);
    for (size_t lane = 0; lane < SUM_LANES; lane++)
        total += sums[lane];
    return total;
}

VECTORIZED static void encode_meanstd(uint8_t *bytes, const float *values, size_t count, size_t width)
{
    size_t rows = count / width;
    for (size_t row = 0; row < rows; row++, values += width) {
        float mean = (float)(sum_about(values, width, 0, false) / (double)width), piece[PIECE_VALUES];
        float deviation = fmaxf((float)sqrt(sum_about(values, width, mean, true) / (double)width), 0x1p-23F);
        for (size_t first = 0; first < width; first += PIECE_VALUES) {
            size_t size = MIN(width - first, PIECE_VALUES);
            for (size_t i = 0; i < size; i++)
                piece[i] = (values[first + i] - mean) / deviation;
            halves_from_floats(bytes + 2 * (row * width + first), piece, size);
        }
        memcpy(bytes + 2 * count + row * sizeof mean, &mean, sizeof mean);
        memcpy(bytes + 2 * count + (rows + row) * sizeof mean, &deviation, sizeof deviation);
    }
}

VECTORIZED static void decode_meanstd(float *values, const uint8_t *bytes, size_t count, size_t width)
{
    size_t rows = count / width;
    for (size_t row = 0; row < rows; row++, values += width) {
        float mean, deviation;
        memcpy(&mean, bytes + 2 * count + row * sizeof mean, sizeof mean);
        memcpy(&deviation, bytes + 2 * count + (rows + row) * sizeof mean, sizeof deviation);
        halves_to_floats(values, bytes + 2 * row * width, width);
        for (size_t i = 0; i < width; i++)
            values[i] = values[i] * deviation + mean;
    }
}

VECTORIZED static void bin_uniformly(uint8_t *restrict bins, const float *restrict values, size_t count)
{
    double mean = sum_about(values, count, 0, false) / (double)MAX(count, 1);
    double step =
        UNIFORM_RANGE_IN_DEVIATIONS * sqrt(sum_about(values, count, mean, true) / (double)(MAX(count, 2) - 1)) / LEVELS;
    float centre = (float)mean, steps_per_unit = step > 0x1p-126 ? (float)(1 / step) : 0;
    for (size_t i = 0; i < count; i++) {
        float place = (values[i] - centre) * steps_per_unit + (LEVELS + 1) / 2.0F;
        place = place > 0 ? place : 0; // a NaN becomes 0 too
        bins[i] = (uint8_t)(int)(place < LEVELS - 1 ? place : LEVELS - 1);
    }
}

// Each bin is the number of the LEVELS - 1 sorted borders that lie below the scaled value. A piece goes through each
// step of the search together, which leaves no branch and no long chain of dependent loads.
VECTORIZED static void bin_by_borders(uint8_t *restrict bins, const float *restrict values, size_t count, float scale,
                                      const float *restrict borders)
{
    for (size_t first = 0; first < count; first += PIECE_VALUES) {
        int32_t places[PIECE_VALUES] = {0};
        size_t size = MIN(count - first, PIECE_VALUES);
        for (int32_t step = LEVELS / 2; step > 0; step /= 2)
            for (size_t i = 0; i < size; i++)
                places[i] += step & -(int32_t)(borders[places[i] + step - 1] < values[first + i] * scale);
        for (size_t i = 0; i < size; i++)
            bins[first + i] = (uint8_t)places[i];
    }
}

static int by_value(const void *a, const void *b)
{
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void bin_by_quantiles(uint8_t *bins, const float *values, size_t count)
{
    size_t taken = MIN(count, QUANTILE_SAMPLE_MAX);
    float *sample = NEW_ARRAY(float, MAX(taken, 1) + 1), borders[LEVELS - 1];
    // A prime stride visits all columns of a matrix, whatever its width.
    for (size_t i = 0; i < taken; i++) {
        float value = values[taken == count ? i : i * 2147483647 % count];
        sample[i] = isnan(value) ? 0 : value + 0.0F; // -0 becomes 0 too, so the order of equals cannot matter
    }
    qsort(sample, taken, sizeof *sample, by_value);
    for (size_t i = 1; i < LEVELS; i++) {
        size_t place = i * (MAX(taken, 1) - 1), below = place / LEVELS;
        borders[i - 1] =
            (float)(sample[below] + ((double)sample[below + 1] - sample[below]) * (double)(place % LEVELS) / LEVELS);
    }
    bin_by_borders(bins, values, count, 1, borders);
    free(sample);
}

// Each bin stands for the mean of its values.
static void encode_with_table(enum codec codec, uint8_t *bytes, const float *values, size_t count)
{
    uint8_t *bins = bytes + sizeof(int64_t) + TABLE_BYTES;
    (codec == CODEC_UNIFORM_8BIT ? bin_uniformly : bin_by_quantiles)(bins, values, count);
    double sums[LEVELS] = {0};
    size_t counts[LEVELS] = {0};
    float table[LEVELS];
    for (size_t i = 0; i < count; i++) {
        sums[bins[i]] += values[i];
        counts[bins[i]]++;
    }
    for (size_t i = 0; i < LEVELS; i++)
        table[i] = (float)(sums[i] / (double)MAX(counts[i], 1));
    memcpy(bytes, &(int64_t){LEVELS}, sizeof(int64_t));
    memcpy(bytes + sizeof(int64_t), table, TABLE_BYTES);
}

VECTORIZED static void look_up(float *restrict values, const uint8_t *restrict bins, size_t count,
                               const uint8_t *table_bytes, float scale)
{
    float table[LEVELS];
    memcpy(table, table_bytes, TABLE_BYTES);
    for (size_t i = 0; i < count; i++)
        values[i] = table[bins[i]] * scale;
}

// Dettmers's dynamic code (2016), as bitsandbytes lays it out: seven decades, each with twice the levels of the one
// below.
static void make_dynamic_table(float table[LEVELS])
{
    const int zero = LEVELS / 2 - 1;
    double decade = 1e-6;
    for (int levels = 1, place = 1; levels < LEVELS / 2; levels *= 2) {
        for (int level = 0; level < levels; level++, place++) {
            table[zero + place] = (float)(decade * (0.1 + 0.9 * (level + 0.5) / levels));
            table[zero - place] = -table[zero + place];
        }
        decade *= 10;
    }
    table[0] = -1;
    table[zero] = 0;
    table[LEVELS - 1] = 1;
}

VECTORIZED static float largest_size(const float *values, size_t count)
{
    // Without its sign, a float sorts as its bits do, and a NaN is the largest.
    int32_t largest = 0, bits;
    for (size_t i = 0; i < count; i++) {
        memcpy(&bits, values + i, sizeof bits);
        largest = MAX(largest, bits & INT32_MAX);
    }
    float size;
    memcpy(&size, &largest, sizeof size);
    return size;
}

static void encode_blockwise(uint8_t *bytes, const float *values, size_t count)
{
    size_t blocks = divide_up(count, BLOCK_VALUES);
    uint8_t *sizes = bytes + 2 * sizeof(int64_t), *bins = sizes + blocks * sizeof(float) + TABLE_BYTES;
    float table[LEVELS], borders[LEVELS - 1];
    make_dynamic_table(table);
    for (size_t i = 0; i + 1 < LEVELS; i++)
        borders[i] = (table[i] + table[i + 1]) / 2;
    memcpy(bytes, (int64_t[]){(int64_t)blocks, LEVELS}, 2 * sizeof(int64_t));
    memcpy(bins - TABLE_BYTES, table, TABLE_BYTES);
    for (size_t block = 0, first = 0; block < blocks; block++, first += BLOCK_VALUES) {
        float size = largest_size(values + first, MIN(count - first, BLOCK_VALUES));
        memcpy(sizes + block * sizeof size, &size, sizeof size);
        bin_by_borders(bins + first, values + first, MIN(count - first, BLOCK_VALUES), size > 0x1p-126F ? 1 / size : 0,
                       borders);
    }
}

static bool decode_blockwise(float *values, const uint8_t *bytes, size_t count)
{
    size_t blocks = divide_up(count, BLOCK_VALUES);
    const uint8_t *sizes = bytes + 2 * sizeof(int64_t), *table = sizes + blocks * sizeof(float);
    for (size_t block = 0, first = 0; block < blocks; block++, first += BLOCK_VALUES) {
        float size;
        memcpy(&size, sizes + block * sizeof size, sizeof size);
        look_up(values + first, table + TABLE_BYTES + first, MIN(count - first, BLOCK_VALUES), table, size);
    }
    return memcmp(bytes, (int64_t[]){(int64_t)blocks, LEVELS}, 2 * sizeof(int64_t)) == 0;
}

void codec_encode(enum codec codec, uint8_t *bytes, const float *values, size_t count, size_t row_length)
{
    if (codec == CODEC_BLOCKWISE_8BIT)
        encode_blockwise(bytes, values, count);
    else if (codec == CODEC_QUANTILE_8BIT || codec == CODEC_UNIFORM_8BIT)
        encode_with_table(codec, bytes, values, count);
    else if (codec == CODEC_FLOAT16)
        halves_from_floats(bytes, values, count);
    else if (codec == CODEC_MEANSTD_16BIT && count)
        encode_meanstd(bytes, values, count, row_length);
    else if (count)
        memcpy(bytes, values, count * sizeof *values);
}

bool codec_decode(enum codec codec, float *values, const uint8_t *bytes, size_t count, size_t row_length)
{
    if (codec == CODEC_BLOCKWISE_8BIT)
        return decode_blockwise(values, bytes, count);
    if (codec == CODEC_QUANTILE_8BIT || codec == CODEC_UNIFORM_8BIT) {
        look_up(values, bytes + sizeof(int64_t) + TABLE_BYTES, count, bytes + sizeof(int64_t), 1);
        return memcmp(bytes, &(int64_t){LEVELS}, sizeof(int64_t)) == 0;
    }
    if (codec == CODEC_FLOAT16)
        halves_to_floats(values, bytes, count);
    else if (codec == CODEC_MEANSTD_16BIT && count)
        decode_meanstd(values, bytes, count, row_length);
    else if (count)
        memcpy(values, bytes, count * sizeof *values);
    return true;
}
