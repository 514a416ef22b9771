// Lets one job's arithmetic be written once for the host's memory and for a device's, and gives it room to work in.
#pragma once

#include "compute/device.h"

struct scratch {
    struct device_queue *queue; // NULL for the host
    // On the host it has the copies, `finish`, `update` and the operations of outer optimizers.
    const struct device_ops *ops;
    uint8_t *bytes;
    struct block *block; // that holds them on the host
};

// False if there is no memory. Otherwise call scratch_close.
bool scratch_open(struct scratch *scratch, struct device_queue *queue, size_t bytes, struct error *error);
// Waits for the queued work, and returns whether it has succeeded.
bool scratch_close(struct scratch *scratch, struct error *error);

static inline float *scratch_floats(const struct scratch *scratch)
{
    return (float *)(void *)scratch->bytes;
}
