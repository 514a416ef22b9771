// GPUs for tests: the emulated one, and hardware where there is any.
#pragma once

#include "compute/device.h"
#include "tests/emulation/emulation.h"
#include "tests/support/vectors.h"

// From now on, `cuda` means the emulation, in this test's process and in the programs that it starts. Returns the
// controls of this process's emulation.
struct emulation *emulated_gpu_install(void);
struct device *emulated_gpu_open(void);
// Opens a real GPU. If there is none, it ends the test as skipped.
struct device *hardware_gpu_open(void);
