// A kernel's threads, each on a fiber of its own.
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

// The position of the thread that is running. Grids and blocks have one axis.
extern struct emulated_position {
    struct {
        unsigned x;
    } thread, block, block_size, grid_size;
} emulated_position;

// Each thread runs `kernel` on one copy of `call`.
cudaError_t emulated_launch(void (*kernel)(const void *call), const void *call, size_t call_bytes, unsigned blocks,
                            unsigned block_threads, cudaStream_t stream);
void emulated_barrier(void);
float emulated_shuffle(unsigned mask, float value, unsigned distance);

#ifdef __cplusplus
}
#endif
