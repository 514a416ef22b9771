// What the files of the emulation share. One lock guards all of it, and so one kernel or copy runs at a time.
#pragma once

#include "base/error.h"
#include "tests/emulation/emulation.h"

#include <cuda_runtime_api.h>

extern struct emulation apiary_emulation;

// runtime.c. Each call begins with this, which takes the lock and returns the failure that is due, if any.
cudaError_t call_begin(void);
// Releases the lock, records a failure for cudaGetLastError, and returns `status`.
cudaError_t call_end(cudaError_t status);
int current_gpu(void);
// Aborts with a message. It is for what a GPU would answer with undefined behavior, a hang, or a stall that the module
// must never cause.
PRINTF_LIKE(1) _Noreturn void rule_broken(const char *format, ...);
void check_thread_may_block(const char *call);

// streams.c. The argument is copied.
cudaError_t stream_enqueue(cudaStream_t stream, void (*run)(void *argument), const void *argument, size_t size);
void stream_drain(cudaStream_t stream);
// Runs all of the GPU's queued work, for a call that waits for the whole GPU.
void streams_drain_all(int gpu, const char *call);

// memory.c. A GPU's memory can be touched only between these two calls, so a host that follows a device pointer
// crashes.
void memory_open(int gpu);
void memory_close(int gpu);
// Whether the range lies within one allocation on that GPU.
bool memory_is_on(int gpu, const void *start, size_t bytes);
