// Macros that let the compiler vectorize a loop with SIMD instructions without changing its results.
#pragma once

// Compiles a function for AVX2 as well, and lets the loader choose. Its arithmetic is the same either way, since
// nothing is reordered or fused; so a sum vectorizes only if it is written with SUM_LANES partial sums.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

#define SUM_LANES 16
