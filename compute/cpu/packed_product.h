// A matrix product (GEMM) for AVX-512, on one thread. It packs its operands into blocks that fit the caches, as Goto
// and van de Geijn describe, and applies the bias and the activation while the output is still in the cache.
#pragma once

#include "compute/cpu/rows.h"

#define PACKED_PRODUCT_WORKSPACE_BYTES ((size_t)5 << 20)

#ifdef __x86_64__
// Computes the first product of the batch, which may have any shape but a depth of 0. The workspace is aligned to 64
// bytes.
void packed_product_avx512(const struct product *product, bias_activation_fn *bias_activation, void *workspace);
#endif
