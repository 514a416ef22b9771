// Conversion to and from float16 (IEEE half precision). It uses the processor's instructions where there are any, and
// gives the same bits without them. Also conversion to bfloat16.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Rounds to the nearest, and clamps to the largest finite half. The halves need no alignment.
void halves_from_floats(uint8_t *halves, const float *values, size_t count);
void halves_to_floats(float *values, const uint8_t *halves, size_t count);
// Rounds to the nearest, ties to even, as PyTorch does. Infinities and NaNs stay what they are.
void bfloats_from_floats(uint8_t *bfloats, const float *values, size_t count);
