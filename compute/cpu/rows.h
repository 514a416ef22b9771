// The kernels of each family of vector instructions: fused passes over rows, and for some a matrix product.
#pragma once

#include "compute/operations.h"

// Does the part of an operation from `first` to `end`: rows, but elements for a map or an update, columns for their
// sums, and parts for a sum of squares.
typedef void range_fn(const void *operation, size_t first, size_t end);
typedef void bias_activation_fn(float *values, const float *bias, enum activation activation, size_t width);

struct row_kernels {
    const char *instructions;
    // NULL where these instructions have no matrix product of our own.
    void (*packed_product)(const struct product *product, bias_activation_fn *bias_activation, void *workspace);
    bias_activation_fn *bias_activation;
    range_fn *map, *layer_norm, *layer_norm_backward, *softmax, *softmax_backward, *column_sums, *square_sum, *update;
};

// Those that this processor can run, the fastest at 0; NULL past the last.
const struct row_kernels *row_kernels_at(size_t rank);
