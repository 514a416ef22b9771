#include "compute/cuda/host_pool.h"

#include <ctype.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

// Pinned pages cannot be swapped out, so the default is also no more than a share of the machine's memory.
#define DEFAULT_LIMIT_BYTES (4 * GIB)
#define MACHINE_SHARES 8

static struct {
    pthread_mutex_t lock;
    struct block_pool *pool;
    size_t users;
    int gpu_index; // a GPU that is in use, so that pinning creates no context on another one
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER};

// Slabs are registered with CUDA rather than allocated by it, so that blocks can outlive the GPU. The portable flag
// pins them for every GPU.
static bool pin(void *gpu_index, void *slab, size_t bytes)
{
    return cudaSetDevice(*(int *)gpu_index) == cudaSuccess &&
           cudaHostRegister(slab, bytes, cudaHostRegisterPortable) == cudaSuccess;
}

static void unpin(void *gpu_index, void *slab)
{
    (void)gpu_index;
    cudaHostUnregister(slab);
}

static bool read_limit(size_t *limit_bytes, struct error *error)
{
    const char *text = getenv(PINNED_LIMIT_VARIABLE);
    size_t machine_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
    *limit_bytes = MIN(DEFAULT_LIMIT_BYTES, machine_bytes / MACHINE_SHARES);
    if (!text || !*text)
        return true;
    char *end;
    size_t limit_mib = strtoull(text, &end, 10);
    *limit_bytes = MIN(limit_mib, machine_bytes / MIB) * MIB;
    return (isdigit((unsigned char)*text) && !*end) ||
           FAIL(error, PINNED_LIMIT_VARIABLE " must be a whole number of MiB, and is \"%s\"", text);
}

struct block_pool *host_pool_acquire(int gpu_index, struct error *error)
{
    struct block_pool_options options = {.pin = pin, .unpin = unpin, .context = &shared.gpu_index};
    pthread_mutex_lock(&shared.lock);
    if (!shared.pool && read_limit(&options.limit_bytes, error)) {
        shared.gpu_index = gpu_index;
        shared.pool = block_pool_open(&options, error);
    }
    struct block_pool *pool = shared.pool;
    shared.users += pool != NULL;
    pthread_mutex_unlock(&shared.lock);
    return pool;
}

void host_pool_release(void)
{
    pthread_mutex_lock(&shared.lock);
    if (--shared.users == 0) {
        block_pool_close(shared.pool);
        shared.pool = NULL;
    }
    pthread_mutex_unlock(&shared.lock);
}
