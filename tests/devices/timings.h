// Benchmarks of a device's operations, compared with its best rates of copying and multiplying.
#pragma once

#include "compute/device.h"

// Prints tables. The kernels and copies come at full precision only, since they do not depend on it.
bool timings_print(struct device *device, size_t rows, size_t hidden, struct error *error);
