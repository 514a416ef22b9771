#include "compute/cuda/memory.h"

#include <stdlib.h>
#include <unistd.h>

// An allocation that is exported through CUDA IPC, or about to be freed.
struct allocation {
    struct cleanup_task freeing;
    struct list in_exports;
    void *memory;
    cudaIpcMemHandle_t handle;
    struct lease lease;
    bool has_untracked_importer;
};

// Allocates one spare byte, so that no allocation ends where another begins: copies to adjacent addresses are merged,
// and a merged copy must stay within one allocation.
static cudaError_t try_to_allocate(const struct cuda_device *gpu, void **memory, size_t bytes)
{
    cudaError_t status = cudaSetDevice(gpu->index);
    if (status == cudaSuccess)
        status = cudaMalloc(memory, MAX(bytes + 1, bytes));
    if (status != cudaSuccess)
        cudaGetLastError(); // clears the error, which cuBLAS would otherwise report as its own
    return status;
}

void *cuda_allocate(struct device *device, size_t bytes, struct error *cause)
{
    struct cuda_device *gpu = cuda_device_of(device);
    void *memory = NULL;
    size_t still_open = 0;
    cudaError_t status = try_to_allocate(gpu, &memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
        still_open = cleanup_await_frees(gpu->cleanup, IMPORTER_TIMEOUT_S);
        status = try_to_allocate(gpu, &memory, bytes);
    }
    if (status == cudaSuccess)
        return memory;
    if (status != cudaErrorMemoryAllocation)
        error_set(cause, "%s", cudaGetErrorString(status));
    else if (still_open)
        error_set(cause, "it is full, and another process still has %zu released tensor%s open through CUDA IPC",
                  still_open, still_open == 1 ? "" : "s");
    return NULL;
}

// The GPU's lock must be held.
static struct allocation *find_export(struct cuda_device *gpu, const void *memory)
{
    LIST_EACH (allocation, &gpu->exports, struct allocation, in_exports)
        if (allocation->memory == memory)
            return allocation;
    return NULL;
}

// Frees the host's record of the allocation, and leaves the GPU's memory as it is.
static void forget_allocation(struct cleanup_task *task)
{
    if (task->descriptor >= 0)
        close(task->descriptor);
    free(CONTAINER_OF(task, struct allocation, freeing));
}

static void free_allocation(struct cleanup_task *task)
{
    struct allocation *allocation = CONTAINER_OF(task, struct allocation, freeing);
    if (!allocation->has_untracked_importer)
        cudaFree(allocation->memory);
    forget_allocation(task);
}

void cuda_release(struct device *device, void *memory)
{
    struct cuda_device *gpu = cuda_device_of(device);
    pthread_mutex_lock(&gpu->lock);
    struct allocation *allocation = find_export(gpu, memory);
    if (allocation)
        list_remove(&allocation->in_exports);
    pthread_mutex_unlock(&gpu->lock);
    bool is_exported = allocation != NULL;
    if (is_exported)
        lease_revoke(&allocation->lease);
    else
        allocation = duplicate(&(struct allocation){.memory = memory, .lease.writing_end = -1}, sizeof *allocation);
    allocation->freeing =
        (struct cleanup_task){free_allocation, .waits = is_exported, .descriptor = allocation->lease.writing_end,
                              .frees_memory = true, .abandon = forget_allocation};
    cleanup_submit(gpu->cleanup, &allocation->freeing);
}

bool cuda_holds(struct device *device, const void *address)
{
    struct cudaPointerAttributes attributes;
    int index = cuda_device_of(device)->index;
    if (cudaSetDevice(index) == cudaSuccess && cudaPointerGetAttributes(&attributes, address) == cudaSuccess)
        return attributes.type == cudaMemoryTypeManaged ||
               (attributes.type == cudaMemoryTypeDevice && attributes.device == index);
    cudaGetLastError();
    return false;
}

bool cuda_export(struct cuda_device *gpu, void *memory, struct error *error)
{
    struct allocation exported = {.memory = memory};
    cudaError_t status = cudaSetDevice(gpu->index);
    if (status != cudaSuccess || (status = cudaIpcGetMemHandle(&exported.handle, memory)) != cudaSuccess) {
        cudaGetLastError();
        return FAIL(error, "%s", cudaGetErrorString(status));
    }
    if (!lease_create(&exported.lease, error))
        return false;
    struct allocation *allocation = duplicate(&exported, sizeof exported);
    pthread_mutex_lock(&gpu->lock);
    list_append(&gpu->exports, &allocation->in_exports);
    pthread_mutex_unlock(&gpu->lock);
    return true;
}

struct shared_memory cuda_describe_export(struct cuda_device *gpu, const void *memory, bool importer_takes_lease)
{
    pthread_mutex_lock(&gpu->lock);
    struct allocation *allocation = find_export(gpu, memory);
    allocation->has_untracked_importer |= !importer_takes_lease;
    struct shared_memory shared = {allocation->handle, allocation->lease.address};
    pthread_mutex_unlock(&gpu->lock);
    return shared;
}
