// Each GPU's cleanup thread, which makes the calls that may wait for the whole device, such as cudaFree. Memory may be
// released on any thread, including an event loop's, and those threads must not wait that long.
#pragma once

#include "base/error.h"
#include "base/list.h"

struct cleanup;

// A task is embedded in its owner, which must keep it alive until it has run or been abandoned.
struct cleanup_task {
    void (*run)(struct cleanup_task *task); // called once, with the GPU selected
    // If `waits` is set, the task runs only once poll finds `descriptor` readable, hung up or in error.
    bool waits;
    int descriptor;
    bool frees_memory; // if set, cleanup_await_frees waits for this task
    // Required with `waits`, unless the task is expedited before cleanup_stop. If it still waits by then, this is
    // called in place of `run`. It must not call CUDA.
    void (*abandon)(struct cleanup_task *task);
    struct list link;
};

struct cleanup *cleanup_start(int gpu_index, struct error *error);
// Runs the tasks that are due, and stops the thread. A task that still waits for its descriptor is abandoned.
void cleanup_stop(struct cleanup *cleanup);

// These two never wait for the device. Tasks that are due run in order.
void cleanup_submit(struct cleanup *cleanup, struct cleanup_task *task);
// Makes a submitted task due without waiting for its descriptor. The task may have begun to run already.
void cleanup_expedite(struct cleanup *cleanup, struct cleanup_task *task);

// Waits for the frees that are due, and up to `timeout_s` for those that wait on a descriptor. Returns how many of the
// latter are left.
size_t cleanup_await_frees(struct cleanup *cleanup, int timeout_s);
