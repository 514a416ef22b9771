// The loops are written once, in a form that the compiler vectorizes, and inlined into a function for each target.
#include "compute/cpu/rows.h"

#include "base/memory.h"
#include "compute/cpu/packed_product.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

// Clang does not vectorize a maximum of floats, and would warn of it.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#define INLINE static inline __attribute__((always_inline))

// The result is accurate to 2 units in the last place. Arguments are clamped to where the result is a normal number.
INLINE float fast_exp(float x)
{
    const float rounder = 0x1.8p23F; // adding it leaves the nearest integer in the low bits
    x = x < -87 ? -87 : x;
    x = x > 87 ? 87 : x;
    float shifted = x * 1.44269504F + rounder;
    float doublings = shifted - rounder;
    float r = x - doublings * 0.693359375F + doublings * 2.12194440e-4F; // ln 2 in two parts
    float series = 1 + r * (1 + r * (1 / 2.F + r * (1 / 6.F + r * (1 / 24.F + r * (1 / 120.F + r * (1 / 720.F))))));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

// Returns 0 below -9, where the tiny true value would make products subnormal.
INLINE float gelu_gate(float x)
{
    float gate = 1 / (1 + fast_exp(x * ((float)(-2 * GELU_SCALE) + (float)(-2 * GELU_SCALE * GELU_CUBIC) * x * x)));
    return x < -9 ? 0 : gate;
}

INLINE float gelu_slope(float x)
{
    float gate = gelu_gate(x);
    return gate + x * gate * (1 - gate) * ((float)(2 * GELU_SCALE) + (float)(6 * GELU_SCALE * GELU_CUBIC) * x * x);
}

// An output may be one of the inputs, but only ever at the same index.
#define EACH(first, end) _Pragma("omp simd") for (size_t i = (first); i < (end); i++)

INLINE void bias_activation(float *values, const float *bias, enum activation activation, size_t width)
{
    if (activation == ACTIVATION_GELU) {
        EACH (0, width)
            values[i] = (values[i] + bias[i]) * gelu_gate(values[i] + bias[i]);
    } else {
        float least = activation == ACTIVATION_RELU ? 0 : -INFINITY;
        EACH (0, width)
            values[i] = values[i] + bias[i] < least ? least : values[i] + bias[i];
    }
}

INLINE void map(const struct map *operation, size_t first, size_t end)
{
    const struct map map = *operation;
    const float *x = map.first, *y = map.second;
    switch (map.kind) {
    case MAP_ADD:
        EACH (first, end)
            map.output[i] = x[i] + y[i];
        break;
    case MAP_MULTIPLY:
        EACH (first, end)
            map.output[i] = x[i] * y[i] * map.factor;
        break;
    case MAP_GELU:
        EACH (first, end)
            map.output[i] = x[i] * gelu_gate(x[i]);
        break;
    case MAP_RELU:
        EACH (first, end)
            map.output[i] = x[i] < 0 ? 0 : x[i];
        break;
    case MAP_GELU_BACKWARD:
        EACH (first, end)
            map.output[i] = x[i] * gelu_slope(y[i]);
        break;
    case MAP_RELU_BACKWARD:
        EACH (first, end) {
            float gradient = x[i];
            map.output[i] = y[i] > 0 ? gradient : 0;
        }
        break;
    case MAP_DROPOUT:
        EACH (first, end)
            map.output[i] = x[i] * (dropout_keeps(map.seed, map.threshold, (uint32_t)i) ? map.factor : 0);
        break;
    }
}

INLINE void layer_norm(const struct layer_norm *operation, size_t first, size_t end)
{
    const struct layer_norm norm = *operation;
    for (size_t row = first; row < end; row++) {
        float *values = norm.values + row * norm.width, *output = norm.output + row * norm.width, sum = 0, squares = 0;
        const float *addends[] = {norm.bias, norm.residual ? norm.residual + row * norm.width : NULL};
        for (size_t addend = 0; addend < 2; addend++) {
            EACH (0, addends[addend] ? norm.width : 0)
                values[i] += addends[addend][i];
        }
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < norm.width; i++)
            sum += values[i];
        float mean = sum / (float)norm.width;
#pragma omp simd reduction(+ : squares)
        for (size_t i = 0; i < norm.width; i++)
            squares += (values[i] - mean) * (values[i] - mean);
        float inverse_deviation = norm.inverse_deviations[row] = 1 / sqrtf(squares / (float)norm.width + norm.epsilon);
        EACH (0, norm.width) {
            values[i] = (values[i] - mean) * inverse_deviation;
            output[i] = values[i] * norm.scale[i] + norm.shift[i];
        }
    }
}

INLINE void layer_norm_backward(const struct layer_norm_backward *operation, size_t first, size_t end)
{
    const struct layer_norm_backward norm = *operation;
    for (size_t row = first; row < end; row++) {
        float *gradient = norm.gradient + row * norm.width, sum = 0, along = 0;
        const float *normalized = norm.normalized + row * norm.width;
#pragma omp simd reduction(+ : sum, along)
        for (size_t i = 0; i < norm.width; i++) {
            gradient[i] *= norm.scale[i];
            sum += gradient[i];
            along += gradient[i] * normalized[i];
        }
        float mean = sum / (float)norm.width, mean_along = along / (float)norm.width,
              inverse_deviation = norm.inverse_deviations[row];
        EACH (0, norm.width)
            gradient[i] = (gradient[i] - mean - mean_along * normalized[i]) * inverse_deviation;
    }
}

INLINE void softmax(const struct softmax *operation, size_t first, size_t end)
{
    const struct softmax softmax = *operation;
    for (size_t row = first; row < end; row++) {
        float *values = softmax.values + row * softmax.width, largest = -INFINITY, sum = 0;
        const float *hidden = softmax.hidden + row / softmax.rows_per_mask * softmax.width;
#pragma omp simd reduction(max : largest)
        for (size_t i = 0; i < softmax.width; i++) {
            float value = values[i], visible = hidden[i] != 0 ? -INFINITY : value;
            largest = visible > largest ? visible : largest;
        }
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < softmax.width; i++) {
            float weight = fast_exp(values[i] - largest);
            values[i] = hidden[i] != 0 ? 0 : weight;
            sum += values[i];
        }
        float scale = sum == 0 ? 0 : 1 / sum;
        EACH (0, softmax.width)
            values[i] *= scale;
    }
}

INLINE void softmax_backward(const struct softmax_backward *operation, size_t first, size_t end)
{
    size_t width = operation->width;
    for (size_t row = first; row < end; row++) {
        float *gradient = operation->gradient + row * width, mean = 0;
        const float *probabilities = operation->probabilities + row * width;
#pragma omp simd reduction(+ : mean)
        for (size_t i = 0; i < width; i++)
            mean += gradient[i] * probabilities[i];
        EACH (0, width)
            gradient[i] = probabilities[i] * (gradient[i] - mean);
    }
}

INLINE void column_sums(const struct column_sums *operation, size_t first, size_t end)
{
    const struct column_sums sums = *operation;
    if (!sums.accumulates)
        memset(sums.sums + first, 0, (end - first) * sizeof(float));
    for (size_t start = 0; start < sums.rows * sums.width; start += sums.width) {
        if (sums.factors) {
            EACH (first, end)
                sums.sums[i] += sums.values[start + i] * sums.factors[start + i];
        } else {
            EACH (first, end)
                sums.sums[i] += sums.values[start + i];
        }
    }
}

INLINE void square_sum(const struct square_sum *squares, size_t first, size_t end)
{
    for (size_t part = first; part < end; part++) {
        const float *values = squares->values + squares->count * part / SQUARE_SUM_PARTS;
        const float *last = squares->values + squares->count * (part + 1) / SQUARE_SUM_PARTS;
        float sums[32] = {0}, sum = 0; // several vectors, so that no addition waits for the one before
        for (; last - values >= (ptrdiff_t)COUNT_OF(sums); values += COUNT_OF(sums))
            EACH (0, COUNT_OF(sums))
                sums[i] += values[i] * values[i];
        for (; values < last; values++)
            sum += *values * *values;
        for (size_t i = 0; i < COUNT_OF(sums); i++)
            sum += sums[i];
        squares->parts[part] = sum;
    }
}

INLINE void update(const struct update *operation, size_t first, size_t end)
{
    const struct update update = *operation;
    if (!update.first_moments) {
        EACH (first, end)
            update.weights[i] -= update.rate * update.gradient_scale * update.gradients[i];
        return;
    }
    if (update.is_first) {
        memset(update.first_moments + first, 0, (end - first) * sizeof(float));
        memset(update.second_moments + first, 0, (end - first) * sizeof(float));
    }
    EACH (first, end) {
        float gradient = update.gradients[i] * update.gradient_scale;
        float mean = (float)ADAM_BETA1 * update.first_moments[i] + (float)(1 - ADAM_BETA1) * gradient;
        float square = (float)ADAM_BETA2 * update.second_moments[i] + (float)(1 - ADAM_BETA2) * gradient * gradient;
        update.first_moments[i] = mean;
        update.second_moments[i] = square;
        update.weights[i] -= update.rate * mean / (sqrtf(square) * update.root_correction + (float)ADAM_EPSILON);
    }
}

#define DEFINE_RANGE(family, attributes, kernel)                                                                       \
    attributes static void family##_##kernel(const void *operation, size_t first, size_t end)                          \
    {                                                                                                                  \
        kernel(operation, first, end);                                                                                 \
    }

#define DEFINE_KERNELS(family, label, packed_product, attributes)                                                      \
    attributes static void family##_bias_activation(float *values, const float *bias, enum activation activation,      \
                                                    size_t width)                                                      \
    {                                                                                                                  \
        bias_activation(values, bias, activation, width);                                                              \
    }                                                                                                                  \
    DEFINE_RANGE(family, attributes, map)                                                                              \
    DEFINE_RANGE(family, attributes, layer_norm)                                                                       \
    DEFINE_RANGE(family, attributes, layer_norm_backward)                                                              \
    DEFINE_RANGE(family, attributes, softmax)                                                                          \
    DEFINE_RANGE(family, attributes, softmax_backward)                                                                 \
    DEFINE_RANGE(family, attributes, column_sums)                                                                      \
    DEFINE_RANGE(family, attributes, square_sum)                                                                       \
    DEFINE_RANGE(family, attributes, update)                                                                           \
    static const struct row_kernels family = {label,                                                                   \
                                              packed_product,                                                          \
                                              family##_bias_activation,                                                \
                                              family##_map,                                                            \
                                              family##_layer_norm,                                                     \
                                              family##_layer_norm_backward,                                            \
                                              family##_softmax,                                                        \
                                              family##_softmax_backward,                                               \
                                              family##_column_sums,                                                    \
                                              family##_square_sum,                                                     \
                                              family##_update};

DEFINE_KERNELS(BASELINE, "baseline", NULL, )
#ifdef __x86_64__
DEFINE_KERNELS(AVX2, "AVX2", NULL, __attribute__((target("avx2,fma"))))
DEFINE_KERNELS(AVX512, "AVX-512", packed_product_avx512, __attribute__((target("avx512f,fma"))))
#endif

const struct row_kernels *row_kernels_at(size_t rank)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && rank-- == 0)
        return &AVX512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && rank-- == 0)
        return &AVX2;
#endif
    return rank == 0 ? &BASELINE : NULL;
}
