#include "compute/half.h"

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define HALF_MAX 65504.0F
#define SMALLEST_NORMAL_HALF 0x1p-14F
// The two formats' exponents are biased by 127 and 15, and their mantissas differ by 13 bits.
#define REBIAS ((127U - 15) << 23)
#define DROPPED_BITS 13

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static uint16_t to_half(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    if (isnan(value))
        return (uint16_t)(sign | 0x7e00 | (bits_of(value) >> DROPPED_BITS & 0x3ff));
    float size = fminf(fabsf(value), HALF_MAX);
    // The last bit of a float near 0.5 is worth the same as that of a subnormal half, so adding 0.5 does the rounding.
    if (size < SMALLEST_NORMAL_HALF)
        return (uint16_t)(sign | (bits_of(size + 0.5F) - bits_of(0.5F)));
    uint32_t bits = bits_of(size) - REBIAS;
    return (uint16_t)(sign | (bits + 0xfff + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS);
}

static float from_half(uint16_t half)
{
    uint32_t rest = half & 0x7fffU, bits = (rest << DROPPED_BITS) + REBIAS;
    if (rest < 0x400)
        bits = bits_of((float)rest * 0x1p-24F);
    else if (rest >= 0x7c00)
        bits = (bits + REBIAS) | (rest > 0x7c00 ? 0x400000U : 0);
    bits |= (half & 0x8000U) << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

#ifdef __x86_64__
// These two return how many values they have converted. Every processor with AVX2 has F16C.
__attribute__((target("avx,f16c"))) static size_t pack_by_eights(uint8_t *halves, const float *values, size_t count)
{
    for (size_t i = 0; i + 8 <= count; i += 8) {
        // A NaN passes through min and max because the value is their second operand.
        __m256 clamped = _mm256_max_ps(_mm256_set1_ps(-HALF_MAX),
                                       _mm256_min_ps(_mm256_set1_ps(HALF_MAX), _mm256_loadu_ps(values + i)));
        _mm_storeu_si128((void *)(halves + 2 * i), _mm256_cvtps_ph(clamped, _MM_FROUND_TO_NEAREST_INT));
    }
    return count / 8 * 8;
}

__attribute__((target("avx,f16c"))) static size_t unpack_by_eights(float *values, const uint8_t *halves, size_t count)
{
    for (size_t i = 0; i + 8 <= count; i += 8)
        _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + 2 * i))));
    return count / 8 * 8;
}
#endif

void halves_from_floats(uint8_t *halves, const float *values, size_t count)
{
    size_t i = 0;
#ifdef __x86_64__
    i = __builtin_cpu_supports("avx2") ? pack_by_eights(halves, values, count) : 0;
#endif
    for (; i < count; i++)
        memcpy(halves + 2 * i, &(uint16_t){to_half(values[i])}, 2);
}

void halves_to_floats(float *values, const uint8_t *halves, size_t count)
{
    size_t i = 0;
#ifdef __x86_64__
    i = __builtin_cpu_supports("avx2") ? unpack_by_eights(values, halves, count) : 0;
#endif
    for (; i < count; i++)
        values[i] = from_half((uint16_t)(halves[2 * i] | halves[2 * i + 1] << 8));
}

void bfloats_from_floats(uint8_t *bfloats, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        // Rounding could turn a NaN into an infinity or a zero, and so could cutting it short.
        if ((bits & 0x7fffffff) > 0x7f800000)
            bits |= bits & 0x007f0000 ? 0 : 0x00400000;
        else
            bits += 0x7fff + (bits >> 16 & 1);
        memcpy(bfloats + 2 * i, &(uint16_t){(uint16_t)(bits >> 16)}, 2);
    }
}
