// The CUDA module's second entry point: the transports from GPU to GPU. They are built into the module, beside the
// device of compute/cuda, because they call CUDA.
#pragma once

#include "net/transfer/transport.h"

#define CUDA_TRANSPORT_ENTRY "apiary_cuda_open_transport"

struct device;

// Opens cuda_ipc or nccl for a GPU of the same module. Returns NULL, with the reason, if it cannot run.
typedef struct tensor_transport *cuda_open_transport_fn(struct device *gpu, enum tensor_transport_kind kind,
                                                        struct error *error);

// The rest is internal to the module.
struct cuda_device;
struct tensor_transport *cuda_ipc_open(struct cuda_device *gpu);
struct tensor_transport *cuda_nccl_open(struct cuda_device *gpu, struct error *error);
