#include "tests/support/emulated_gpu.h"

#include "compute/cpu/device_open.h"
#include "compute/cuda/module.h"

#include <dlfcn.h>
#include <stdlib.h>

#define MODULE_PATH BINARY_DIR "/emulated/cuda.so"

struct emulation *emulated_gpu_install(void)
{
    setenv(CUDA_MODULE_VARIABLE, MODULE_PATH, 1);
    void *module = dlopen(MODULE_PATH, RTLD_NOW | RTLD_LOCAL);
    cr_assert(module, "%s", dlerror());
    return dlsym(module, EMULATION_SYMBOL);
}

struct device *emulated_gpu_open(void)
{
    struct error error;
    emulated_gpu_install();
    struct device *device = device_open((struct device_choice){CHOOSE_CUDA}, &error);
    cr_assert(device, "%s", error.message);
    return device;
}

struct device *hardware_gpu_open(void)
{
    struct error error;
    unsetenv(CUDA_MODULE_VARIABLE);
    struct device *device = device_open((struct device_choice){CHOOSE_CUDA}, &error);
    if (!device)
        cr_skip_test("%s", error.message);
    return device;
}
