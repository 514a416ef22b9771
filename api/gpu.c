// CUDA is called on temporary threads here, since choosing a GPU would change the calling thread's current one.
#include "api/gpu.h"

#include "base/thread.h"
#include "compute/device_choice.h"

struct gpu_request {
    struct peer_gpu *gpu;
    struct device_choice choice;
    const struct caller_tensors *tensors;
    struct error *error;
    bool succeeded;
};

void peer_gpu_init(struct peer_gpu *gpu)
{
    pthread_mutex_init(&gpu->lock, NULL);
}

static void *close_device(void *device)
{
    device_close(device);
    return NULL;
}

void peer_gpu_free(struct peer_gpu *gpu)
{
    pthread_t thread;
    struct error ignored;
    if (gpu->device && thread_try_start(&thread, "apiary-gpu", close_device, gpu->device, &ignored))
        pthread_join(thread, NULL);
    else
        device_close(gpu->device);
    pthread_mutex_destroy(&gpu->lock);
}

static bool open_and_check(const struct gpu_request *gpu_request)
{
    struct peer_gpu *gpu = gpu_request->gpu;
    if (gpu->device && gpu->index != gpu_request->choice.indices[0])
        return FAIL(gpu_request->error, "this peer uses cuda:%d already; start another for another GPU", gpu->index);
    gpu->index = gpu_request->choice.indices[0];
    if (!gpu->device && !(gpu->device = device_open_gpus(gpu_request->choice, gpu_request->error)))
        return false;
    for (size_t i = 0; i < gpu_request->tensors->count; i++) {
        const struct tensor *tensor = &gpu_request->tensors->items[i];
        const void *data = caller_tensor_address(tensor);
        if (data && !gpu->device->ops->holds(gpu->device, data))
            return FAIL(gpu_request->error, "tensor %zu is not in the memory of cuda:%d", i, gpu->index);
        if ((uintptr_t)data % dtype_bytes(tensor->dtype))
            return FAIL(gpu_request->error, "tensor %zu is not aligned, as a GPU needs it to be", i);
    }
    return true;
}

static void *run_gpu_request(void *context)
{
    struct gpu_request *gpu_request = context;
    pthread_mutex_lock(&gpu_request->gpu->lock);
    gpu_request->succeeded = open_and_check(gpu_request);
    pthread_mutex_unlock(&gpu_request->gpu->lock);
    return NULL;
}

bool peer_gpu_choose(struct peer_gpu *gpu, const char *name, const struct caller_tensors *tensors,
                     struct device **device, struct error *error)
{
    struct gpu_request gpu_request = {gpu, {CHOOSE_CPU}, tensors, error};
    pthread_t thread;
    *device = NULL;
    if (name && !device_choice_parse(&gpu_request.choice, name, error))
        return FAIL_WITHIN(error, "device");
    if (gpu_request.choice.kind == CHOOSE_AUTO || gpu_request.choice.index_count > 1)
        return FAIL(error, "device must say where the tensors are: cpu, or one GPU");
    if (gpu_request.choice.kind == CHOOSE_CPU)
        return true;
    if (!thread_try_start(&thread, "apiary-gpu", run_gpu_request, &gpu_request, error))
        return false;
    pthread_join(thread, NULL);
    *device = gpu_request.succeeded ? gpu->device : NULL;
    return gpu_request.succeeded;
}
