// Helpers that the CUDA kernels share: vector loads, reductions and launching. Each kernel is a template over N, the
// size of the group of values that a thread moves at once: four where sizes and addresses allow 16-byte loads, and else
// one. No kernel uses atomics, so results repeat bit for bit.
#pragma once

#include "compute/cuda/kernels.h"

#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>

constexpr unsigned WARP_THREADS = 32;
constexpr unsigned BLOCK_THREADS = 256;
constexpr unsigned BLOCK_THREADS_MAX = 1024;
constexpr unsigned WHOLE_WARP = 0xffffffff;
// This is many times the blocks that any GPU runs at once. With more work, each block loops over several shares.
#ifndef BLOCKS_MAX
#define BLOCKS_MAX 65535
#endif

template <typename Value, int N> struct alignas(N * sizeof(Value)) Group {
    Value at[N];
};
template <int N> using Floats = Group<float, N>;

template <int N, typename Value> __device__ inline Group<Value, N> load(const Value *values, size_t group)
{
    return reinterpret_cast<const Group<Value, N> *>(values)[group];
}

template <int N, typename Value> __device__ inline void store(Value *values, size_t group, Group<Value, N> contents)
{
    reinterpret_cast<Group<Value, N> *>(values)[group] = contents;
}

// A grid-stride loop over the groups of `count` values.
#define EACH_GROUP(count)                                                                                              \
    for (size_t group = size_t(blockIdx.x) * blockDim.x + threadIdx.x; group < (count) / N;                            \
         group += size_t(gridDim.x) * blockDim.x)

struct Sum {
    __device__ float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct Largest {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

// Reduces over THREADS threads, which are a warp or the whole block. All of them must call it, and all get the result.
template <unsigned THREADS, typename Combine> __device__ inline float reduce(float value, Combine combine)
{
    for (unsigned distance = WARP_THREADS / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    if constexpr (THREADS > WARP_THREADS) {
        __shared__ float of_warps[THREADS / WARP_THREADS];
        if (threadIdx.x % WARP_THREADS == 0)
            of_warps[threadIdx.x / WARP_THREADS] = value;
        __syncthreads();
        value = of_warps[0];
        for (unsigned warp = 1; warp < THREADS / WARP_THREADS; warp++)
            value = combine(value, of_warps[warp]);
        __syncthreads(); // or a fast warp's next reduction would overwrite what a slow one has yet to read
    }
    return value;
}

template <typename... Values> bool allows_wide_loads(size_t width, const Values *...pointers)
{
    return width % 4 == 0 && ((reinterpret_cast<uintptr_t>(pointers) % (4 * sizeof(Values)) == 0) && ...);
}

inline size_t blocks_for(size_t threads)
{
    size_t blocks = (threads + BLOCK_THREADS - 1) / BLOCK_THREADS;
    return blocks < BLOCKS_MAX ? blocks : BLOCKS_MAX;
}

template <typename Pass>
cudaError_t launch(void (*kernel)(Pass), size_t blocks, unsigned threads, kernel_queue queue, Pass pass)
{
    void *arguments[] = {&pass};
    return blocks ? cudaLaunchKernel(kernel, dim3(unsigned(blocks)), dim3(threads), arguments, 0, queue.stream)
                  : cudaSuccess;
}

// Launches a kernel that is written with EACH_GROUP: `wide` (N = 4) if the count and pointers allow, else `narrow`.
template <typename Pass, typename... Values>
cudaError_t launch_groups(void (*wide)(Pass), void (*narrow)(Pass), kernel_queue queue, const Pass *pass, size_t count,
                          const Values *...pointers)
{
    bool is_wide = allows_wide_loads(count, pointers...);
    return launch(is_wide ? wide : narrow, blocks_for(is_wide ? count / 4 : count), BLOCK_THREADS, queue, *pass);
}
