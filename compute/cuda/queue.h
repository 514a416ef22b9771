// A GPU's device queue: a CUDA stream, a cuBLAS handle, and a ring of pinned buffers that stage small copies and those
// of ordinary memory. This header is internal to the CUDA module.
#pragma once

#include "base/memory.h"
#include "compute/cuda/blas.h"
#include "compute/cuda/cleanup.h"
#include "compute/cuda/kernels.h"
#include "compute/device.h"

#include <pthread.h>

#define STAGING_BUFFERS 4
#ifndef STAGING_BYTES
#define STAGING_BYTES (4 * MIB)
#endif

struct cuda_device {
    struct device device;
    int index;
    const struct blas_library *cublas;
    struct cleanup *cleanup;
    pthread_mutex_t lock; // guards the rest, and is never held in a call of CUDA
    // Setting up a queue takes long and can fail, so queues are made with the device and kept until it closes.
    ARRAY(struct cuda_queue *) idle_queues;
    struct list exports, imports; // kept by memory.c and imports.c
    size_t import_count;
};

struct download_target {
    void *host;
    size_t bytes;
};

// One pinned buffer, filled with runs in one direction. Copies from or to adjacent device addresses are merged into a
// run, so that a batch of small requests is one transfer each way.
struct staging_buffer {
    uint8_t *pinned;
    cudaEvent_t copied; // recorded after the last run that was queued
    enum cudaMemcpyKind direction;
    size_t bytes;
    size_t run_bytes; // how many of the last `bytes` are not yet queued
    uint8_t *run_on_device;
    bool is_queued;
    ARRAY(struct download_target) download_targets; // where the pieces of a download go, in order
};

struct cuda_queue {
    struct device_queue queue;
    struct cuda_device *gpu;
    cudaStream_t stream;
    cudaEvent_t drained;
    cublasHandle_t blas;
    void *blas_workspace;
    float *kernel_scratch;
    struct staging_buffer staging_buffers[STAGING_BUFFERS];
    size_t next_staging;
    struct staging_buffer *filling;
    ARRAY(struct block *) blocks_in_flight; // retained for the copies that are not staged
    struct cleanup_task destruction;
    bool is_broken;  // its set-up failed, and so will everything else
    bool has_failed; // since the last finish
    struct error failure;
};

static inline struct cuda_device *cuda_device_of(struct device *device)
{
    return CONTAINER_OF(device, struct cuda_device, device);
}

static inline struct cuda_queue *cuda_queue_of(struct device_queue *queue)
{
    return CONTAINER_OF(queue, struct cuda_queue, queue);
}

// queue.c. Never returns NULL: if the set-up fails, `is_broken` is set.
struct cuda_queue *cuda_queue_create(struct cuda_device *gpu);
// The queue must have no work pending. It is destroyed later, on the cleanup thread.
void cuda_queue_destroy(struct cuda_queue *queue);
// These record the first failure for `finish`, and return true if nothing has failed so far. In the message, `action`
// follows "failed to".
bool cuda_require(struct cuda_queue *queue, bool succeeded, const char *action, const char *cause);
bool cuda_check(struct cuda_queue *queue, cudaError_t status, const char *action);
bool cuda_check_blas(struct cuda_queue *queue, cublasStatus_t status, const char *action);
// Call it before putting anything on the stream. It selects the GPU, and queues the run of copies that is being merged.
// If it returns false, queue nothing.
bool cuda_queue_ready(struct cuda_queue *queue);
bool cuda_finish(struct device_queue *common, struct error *error);

// copies.c
void cuda_upload(struct device_queue *common, void *destination, const void *host, size_t bytes);
void cuda_download(struct device_queue *common, void *host, const void *source, size_t bytes);
void cuda_upload_slice(struct device_queue *common, void *destination, struct slice host);
void cuda_download_slice(struct device_queue *common, struct slice host, const void *source);
void cuda_copy(struct device_queue *common, void *destination, const void *source, size_t bytes);
void staging_flush_run(struct cuda_queue *queue);
// Waits for all staging buffers, and copies the downloaded bytes to their destinations.
void staging_drain_all(struct cuda_queue *queue);

// products.c
void cuda_multiply(struct device_queue *common, const struct product *product);

static inline struct kernel_queue kernel_queue_of(const struct cuda_queue *queue)
{
    return (struct kernel_queue){queue->stream, queue->kernel_scratch};
}
