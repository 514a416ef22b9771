#include "net/real/transports/cuda/module.h"

#include "compute/cuda/queue.h"

__attribute__((visibility("default"))) cuda_open_transport_fn apiary_cuda_open_transport;

struct tensor_transport *apiary_cuda_open_transport(struct device *gpu, enum tensor_transport_kind kind,
                                                    struct error *error)
{
    return kind == TRANSPORT_NCCL ? cuda_nccl_open(cuda_device_of(gpu), error) : cuda_ipc_open(cuda_device_of(gpu));
}
