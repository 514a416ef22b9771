// A lane of a GPU: a stream, a cuBLAS handle, and a ring of pinned buffers that stage small copies and those of
// ordinary memory. For the files of the module.
#pragma once

#include "base/memory.h"
#include "compute/cuda/blas.h"
#include "compute/cuda/cleanup.h"
#include "compute/cuda/kernels.h"
#include "compute/device.h"

#include <pthread.h>

#define STAGES 4
#ifndef STAGE_BYTES
#define STAGE_BYTES (4 * MIB)
#endif

struct cuda_device {
    struct device device;
    int index;
    const struct blas_library *cublas;
    struct cleanup *cleanup;
    pthread_mutex_t lock; // guards the rest, and is never held in a call of CUDA
    // Setting up a lane takes long and can fail, so lanes are made with the device and kept until it closes.
    ARRAY(struct cuda_lane *) idle_lanes;
    struct list exports, imports; // of memory.c and imports.c
    size_t import_count;
};

struct delivery {
    void *host;
    size_t bytes;
};

// One pinned buffer, filled with runs in one direction. Copies from or to adjacent device addresses gather in a run,
// so that a batch of small requests is one transfer each way.
struct pinned_stage {
    uint8_t *pinned;
    cudaEvent_t copied; // follows the last run that was queued
    enum cudaMemcpyKind direction;
    size_t bytes;
    size_t run_bytes; // the last of those, which are not yet queued
    uint8_t *run_on_device;
    bool is_queued;
    ARRAY(struct delivery) deliveries; // where the pieces of a download go, in order
};

struct cuda_lane {
    struct lane lane;
    struct cuda_device *gpu;
    cudaStream_t stream;
    cudaEvent_t drained;
    cublasHandle_t blas;
    void *blas_workspace;
    float *kernel_scratch;
    struct pinned_stage stages[STAGES];
    size_t next_stage;
    struct pinned_stage *filling;
    ARRAY(struct block *) blocks_in_flight; // references, for the copies that are not staged
    struct cleanup_task destruction;
    bool is_broken;  // its set-up failed, and so will everything else
    bool has_failed; // since the last finish
    struct error failure;
};

static inline struct cuda_device *cuda_device_of(struct device *device)
{
    return CONTAINER_OF(device, struct cuda_device, device);
}

static inline struct cuda_lane *cuda_lane_of(struct lane *lane)
{
    return CONTAINER_OF(lane, struct cuda_lane, lane);
}

// lane.c. Never NULL; see `is_broken`.
struct cuda_lane *cuda_lane_create(struct cuda_device *gpu);
// Nothing may be queued. It happens later, on the cleanup thread.
void cuda_lane_destroy(struct cuda_lane *lane);
// These keep the first failure for `finish`, and are true if all is well so far. `action` follows "failed to".
bool cuda_note(struct cuda_lane *lane, bool succeeded, const char *action, const char *cause);
bool cuda_check(struct cuda_lane *lane, cudaError_t status, const char *action);
bool cuda_check_blas(struct cuda_lane *lane, cublasStatus_t status, const char *action);
// Before anything is put on the stream: selects the GPU, and queues the copy that has been gathering. If it is false,
// queue nothing.
bool cuda_lane_ready(struct cuda_lane *lane);
bool cuda_finish(struct lane *common, struct error *error);

// copies.c
void cuda_upload(struct lane *common, void *destination, const void *host, size_t bytes);
void cuda_download(struct lane *common, void *host, const void *source, size_t bytes);
void cuda_upload_slice(struct lane *common, void *destination, struct slice host);
void cuda_download_slice(struct lane *common, struct slice host, const void *source);
void cuda_copy(struct lane *common, void *destination, const void *source, size_t bytes);
void stages_queue_gathered(struct cuda_lane *lane);
// Waits for all of them, and delivers the downloads.
void stages_settle(struct cuda_lane *lane);

// products.c
void cuda_multiply(struct lane *common, const struct product *product);

static inline struct kernel_queue kernel_queue_of(const struct cuda_lane *lane)
{
    return (struct kernel_queue){lane->stream, lane->kernel_scratch};
}
