// The entry point of the CUDA module, a shared library that the programs open at run time so that they start without
// CUDA.
#pragma once

#include "compute/device.h"

#define CUDA_MODULE_FILE "libapiary_cuda.so"
#define CUDA_MODULE_ENTRY "apiary_cuda_open"
// This environment variable names another file to load as the module.
#define CUDA_MODULE_VARIABLE "APIARY_CUDA_MODULE"

typedef struct device *cuda_open_fn(int interface_version, int index, enum precision precision, struct error *error);
