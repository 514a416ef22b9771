// Stands in for the CUDA language, so that a host's C++ compiler takes the kernels as they are.
#pragma once

#include "tests/emulation/threads.h"

#include <string.h>

#define __device__
#define __global__
#define __launch_bounds__(threads)
// One block runs at a time. Its shared memory holds what the previous block left there, as it may on a GPU.
#define __shared__ static

#define threadIdx emulated_position.thread
#define blockIdx emulated_position.block
#define blockDim emulated_position.block_size
#define gridDim emulated_position.grid_size
#define __syncthreads emulated_barrier
#define __shfl_xor_sync emulated_shuffle

// The host's compiler is told not to fuse.
#define __fadd_rn(a, b) ((a) + (b))
#define __fsub_rn(a, b) ((a) - (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define rsqrtf(x) (1 / sqrtf(x))

struct dim3 {
    explicit dim3(unsigned size) : x(size)
    {
    }
    unsigned x;
};

// The argument is copied at once, and the kernel runs when the stream does.
template <typename Pass>
cudaError_t cudaLaunchKernel(void (*kernel)(Pass), dim3 grid, dim3 block, void **arguments, size_t, cudaStream_t stream)
{
    struct Call {
        void (*kernel)(Pass);
        Pass pass;
    } call = {kernel, *static_cast<Pass *>(arguments[0])};
    auto run = [](const void *copy) { static_cast<const Call *>(copy)->kernel(static_cast<const Call *>(copy)->pass); };
    return emulated_launch(run, &call, sizeof call, grid.x, block.x, stream);
}
