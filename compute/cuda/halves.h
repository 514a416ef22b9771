// How the kernels convert between float32 and IEEE halves.
#pragma once

#include <cuda_fp16.h>
#include <stdint.h>

constexpr float HALF_MAX = 65504;

__device__ inline float widen(float value)
{
    return value;
}

__device__ inline float widen(uint16_t half)
{
    return __half2float(__ushort_as_half(half));
}

__device__ inline void assign(float &place, float value)
{
    place = value;
}

// Clamps with comparisons, since fminf would turn a NaN into a number.
__device__ inline void assign(uint16_t &place, float value)
{
    place = __half_as_ushort(__float2half_rn(value > HALF_MAX ? HALF_MAX : value < -HALF_MAX ? -HALF_MAX : value));
}
