// NCCL, opened at first use. Include it only where nccl.h exists.
#pragma once

#include "compute/cuda/libraries.h"

#include <nccl.h>

#define NCCL_VARIABLE "APIARY_NCCL"

#define NCCL_FUNCTIONS(X)                                                                                              \
    X(ncclGetUniqueId)                                                                                                 \
    X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) X(ncclCommAbort) X(ncclSend) X(ncclRecv) X(ncclGetErrorString)

struct nccl_library {
    const char *path;
    LIBRARY_DECLARE(ncclGetVersion)
    NCCL_FUNCTIONS(LIBRARY_DECLARE)
};

// Loads NCCL once for the whole process. Returns NULL, with the reason, if there is none that is recent enough.
const struct nccl_library *nccl_load(struct error *error);
