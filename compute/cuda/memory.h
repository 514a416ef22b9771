// A GPU's memory: allocating it, freeing it on the cleanup thread, and sharing it with other processes. CUDA leaves it
// undefined what happens if memory is freed while another process has it open, so shared memory has a lease.
#pragma once

#include "compute/cuda/lease.h"
#include "compute/cuda/queue.h"

// How long a failed allocation, or a GPU that is closing, waits for other processes to close released memory.
#define IMPORTER_TIMEOUT_S 2

struct shared_memory {
    cudaIpcMemHandle_t handle;
    struct lease_address lease; // all zeros from a peer that has no leases
};

// memory.c
void *cuda_allocate(struct device *device, size_t bytes, struct error *cause);
// Never waits. Shared memory is freed once every other process has closed it, or has ended.
void cuda_release(struct device *device, void *memory);
bool cuda_holds(struct device *device, const void *address);
// Makes an allocation available through CUDA IPC. Call it once, with the allocation's start.
bool cuda_export(struct cuda_device *gpu, void *memory, struct error *error);
// Describes exported memory for an importer. If that importer takes no lease, the memory stays allocated until this
// process ends.
struct shared_memory cuda_describe_export(struct cuda_device *gpu, const void *memory, bool importer_takes_lease);

// imports.c. Opening takes far longer than copying a small tensor, so memory stays open until its lease is revoked.
struct import;
// Opens the memory. Returns NULL after a failure, which the queue's `finish` reports. `*memory` is valid until
// import_release.
struct import *import_acquire(struct cuda_queue *queue, const struct shared_memory *shared, const uint8_t **memory);
// Call it on the queue's thread, once the copies from that memory are done.
void import_release(struct import *import);
// Never waits. Each import is closed once nothing uses it.
void imports_close_all(struct cuda_device *gpu);
