// The tuned CPU device: matrix products, our own or oneDNN's, in tiles on all cores, and fused vector passes for the
// rest.
#pragma once

#include "compute/cpu/rows.h"

struct device *cpu_device_open(unsigned threads, const struct row_kernels *kernels);
