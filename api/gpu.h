// The GPU of a library peer. The first averager that names a GPU opens it.
#pragma once

#include "api/tensors.h"
#include "compute/device.h"

#include <pthread.h>

struct peer_gpu {
    pthread_mutex_t lock;
    struct device *device; // NULL until it is opened; it never changes afterwards
    int index;
};

void peer_gpu_init(struct peer_gpu *gpu);
// No device queue may still be open.
void peer_gpu_free(struct peer_gpu *gpu);
// Sets *device to the GPU called `name`, or to NULL for the host's memory. Checks that the GPU holds all the tensors.
bool peer_gpu_choose(struct peer_gpu *gpu, const char *name, const struct caller_tensors *tensors,
                     struct device **device, struct error *error);
