// The CUDA device: opening and closing a GPU, and its table of operations.
#include "compute/cuda/module.h"

#include "compute/cuda/host_pool.h"
#include "compute/cuda/memory.h"

#include <stdio.h>
#include <stdlib.h>

// One batch is uploaded, one computed and one downloaded, and one more covers the time between jobs.
#define QUEUES 4
#define BLOCK_ROWS 16384
// Ampere is the first architecture with tensor cores for TF32 and bfloat16.
#define AMPERE_MAJOR 8

static struct device_queue *open_queue(struct device *device)
{
    struct cuda_device *gpu = cuda_device_of(device);
    pthread_mutex_lock(&gpu->lock);
    struct cuda_queue *queue = gpu->idle_queues.count ? gpu->idle_queues.items[--gpu->idle_queues.count] : NULL;
    pthread_mutex_unlock(&gpu->lock);
    return &(queue ? queue : cuda_queue_create(gpu))->queue;
}

static void close_queue(struct device_queue *common)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    struct cuda_device *gpu = queue->gpu;
    if (queue->has_failed) {
        cuda_queue_destroy(queue);
        return;
    }
    pthread_mutex_lock(&gpu->lock);
    *ARRAY_APPEND(gpu->idle_queues) = queue;
    pthread_mutex_unlock(&gpu->lock);
}

static void close_device(struct device *device)
{
    struct cuda_device *gpu = cuda_device_of(device);
    for (size_t i = 0; i < gpu->idle_queues.count; i++)
        cuda_queue_destroy(gpu->idle_queues.items[i]);
    imports_close_all(gpu);
    // Memory that another process keeps open beyond the timeout stays allocated until this process ends.
    cleanup_await_frees(gpu->cleanup, IMPORTER_TIMEOUT_S);
    cleanup_stop(gpu->cleanup);
    if (device->host_pool)
        host_pool_release();
    free(gpu->idle_queues.items);
    pthread_mutex_destroy(&gpu->lock);
    free(gpu);
}

#define DEFINE_OPERATION(name)                                                                                         \
    static void name(struct device_queue *common, const struct name *operation)                                        \
    {                                                                                                                  \
        struct cuda_queue *queue = cuda_queue_of(common);                                                              \
        if (cuda_queue_ready(queue))                                                                                   \
            cuda_check(queue, launch_##name(kernel_queue_of(queue), operation), "launch the kernel " #name);           \
    }

DEFINE_OPERATION(map)
DEFINE_OPERATION(layer_norm)
DEFINE_OPERATION(layer_norm_backward)
DEFINE_OPERATION(softmax)
DEFINE_OPERATION(softmax_backward)
DEFINE_OPERATION(column_sums)
DEFINE_OPERATION(square_sum)
DEFINE_OPERATION(update)
DEFINE_OPERATION(accumulate)
DEFINE_OPERATION(delta)
DEFINE_OPERATION(pack_halves)
DEFINE_OPERATION(flag_non_finite)
DEFINE_OPERATION(convert)
DEFINE_OPERATION(combine)
DEFINE_OPERATION(top_k)
DEFINE_OPERATION(scatter)

static const struct device_ops OPS = {
    .close = close_device,
    .allocate = cuda_allocate,
    .release = cuda_release,
    .open_queue = open_queue,
    .close_queue = close_queue,
    .upload = cuda_upload,
    .download = cuda_download,
    .copy = cuda_copy,
    .multiply = cuda_multiply,
    .map = map,
    .layer_norm = layer_norm,
    .layer_norm_backward = layer_norm_backward,
    .softmax = softmax,
    .softmax_backward = softmax_backward,
    .column_sums = column_sums,
    .square_sum = square_sum,
    .update = update,
    .accumulate = accumulate,
    .delta = delta,
    .pack_halves = pack_halves,
    .flag_non_finite = flag_non_finite,
    .convert = convert,
    .combine = combine,
    .top_k = top_k,
    .scatter = scatter,
    .finish = cuda_finish,
    .holds = cuda_holds,
    .upload_slice = cuda_upload_slice,
    .download_slice = cuda_download_slice,
};

// Runs a copy each way, a cuBLAS product and a kernel, so that a GPU for which this build has no code fails now and not
// in a request.
static bool run_self_test(struct cuda_queue *queue, struct error *error)
{
    float values[] = {2, 3, 1, 0}, *left = queue->kernel_scratch, *right = left + 1, *bias = left + 2,
          *output = left + 3;
    if (queue->is_broken)
        return cuda_finish(&queue->queue, error);
    cuda_upload(&queue->queue, left, values, sizeof values);
    cuda_multiply(&queue->queue,
                  &(struct product){{output, 1}, {left, 1}, {right, 1}, 1, 1, 1, {1, 1}, 1, .bias = bias});
    cuda_download(&queue->queue, values, output, sizeof *output);
    return cuda_finish(&queue->queue, error) &&
           (values[0] == 7 || FAIL(error, "cuda:%d gives %g for 2 * 3 + 1", queue->gpu->index, values[0]));
}

static bool describe_failure(cudaError_t status, struct error *error)
{
    int version;
    error_set(error, "%s", cudaGetErrorString(status));
    if (status == cudaErrorInsufficientDriver && cudaDriverGetVersion(&version) == cudaSuccess && version)
        error_append(error, " (the driver is for CUDA %d.%d, and this build needs %d)", version / 1000,
                     version % 1000 / 10, CUDART_VERSION / 1000);
    cudaGetLastError();
    return false;
}

static bool check_gpu(int index, enum precision precision, struct cudaDeviceProp *properties, struct error *error)
{
    int count;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && index >= count)
        return FAIL(error, "CUDA sees %d GPU%s, and counts from 0", count, count == 1 ? "" : "s");
    if (status != cudaSuccess || (status = cudaGetDeviceProperties(properties, index)) != cudaSuccess)
        return describe_failure(status, error);
    return precision == PRECISION_FP32 || properties->major >= AMPERE_MAJOR ||
           FAIL(error, "this --precision needs compute capability %d.0, and the %s has %d.%d", AMPERE_MAJOR,
                properties->name, properties->major, properties->minor);
}

static bool start_queues(struct cuda_device *gpu, struct error *error)
{
    for (size_t i = 0; i < QUEUES; i++) {
        struct cuda_queue *queue = cuda_queue_create(gpu);
        *ARRAY_APPEND(gpu->idle_queues) = queue;
        if (!run_self_test(queue, error))
            return false;
    }
    return true;
}

__attribute__((visibility("default"))) cuda_open_fn apiary_cuda_open;

struct device *apiary_cuda_open(int interface_version, int index, enum precision precision, struct error *error)
{
    struct cudaDeviceProp properties;
    if (interface_version != DEVICE_INTERFACE_VERSION) {
        error_set(error, "the CUDA module is from another build of Apiary");
        return NULL;
    }
    const struct blas_library *cublas = check_gpu(index, precision, &properties, error) ? blas_load(error) : NULL;
    struct cleanup *cleanup = cublas ? cleanup_start(index, error) : NULL;
    if (!cleanup)
        return NULL;
    struct cuda_device *gpu = NEW(struct cuda_device);
    *gpu = (struct cuda_device){.index = index, .cublas = cublas, .cleanup = cleanup};
    gpu->device = (struct device){.ops = &OPS,
                                  .queues = QUEUES,
                                  .block_rows = BLOCK_ROWS,
                                  .is_gpu = true,
                                  .precision = precision,
                                  .blas_path = cublas->path};
    pthread_mutex_init(&gpu->lock, NULL);
    list_init(&gpu->exports);
    list_init(&gpu->imports);
    snprintf(gpu->device.name, sizeof gpu->device.name, "cuda:%d (%.120s)", index, properties.name);
    if (start_queues(gpu, error) && (gpu->device.host_pool = host_pool_acquire(index, error)))
        return &gpu->device;
    close_device(&gpu->device);
    return NULL;
}
