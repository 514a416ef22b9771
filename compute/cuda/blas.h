// cuBLAS, opened at run time. Versions 12 and 13 agree on these functions and on the constants that we pass.
#pragma once

#include "compute/cuda/libraries.h"

#include <cublas_v2.h>

#define BLAS_VARIABLE "APIARY_CUBLAS"

#define BLAS_FUNCTIONS(X)                                                                                              \
    X(cublasCreate)                                                                                                    \
    X(cublasDestroy)                                                                                                   \
    X(cublasSetStream) X(cublasSetWorkspace) X(cublasGetStatusString) X(cublasGemmEx) X(cublasGemmStridedBatchedEx)

struct blas_library {
    const char *path;
    BLAS_FUNCTIONS(LIBRARY_DECLARE)
};

// Loads cuBLAS once for the whole process. Returns NULL, with the reason, if none is usable.
const struct blas_library *blas_load(struct error *error);
