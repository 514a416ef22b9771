// The operations that a device can compute. Pointers are in the device's memory; matrices are float32 and row-major.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// gelu(x) = x (1 + tanh(GELU_SCALE x (1 + GELU_CUBIC x^2))) / 2, with hivemind's constants.
#define GELU_SCALE 0.7978845608
#define GELU_CUBIC 0.044715

enum activation {
    ACTIVATION_NONE,
    ACTIVATION_GELU,
    ACTIVATION_RELU,
};

struct matrix {
    float *data;
    size_t stride;           // between the rows as they are stored
    bool transposed;         // never for an output
    size_t batch_strides[2]; // between the matrices of a batch, along each of its axes
};

// output = activation(scale * left * right + bias), for each matrix of a batch with two axes.
struct product {
    struct matrix output, left, right; // [rows, columns], [rows, depth] and [depth, columns], once transposed
    size_t rows, columns, depth;
    size_t batches[2]; // {1, 1} for one product
    float scale;
    bool accumulates; // add to the output instead of overwriting it
    // [columns], or NULL. An activation needs a bias, and a bias needs a single product with unpadded output rows.
    const float *bias;
    enum activation activation;
};

enum map_kind {
    MAP_ADD,           // first + second
    MAP_MULTIPLY,      // first * second * factor
    MAP_GELU,          // applied to first
    MAP_RELU,          // applied to first
    MAP_GELU_BACKWARD, // first * gelu'(second)
    MAP_RELU_BACKWARD, // first where second > 0
    MAP_DROPOUT,       // first * factor where dropout_keeps, and else 0
};

// An element-wise operation. The output may be either input; `second` is `first` where it is not used.
struct map {
    enum map_kind kind;
    float *output;
    const float *first, *second;
    size_t count;
    float factor;
    uint32_t seed, threshold; // of dropout
};

#ifdef __CUDACC__
#define ON_ANY_DEVICE __host__ __device__
#else
#define ON_ANY_DEVICE
#endif

// The mask is a hash of the position, so that every device, and the backward pass, draws the same mask without storing
// it.
ON_ANY_DEVICE static inline bool dropout_keeps(uint32_t seed, uint32_t threshold, uint32_t position)
{
    uint32_t word = position * 0x9e3779b9U + seed;
    word = (word ^ word >> 16) * 0x85ebca6bU; // MurmurHash3's finalizer
    word = (word ^ word >> 13) * 0xc2b2ae35U;
    return (word ^ word >> 16) >= threshold;
}

// Along each row: values = normalize(values + bias + residual), and output = values * scale + shift.
struct layer_norm {
    float *values;
    float *output;             // may be `values`
    float *inverse_deviations; // [rows], for the backward pass
    const float *bias;         // [width], or NULL
    const float *residual;     // or NULL
    const float *scale, *shift;
    float epsilon;
    size_t rows, width;
};

// Turns the gradient with respect to a layer_norm's output into that with respect to its input.
struct layer_norm_backward {
    float *gradient;
    const float *normalized, *inverse_deviations, *scale;
    size_t rows, width;
};

// A masked softmax along each row, in place. A hidden column gets 0, even if the whole row is hidden.
struct softmax {
    float *values;
    const float *hidden; // [rows / rows_per_mask, width]; a nonzero value hides that column
    size_t rows, width, rows_per_mask;
};

// Turns the gradient with respect to a softmax's output into that with respect to its input.
struct softmax_backward {
    float *gradient;
    const float *probabilities;
    size_t rows, width;
};

// Sums each column of the values, or of their element-wise products with the factors.
struct column_sums {
    float *sums;
    const float *values, *factors; // `factors` may be NULL
    size_t rows, width;
    bool accumulates;
};

#define SQUARE_SUM_PARTS 64

// The parts add up to the sum of the squares of the values.
struct square_sum {
    float *parts;
    const float *values;
    size_t count;
};

#define ADAM_BETA1 0.9
#define ADAM_BETA2 0.999
#define ADAM_EPSILON 1e-8

// An optimizer step with g = gradient_scale * gradients: Adam, or without moments SGD (weights -= rate * g).
struct update {
    float *weights, *first_moments, *second_moments;
    const float *gradients;
    size_t count;
    float gradient_scale;
    float rate;            // for Adam, already divided by the bias correction 1 - beta1^t
    float root_correction; // 1 / sqrt(1 - beta2^t)
    bool is_first;         // the moments count as 0, whatever they hold
};

// The arithmetic of averaging. Nothing in it is fused or reordered, so every device gives the same bits. Where
// `are_halves`, the values are IEEE halves, as the float16 codec has them, and else floats.

// sums += factor * values
struct accumulate {
    float *sums;
    const void *values;
    size_t count;
    float factor;
    bool are_halves;
    bool is_first; // the sums count as 0, whatever they hold
};

// values = kept * values + factor * (mean - values)
struct delta {
    void *values;
    const float *mean;
    size_t count;
    float kept, factor;
    bool are_halves;
};

// Rounds to the nearest, and clamps to the largest finite half.
struct pack_halves {
    uint16_t *halves;
    const float *values;
    size_t count;
};

// Sets the flag to 1 if a value is a NaN or an infinity, and else leaves it alone.
struct flag_non_finite {
    uint32_t *flag;
    const float *values;
    size_t count;
};

// The arithmetic of outer optimizers, which gives the same bits on every device too.

#define VIEW_MAX_RANK 8

// In the order of enum dtype.
enum element {
    ELEMENT_FLOAT32,
    ELEMENT_FLOAT16,
    ELEMENT_BFLOAT16,
    ELEMENT_FLOAT64,
};

// A tensor as its owner keeps it. On the host its elements need no alignment.
struct view {
    void *data;
    enum element element;
    unsigned rank;                                       // 0 if it is contiguous and row-major
    size_t shape[VIEW_MAX_RANK], strides[VIEW_MAX_RANK]; // the last axis first; strides count elements
};

// Converts `count` elements of a view, from `first` on in row-major order, to float32 or back. It rounds to the
// nearest, and clamps to the largest finite half.
struct convert {
    struct view view;
    float *values;
    size_t first, count;
    bool writes_view;
};

// output = first_factor * first + second_factor * second. The output may be either input.
struct combine {
    float *output;
    const float *first, *second;
    size_t count;
    float first_factor, second_factor;
};

#define CHUNK_VALUES 4096

// A run of the chunks into which a matrix is cut, in row-major order. Those at its edges may be smaller. An index
// within a chunk is row-major too.
struct chunks {
    size_t rows, columns;
    unsigned chunk_rows, chunk_columns; // their product is CHUNK_VALUES at most
    size_t first, count;
    unsigned k; // each chunk has room for this many entries, and uses one for each of its values at most
};

struct chunk {
    size_t offset; // of its first value in the matrix
    unsigned width, size;
};

ON_ANY_DEVICE static inline struct chunk chunk_at(const struct chunks *chunks, size_t number)
{
    size_t across = (chunks->columns + chunks->chunk_columns - 1) / chunks->chunk_columns;
    size_t row = (chunks->first + number) / across * chunks->chunk_rows;
    size_t column = (chunks->first + number) % across * chunks->chunk_columns;
    size_t height = chunks->rows - row < chunks->chunk_rows ? chunks->rows - row : chunks->chunk_rows;
    size_t width = chunks->columns - column < chunks->chunk_columns ? chunks->columns - column : chunks->chunk_columns;
    struct chunk chunk = {row * chunks->columns + column, (unsigned)width, (unsigned)(width * height)};
    return chunk;
}

ON_ANY_DEVICE static inline size_t chunk_place(const struct chunks *chunks, struct chunk chunk, unsigned index)
{
    return chunk.offset + index / chunk.width * chunks->columns + index % chunk.width;
}

// Lists the k values of each chunk that are largest in size, by rising index. The lower index wins a tie, and a NaN
// counts as larger than any number.
struct top_k {
    struct chunks chunks;
    const float *values;
    uint16_t *indices;
    float *kept;
};

// Adds each entry times the factor to its value, in order. An index beyond its chunk is ignored.
struct scatter {
    struct chunks chunks;
    float *values;
    const uint16_t *indices;
    const float *addends;
    float factor;
};
