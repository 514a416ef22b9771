// The matrices that a mixture exchanges with its experts, in the form in which they travel.
//
// `full_width` is 0 for real values. Otherwise the rows are SHADOW_PROBES wide, and stand in for rows of that width:
// they travel as the probes of a shadow (base/block.h).
#pragma once

#include "compute/tensor.h"

// The matrix is float32, in one slice. If memory is short, it stays uncompressed.
void rows_encode(struct tensor *matrix, size_t full_width, enum codec codec);
// Returns the float32 values, or NULL if the matrix is malformed.
struct payload *rows_decode(const struct tensor *matrix, size_t full_width);
