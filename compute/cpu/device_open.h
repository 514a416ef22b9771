// Opening the device that the user asked for.
#pragma once

#include "base/buffer.h"
#include "compute/device_choice.h"

// Several GPUs are returned as a list, linked through `next`. Asking for CUDA without a usable GPU is an error. After a
// success with `auto`, `error` says why this device was chosen.
struct device *device_open(struct device_choice choice, struct error *error);
// Appends the names of all devices in the list.
void device_describe(const struct device *device, struct buffer *text);
