#include "compute/cuda/queue.h"

#include <stdlib.h>

// This is the size that NVIDIA recommends for Hopper. With a workspace of its own for each stream, cuBLAS allocates
// nothing later.
#define BLAS_WORKSPACE_BYTES (32 * MIB)
// Waiting threads sleep instead of spinning, since the network needs the cores.
#define EVENT_FLAGS (cudaEventBlockingSync | cudaEventDisableTiming)

bool cuda_require(struct cuda_queue *queue, bool succeeded, const char *action, const char *cause)
{
    if (!succeeded && !queue->has_failed) {
        queue->has_failed = true;
        error_set(&queue->failure, "cuda:%d failed to %s: %s", queue->gpu->index, action, cause);
    }
    return !queue->has_failed;
}

bool cuda_check(struct cuda_queue *queue, cudaError_t status, const char *action)
{
    return cuda_require(queue, status == cudaSuccess, action, cudaGetErrorString(status));
}

bool cuda_check_blas(struct cuda_queue *queue, cublasStatus_t status, const char *action)
{
    return cuda_require(queue, status == CUBLAS_STATUS_SUCCESS, action,
                        queue->gpu->cublas->cublasGetStatusString(status));
}

// CUDA's current device is set per thread, and this thread may have used another GPU since its last call.
static bool select_gpu(struct cuda_queue *queue)
{
    return cuda_check(queue, cudaSetDevice(queue->gpu->index), "become the current GPU");
}

// Setting the stream resets the workspace, so it comes first.
static bool start_blas(struct cuda_queue *queue)
{
    const struct blas_library *cublas = queue->gpu->cublas;
    return cuda_check_blas(queue, cublas->cublasCreate(&queue->blas), "start cuBLAS") &&
           cuda_check_blas(queue, cublas->cublasSetStream(queue->blas, queue->stream), "give cuBLAS its stream") &&
           cuda_check(queue, cudaMalloc(&queue->blas_workspace, BLAS_WORKSPACE_BYTES), "allocate for cuBLAS") &&
           cuda_check_blas(queue, cublas->cublasSetWorkspace(queue->blas, queue->blas_workspace, BLAS_WORKSPACE_BYTES),
                           "give cuBLAS its workspace");
}

struct cuda_queue *cuda_queue_create(struct cuda_device *gpu)
{
    struct cuda_queue *queue = NEW(struct cuda_queue);
    queue->gpu = gpu;
    bool is_ready =
        select_gpu(queue) &&
        cuda_check(queue, cudaStreamCreateWithFlags(&queue->stream, cudaStreamNonBlocking), "create a stream") &&
        cuda_check(queue, cudaEventCreateWithFlags(&queue->drained, EVENT_FLAGS), "create an event") &&
        cuda_check(queue, cudaMalloc((void **)&queue->kernel_scratch, KERNEL_SCRATCH_FLOATS * sizeof(float)),
                   "allocate scratch memory") &&
        start_blas(queue);
    for (struct staging_buffer *staging = queue->staging_buffers;
         is_ready && staging < queue->staging_buffers + STAGING_BUFFERS; staging++)
        is_ready = cuda_check(queue, cudaMallocHost((void **)&staging->pinned, STAGING_BYTES), "pin host memory") &&
                   cuda_check(queue, cudaEventCreateWithFlags(&staging->copied, EVENT_FLAGS), "create an event");
    queue->is_broken = !is_ready;
    return queue;
}

static void release_blocks(struct cuda_queue *queue)
{
    while (queue->blocks_in_flight.count > 0)
        block_release(queue->blocks_in_flight.items[--queue->blocks_in_flight.count]);
}

// Failures are recorded in the queue, but nobody reads them any more.
static void destroy(struct cleanup_task *task)
{
    struct cuda_queue *queue = CONTAINER_OF(task, struct cuda_queue, destruction);
    for (struct staging_buffer *staging = queue->staging_buffers; staging < queue->staging_buffers + STAGING_BUFFERS;
         staging++) {
        if (staging->copied)
            cuda_check(queue, cudaEventDestroy(staging->copied), "destroy an event");
        if (staging->pinned)
            cuda_check(queue, cudaFreeHost(staging->pinned), "unpin host memory");
        free(staging->download_targets.items);
    }
    if (queue->blas)
        cuda_check_blas(queue, queue->gpu->cublas->cublasDestroy(queue->blas), "stop cuBLAS");
    cuda_check(queue, cudaFree(queue->blas_workspace), "free memory");
    cuda_check(queue, cudaFree(queue->kernel_scratch), "free memory");
    if (queue->drained)
        cuda_check(queue, cudaEventDestroy(queue->drained), "destroy an event");
    if (queue->stream)
        cuda_check(queue, cudaStreamDestroy(queue->stream), "destroy a stream");
    release_blocks(queue);
    free(queue->blocks_in_flight.items);
    free(queue);
}

void cuda_queue_destroy(struct cuda_queue *queue)
{
    queue->destruction = (struct cleanup_task){destroy, .frees_memory = true};
    cleanup_submit(queue->gpu->cleanup, &queue->destruction);
}

bool cuda_queue_ready(struct cuda_queue *queue)
{
    if (!queue->has_failed)
        select_gpu(queue);
    staging_flush_run(queue);
    return !queue->has_failed;
}

bool cuda_finish(struct device_queue *common, struct error *error)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    bool is_recorded =
        cuda_queue_ready(queue) && cuda_check(queue, cudaEventRecord(queue->drained, queue->stream), "record an event");
    staging_drain_all(queue);
    if (is_recorded && cuda_check(queue, cudaEventSynchronize(queue->drained), "run its work")) {
        release_blocks(queue);
        return true;
    }
    // What was queued before the failure still uses the workspace, the pinned buffers and the blocks.
    if (!queue->is_broken && cudaStreamSynchronize(queue->stream) == cudaSuccess)
        release_blocks(queue);
    cudaGetLastError(); // clears the error, which cuBLAS would otherwise report as its own
    *error = queue->failure;
    queue->has_failed = queue->is_broken;
    return false;
}
