// The CPU's SIMD kernels, one set for each instruction set: fused passes over rows, and for some sets a matrix product.
#pragma once

#include "compute/operations.h"

// Computes an operation's items from `first` up to `end`. Items are rows, except that they are elements for `map` and
// `update`, columns for `column_sums`, and parts for `square_sum`.
typedef void range_fn(const void *operation, size_t first, size_t end);
typedef void bias_activation_fn(float *values, const float *bias, enum activation activation, size_t width);

struct row_kernels {
    const char *instructions;
    // NULL if we have no matrix product of our own for this instruction set.
    void (*packed_product)(const struct product *product, bias_activation_fn *bias_activation, void *workspace);
    bias_activation_fn *bias_activation;
    range_fn *map, *layer_norm, *layer_norm_backward, *softmax, *softmax_backward, *column_sums, *square_sum, *update;
};

// Lists the kernel sets that this processor can run, with the fastest at rank 0. Returns NULL past the last.
const struct row_kernels *row_kernels_at(size_t rank);
