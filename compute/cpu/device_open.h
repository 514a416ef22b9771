// Opening the device that the user asked for.
#pragma once

#include "base/buffer.h"
#include "compute/device_choice.h"

// Several GPUs come as a chain. CUDA without a usable GPU is an error. After a success with `auto`, `error` says why
// it took this device.
struct device *device_open(struct device_choice choice, struct error *error);
// The names of the whole chain.
void device_describe(const struct device *device, struct buffer *text);
