#include "net/real/transports/transports.h"

#include "compute/device.h"
#include "net/real/transports/cuda/module.h"

#include <dlfcn.h>

static bool check_site(enum tensor_transport_kind kind, const struct transport_site *site, struct error *error)
{
    bool needs_gpu = kind == TRANSPORT_CUDA_IPC || kind == TRANSPORT_NCCL;
    if (needs_gpu && !(site->device && site->device->module))
        return FAIL(error, "it needs a GPU");
    if (kind != TRANSPORT_UCX && kind != TRANSPORT_NCCL && !site->on_one_machine)
        return FAIL(error, "it needs both peers on one machine");
    return kind != TRANSPORT_NCCL || !site->on_one_device || FAIL(error, "it needs a GPU for each peer");
}

struct tensor_transport *tensor_transport_open(enum tensor_transport_kind kind, const struct transport_site *site,
                                               struct error *error)
{
    if (!check_site(kind, site, error))
        return NULL;
    if (kind == TRANSPORT_SHM || kind == TRANSPORT_SHM_HANDOVER)
        return shm_transport_open(kind == TRANSPORT_SHM_HANDOVER, error);
    if (kind == TRANSPORT_UCX)
        return ucx_transport_open(site->on_one_machine, error);
    cuda_open_transport_fn *open_on_gpu;
    *(void **)&open_on_gpu = dlsym(site->device->module, CUDA_TRANSPORT_ENTRY);
    if (!open_on_gpu) {
        error_set(error, "the CUDA module is damaged: %s", dlerror());
        return NULL;
    }
    return open_on_gpu(site->device, kind, error);
}
