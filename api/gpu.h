// The GPU of a peer, which the first averager that names it opens.
#pragma once

#include "api/apiary.h"
#include "compute/device.h"

#include <pthread.h>

struct peer_gpu {
    pthread_mutex_t lock;
    struct device *device; // NULL until it is opened; it never changes afterwards
    int index;
};

void peer_gpu_init(struct peer_gpu *gpu);
// Once no queue is open.
void peer_gpu_free(struct peer_gpu *gpu);
// Gives the device of that name, which holds all the tensors, or NULL for the host's memory.
bool peer_gpu_choose(struct peer_gpu *gpu, const char *name, const apiary_tensor *tensors, size_t count,
                     struct device **device, struct error *error);
