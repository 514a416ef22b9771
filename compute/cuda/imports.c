// A cache of other processes' GPU memory that this process has open through CUDA IPC.
#include "compute/cuda/memory.h"

#include <stdlib.h>
#include <string.h>

#define IMPORTS_MAX 128

struct import {
    struct cuda_device *gpu;
    struct shared_memory shared;
    void *memory;
    struct cleanup_task revocation; // its descriptor holds the lease, or is -1
    // The GPU's lock must be held.
    struct list in_imports; // least recently used first
    unsigned references;    // held by jobs, and by `revocation` until it has run
};

void import_release(struct import *import)
{
    pthread_mutex_lock(&import->gpu->lock);
    bool is_last = --import->references == 0;
    pthread_mutex_unlock(&import->gpu->lock);
    if (!is_last)
        return;
    // Close the memory before giving up the lease, since the owner may free it as soon as the lease is given up.
    if (import->memory && cudaIpcCloseMemHandle(import->memory) != cudaSuccess)
        cudaGetLastError(); // a lost device also fails the next job, which reports it
    if (import->revocation.descriptor >= 0)
        lease_give_up(import->revocation.descriptor);
    free(import);
}

// The GPU's lock must be held.
static void unlist(struct import *import)
{
    import->gpu->import_count -= list_is_linked(&import->in_imports);
    list_remove(&import->in_imports);
}

static void on_revoked(struct cleanup_task *task)
{
    struct import *import = CONTAINER_OF(task, struct import, revocation);
    pthread_mutex_lock(&import->gpu->lock);
    unlist(import);
    pthread_mutex_unlock(&import->gpu->lock);
    import_release(import);
}

// The GPU's lock must be held.
static void evict_down_to(struct cuda_device *gpu, size_t count)
{
    while (gpu->import_count > count) {
        struct import *oldest = LIST_FIRST(&gpu->imports, struct import, in_imports);
        unlist(oldest);
        cleanup_expedite(gpu->cleanup, &oldest->revocation);
    }
}

void imports_close_all(struct cuda_device *gpu)
{
    pthread_mutex_lock(&gpu->lock);
    evict_down_to(gpu, 0);
    pthread_mutex_unlock(&gpu->lock);
}

static struct import *retain_if_open(struct cuda_device *gpu, const struct shared_memory *shared)
{
    struct import *found = NULL;
    pthread_mutex_lock(&gpu->lock);
    LIST_EACH (import, &gpu->imports, struct import, in_imports)
        if (import->shared.lease.inode == shared->lease.inode &&
            memcmp(&import->shared.handle, &shared->handle, sizeof shared->handle) == 0)
            found = import;
    if (found) {
        found->references++;
        list_move_to_end(&gpu->imports, &found->in_imports);
    }
    pthread_mutex_unlock(&gpu->lock);
    return found;
}

static void keep_until_revoked(struct import *import)
{
    struct cuda_device *gpu = import->gpu;
    pthread_mutex_lock(&gpu->lock);
    evict_down_to(gpu, IMPORTS_MAX - 1);
    list_append(&gpu->imports, &import->in_imports);
    gpu->import_count++;
    import->references++;
    cleanup_submit(gpu->cleanup, &import->revocation);
    pthread_mutex_unlock(&gpu->lock);
}

// Memory without a lease stays open for one copy only, since nothing would signal when to close it.
static struct import *open_import(struct cuda_queue *queue, const struct shared_memory *shared)
{
    struct error error = {""};
    bool has_lease = shared->lease.process != 0;
    int descriptor = has_lease ? lease_take(&shared->lease, &error) : -1;
    if (has_lease && descriptor < 0) {
        cuda_require(queue, false, "open the sender's memory", error.message);
        return NULL;
    }
    struct import *import = NEW(struct import);
    *import = (struct import){queue->gpu, *shared, .revocation = {on_revoked, true, descriptor}, .references = 1};
    void *memory;
    if (!cuda_check(queue, cudaIpcOpenMemHandle(&memory, shared->handle, cudaIpcMemLazyEnablePeerAccess),
                    "open the sender's memory, which must be another process's on a GPU that this one can reach")) {
        import_release(import);
        return NULL;
    }
    import->memory = memory;
    if (has_lease)
        keep_until_revoked(import);
    return import;
}

struct import *import_acquire(struct cuda_queue *queue, const struct shared_memory *shared, const uint8_t **memory)
{
    if (!cuda_queue_ready(queue))
        return NULL;
    struct import *import = retain_if_open(queue->gpu, shared);
    if (import || (import = open_import(queue, shared)))
        *memory = import->memory;
    return import;
}
