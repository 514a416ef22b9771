#include "compute/cpu/packed_product.h"

#include "base/memory.h"

#include <assert.h>

#ifdef __x86_64__
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f,fma")))
#define INLINE AVX512 static inline __attribute__((always_inline))

#define VECTOR_FLOATS 16
// The micro-kernel holds this much of the output in 24 of the 32 registers.
#define PANEL_ROWS 8
#define PANEL_VECTORS 3
#define PANEL_COLUMNS (PANEL_VECTORS * VECTOR_FLOATS)
// A block of the right operand fills half of a 1 MiB L2 cache, and a block of the left one stays in L3.
#define BLOCK_DEPTH 512
#define BLOCK_COLUMNS 240
#define BLOCK_ROWS 2048
#define UNROLLED_STEPS 4
// Prefetching this far ahead hides the L2 cache's latency.
#define PREFETCH_STEPS 8

// Prefetches reach up to a panel beyond either block.
static_assert((BLOCK_ROWS + BLOCK_COLUMNS + PANEL_COLUMNS) * BLOCK_DEPTH * sizeof(float) <=
                  PACKED_PRODUCT_WORKSPACE_BYTES,
              "the workspace holds a block of each operand");

// Part of an operand, as lines that run along the depth: rows of the left one, and columns of the right one.
struct lines {
    const float *data;
    size_t line_stride, depth_stride; // one of them is 1
    size_t count, depth;
};

// One call of the micro-kernel. A packed panel has, for each step of the depth, one value of each of its lines.
struct panels {
    const float *left, *right;
    const float *upcoming; // a share of the next left panel, to prefetch
    float *output;
    size_t output_stride, rows, columns, depth;
    float scale;
    bool accumulates;
};

INLINE __mmask16 first_lanes(size_t count)
{
    return (__mmask16)((1U << MIN(count, VECTOR_FLOATS)) - 1);
}

// Afterwards the vectors hold the first value of each, then the second of each, and so on. `count` is a power of two.
INLINE void interleave(__m512 *vectors, size_t count)
{
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(VECTOR_FLOATS / 2));
#pragma GCC unroll 4
    for (size_t done = 1; done < count; done *= 2) {
        __m512 zipped[VECTOR_FLOATS];
        for (size_t i = 0; i < count / 2; i++) {
            zipped[2 * i] = _mm512_permutex2var_ps(vectors[i], low, vectors[i + count / 2]);
            zipped[2 * i + 1] = _mm512_permutex2var_ps(vectors[i], high, vectors[i + count / 2]);
        }
        for (size_t i = 0; i < count; i++)
            vectors[i] = zipped[i];
    }
}

// Packs lines that are contiguous along the depth.
INLINE void pack_transposing(float *packed, struct lines lines, size_t width)
{
    size_t group = MIN(width, VECTOR_FLOATS), padded_depth = round_up(lines.depth, VECTOR_FLOATS);
    for (size_t first = 0; first < lines.count; first += group) {
        float *panel = packed + first / width * width * padded_depth + first % width;
        for (size_t step = 0; step < lines.depth; step += VECTOR_FLOATS) {
            __m512 vectors[VECTOR_FLOATS];
            __mmask16 within = first_lanes(lines.depth - step);
#pragma GCC unroll 16
            for (size_t i = 0; i < group; i++) {
                // The last line stands in for those beyond it, whose results are never stored.
                const float *source = lines.data + MIN(first + i, lines.count - 1) * lines.line_stride + step;
                vectors[i] = _mm512_maskz_loadu_ps(within, source);
            }
            interleave(vectors, group);
            for (size_t i = 0; i < group; i++)
                _mm512_store_ps(panel + step * width + i * MAX(width, VECTOR_FLOATS), vectors[i]);
        }
    }
}

// Packs lines that lie side by side. It reads a few steps at a time, so that the source's pages are walked only once.
INLINE void pack_copying(float *packed, struct lines lines, size_t width)
{
    size_t group = MIN(width, VECTOR_FLOATS), padded_depth = round_up(lines.depth, VECTOR_FLOATS);
    for (size_t steps = 0; steps < padded_depth; steps += VECTOR_FLOATS)
        for (size_t first = 0; first < lines.count; first += group) {
            float *panel = packed + first / width * width * padded_depth + first % width;
            __mmask16 within = first_lanes(MIN(group, lines.count - first));
            for (size_t step = steps; step < steps + VECTOR_FLOATS; step++) {
                __m512 values = step < lines.depth
                                    ? _mm512_maskz_loadu_ps(within, lines.data + step * lines.depth_stride + first)
                                    : _mm512_setzero_ps();
                _mm512_mask_storeu_ps(panel + step * width, first_lanes(group), values);
            }
        }
}

// Packs into panels of `width` lines, padded with zeros up to a depth of whole vectors.
INLINE void pack(float *packed, struct lines lines, size_t width)
{
    if (lines.depth_stride == 1)
        pack_transposing(packed, lines, width);
    else
        pack_copying(packed, lines, width);
}

static struct lines lines_of(const struct matrix *matrix, bool are_stored_as_rows, size_t first_line, size_t count,
                             size_t first_step, size_t depth)
{
    size_t line_stride = are_stored_as_rows ? matrix->stride : 1;
    size_t depth_stride = are_stored_as_rows ? 1 : matrix->stride;
    return (struct lines){matrix->data + first_line * line_stride + first_step * depth_stride, line_stride,
                          depth_stride, count, depth};
}

// This is inline assembly because, given the intrinsic, GCC moves the sums between registers and spills some.
INLINE __m512 multiply_add(__m512 sum, __m512 first, __m512 second)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(first), "v"(second));
    return sum;
}

INLINE void multiply_steps(__m512 sums[PANEL_ROWS][PANEL_VECTORS], const float *left, const float *right,
                           size_t vectors)
{
#pragma GCC unroll 4
    for (size_t step = 0; step < UNROLLED_STEPS; step++, left += PANEL_ROWS, right += PANEL_COLUMNS) {
        __m512 factors[PANEL_VECTORS];
        for (size_t j = 0; j < vectors; j++) {
            factors[j] = _mm512_load_ps(right + j * VECTOR_FLOATS);
            _mm_prefetch(right + PREFETCH_STEPS * PANEL_COLUMNS + j * VECTOR_FLOATS, _MM_HINT_T0);
        }
        if (step % (VECTOR_FLOATS / PANEL_ROWS) == 0)
            _mm_prefetch(left + 2 * PREFETCH_STEPS * PANEL_ROWS, _MM_HINT_T0);
#pragma GCC unroll 8
        for (size_t i = 0; i < PANEL_ROWS; i++) {
            __m512 value = _mm512_set1_ps(left[i]);
            for (size_t j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(sums[i][j], value, factors[j]);
        }
    }
}

// The prefetches are spread over the loop, since a burst of them would stall it.
INLINE void micro_kernel(const struct panels *panels, size_t vectors)
{
    __m512 sums[PANEL_ROWS][PANEL_VECTORS];
#pragma GCC unroll 8
    for (size_t i = 0; i < PANEL_ROWS; i++)
        for (size_t j = 0; j < vectors; j++)
            sums[i][j] = _mm512_setzero_ps();
    const float *left = panels->left, *right = panels->right, *end = left + panels->depth * PANEL_ROWS;
    for (size_t row = 0; row < panels->rows && left < end; row++) {
        for (size_t j = 0; j < vectors; j++)
            _mm_prefetch(panels->output + row * panels->output_stride + j * VECTOR_FLOATS, _MM_HINT_T1);
        multiply_steps(sums, left, right, vectors);
        left += UNROLLED_STEPS * PANEL_ROWS;
        right += UNROLLED_STEPS * PANEL_COLUMNS;
    }
    for (const float *upcoming = panels->upcoming; left < end; upcoming += PANEL_ROWS) {
        _mm_prefetch(upcoming, _MM_HINT_T1);
        multiply_steps(sums, left, right, vectors);
        left += UNROLLED_STEPS * PANEL_ROWS;
        right += UNROLLED_STEPS * PANEL_COLUMNS;
    }
    const struct panels own = *panels;
#pragma GCC unroll 8
    for (size_t i = 0; i < PANEL_ROWS; i++)
        for (size_t j = 0; j < vectors && i < own.rows; j++) {
            float *output = own.output + i * own.output_stride + j * VECTOR_FLOATS;
            __mmask16 within = first_lanes(own.columns - j * VECTOR_FLOATS);
            __m512 before = own.accumulates ? _mm512_maskz_loadu_ps(within, output) : _mm512_setzero_ps();
            _mm512_mask_storeu_ps(output, within, _mm512_fmadd_ps(sums[i][j], _mm512_set1_ps(own.scale), before));
        }
}

// Not inlined, so that the micro-kernel has all the registers.
AVX512 __attribute__((noinline)) static void multiply_panels(const struct panels *panels)
{
    if (panels->columns > 2 * VECTOR_FLOATS)
        micro_kernel(panels, 3);
    else if (panels->columns > VECTOR_FLOATS)
        micro_kernel(panels, 2);
    else
        micro_kernel(panels, 1);
}

// Where the packed operands lie in the product.
struct block {
    float *left, *right;
    size_t row, column, step;
    size_t rows, columns, depth;
};

static void multiply_block(const struct product *product, bias_activation_fn *bias_activation,
                           const struct block *block)
{
    struct panels panels = {.output_stride = product->output.stride,
                            .depth = round_up(block->depth, VECTOR_FLOATS),
                            .scale = product->scale,
                            .accumulates = product->accumulates || block->step > 0};
    bool activates = product->bias && block->step + block->depth == product->depth;
    for (size_t row = 0; row < block->rows; row += PANEL_ROWS) {
        float *output = product->output.data + (block->row + row) * panels.output_stride + block->column;
        panels.rows = MIN(PANEL_ROWS, block->rows - row);
        panels.left = block->left + row * panels.depth;
        panels.upcoming = panels.left + PANEL_ROWS * panels.depth;
        for (size_t column = 0; column < block->columns; column += PANEL_COLUMNS) {
            panels.columns = MIN(PANEL_COLUMNS, block->columns - column);
            panels.right = block->right + column * panels.depth;
            panels.output = output + column;
            multiply_panels(&panels);
            panels.upcoming += PANEL_ROWS * panels.depth / UNROLLED_STEPS;
        }
        for (size_t i = 0; activates && i < panels.rows; i++)
            bias_activation(output + i * panels.output_stride, product->bias + block->column, product->activation,
                            block->columns);
    }
}

// Returns the next block's size, so that there are as few blocks as possible and the last one is not tiny.
static size_t next_size(size_t remaining, size_t limit, size_t multiple)
{
    return MIN(remaining, round_up(divide_up(remaining, divide_up(remaining, limit)), multiple));
}

AVX512 void packed_product_avx512(const struct product *product, bias_activation_fn *bias_activation, void *workspace)
{
    struct block block = {.right = workspace, .left = (float *)workspace + BLOCK_COLUMNS * BLOCK_DEPTH};
    for (block.row = 0; block.row < product->rows; block.row += block.rows) {
        block.rows = next_size(product->rows - block.row, BLOCK_ROWS, PANEL_ROWS);
        for (block.step = 0; block.step < product->depth; block.step += block.depth) {
            block.depth = next_size(product->depth - block.step, BLOCK_DEPTH, VECTOR_FLOATS);
            pack(block.left,
                 lines_of(&product->left, !product->left.transposed, block.row, block.rows, block.step, block.depth),
                 PANEL_ROWS);
            for (block.column = 0; block.column < product->columns; block.column += block.columns) {
                block.columns = next_size(product->columns - block.column, BLOCK_COLUMNS, PANEL_COLUMNS);
                pack(block.right,
                     lines_of(&product->right, product->right.transposed, block.column, block.columns, block.step,
                              block.depth),
                     PANEL_COLUMNS);
                multiply_block(product, bias_activation, &block);
            }
        }
    }
}

#endif
