#include "compute/cuda/queue.h"

#include <stdlib.h>

// What NVIDIA recommends for Hopper. With a workspace of its own for each stream, cuBLAS allocates nothing later.
#define BLAS_WORKSPACE_BYTES (32 * MIB)
// A thread that waits sleeps: the cores are needed for the network.
#define EVENT_FLAGS (cudaEventBlockingSync | cudaEventDisableTiming)

bool cuda_note(struct cuda_lane *lane, bool succeeded, const char *action, const char *cause)
{
    if (!succeeded && !lane->has_failed) {
        lane->has_failed = true;
        error_set(&lane->failure, "cuda:%d failed to %s: %s", lane->gpu->index, action, cause);
    }
    return !lane->has_failed;
}

bool cuda_check(struct cuda_lane *lane, cudaError_t status, const char *action)
{
    return cuda_note(lane, status == cudaSuccess, action, cudaGetErrorString(status));
}

bool cuda_check_blas(struct cuda_lane *lane, cublasStatus_t status, const char *action)
{
    return cuda_note(lane, status == CUBLAS_STATUS_SUCCESS, action, lane->gpu->cublas->cublasGetStatusString(status));
}

// The choice belongs to the thread, which may have used another GPU in between.
static bool select_gpu(struct cuda_lane *lane)
{
    return cuda_check(lane, cudaSetDevice(lane->gpu->index), "become the current GPU");
}

// Setting the stream resets the workspace, so it comes first.
static bool start_blas(struct cuda_lane *lane)
{
    const struct blas_library *cublas = lane->gpu->cublas;
    return cuda_check_blas(lane, cublas->cublasCreate(&lane->blas), "start cuBLAS") &&
           cuda_check_blas(lane, cublas->cublasSetStream(lane->blas, lane->stream), "give cuBLAS its stream") &&
           cuda_check(lane, cudaMalloc(&lane->blas_workspace, BLAS_WORKSPACE_BYTES), "allocate for cuBLAS") &&
           cuda_check_blas(lane, cublas->cublasSetWorkspace(lane->blas, lane->blas_workspace, BLAS_WORKSPACE_BYTES),
                           "give cuBLAS its workspace");
}

struct cuda_lane *cuda_lane_create(struct cuda_device *gpu)
{
    struct cuda_lane *lane = NEW(struct cuda_lane);
    lane->gpu = gpu;
    bool is_ready =
        select_gpu(lane) &&
        cuda_check(lane, cudaStreamCreateWithFlags(&lane->stream, cudaStreamNonBlocking), "create a stream") &&
        cuda_check(lane, cudaEventCreateWithFlags(&lane->drained, EVENT_FLAGS), "create an event") &&
        cuda_check(lane, cudaMalloc((void **)&lane->kernel_scratch, KERNEL_SCRATCH_FLOATS * sizeof(float)),
                   "allocate scratch memory") &&
        start_blas(lane);
    for (struct pinned_stage *stage = lane->stages; is_ready && stage < lane->stages + STAGES; stage++)
        is_ready = cuda_check(lane, cudaMallocHost((void **)&stage->pinned, STAGE_BYTES), "pin host memory") &&
                   cuda_check(lane, cudaEventCreateWithFlags(&stage->copied, EVENT_FLAGS), "create an event");
    lane->is_broken = !is_ready;
    return lane;
}

static void release_blocks(struct cuda_lane *lane)
{
    while (lane->blocks_in_flight.count > 0)
        block_release(lane->blocks_in_flight.items[--lane->blocks_in_flight.count]);
}

// Failures are noted, but nobody is left to tell.
static void destroy(struct cleanup_task *task)
{
    struct cuda_lane *lane = CONTAINER_OF(task, struct cuda_lane, destruction);
    for (struct pinned_stage *stage = lane->stages; stage < lane->stages + STAGES; stage++) {
        if (stage->copied)
            cuda_check(lane, cudaEventDestroy(stage->copied), "destroy an event");
        if (stage->pinned)
            cuda_check(lane, cudaFreeHost(stage->pinned), "unpin host memory");
        free(stage->deliveries.items);
    }
    if (lane->blas)
        cuda_check_blas(lane, lane->gpu->cublas->cublasDestroy(lane->blas), "stop cuBLAS");
    cuda_check(lane, cudaFree(lane->blas_workspace), "free memory");
    cuda_check(lane, cudaFree(lane->kernel_scratch), "free memory");
    if (lane->drained)
        cuda_check(lane, cudaEventDestroy(lane->drained), "destroy an event");
    if (lane->stream)
        cuda_check(lane, cudaStreamDestroy(lane->stream), "destroy a stream");
    release_blocks(lane);
    free(lane->blocks_in_flight.items);
    free(lane);
}

void cuda_lane_destroy(struct cuda_lane *lane)
{
    lane->destruction = (struct cleanup_task){destroy, .frees_memory = true};
    cleanup_submit(lane->gpu->cleanup, &lane->destruction);
}

bool cuda_lane_ready(struct cuda_lane *lane)
{
    if (!lane->has_failed)
        select_gpu(lane);
    stages_queue_gathered(lane);
    return !lane->has_failed;
}

bool cuda_finish(struct lane *common, struct error *error)
{
    struct cuda_lane *lane = cuda_lane_of(common);
    bool is_recorded =
        cuda_lane_ready(lane) && cuda_check(lane, cudaEventRecord(lane->drained, lane->stream), "record an event");
    stages_settle(lane);
    if (is_recorded && cuda_check(lane, cudaEventSynchronize(lane->drained), "run its work")) {
        release_blocks(lane);
        return true;
    }
    // What was queued before the failure still uses the workspace, the pinned buffers and the blocks.
    if (!lane->is_broken && cudaStreamSynchronize(lane->stream) == cudaSuccess)
        release_blocks(lane);
    cudaGetLastError(); // cuBLAS would take it for its own
    *error = lane->failure;
    lane->has_failed = lane->is_broken;
    return false;
}
