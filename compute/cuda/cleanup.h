// A GPU's thread for the calls that may wait for the whole device: cudaFree and its like. Memory is given up on any
// thread, an event loop's too, and none of those may wait that long.
#pragma once

#include "base/error.h"
#include "base/list.h"

struct cleanup;

// Its owner embeds it, and keeps it until it has run.
struct cleanup_task {
    void (*run)(struct cleanup_task *task); // once, with the GPU selected
    // With `waits`, it runs once poll finds `descriptor` readable, hung up or in error.
    bool waits;
    int descriptor;
    bool frees_memory; // then cleanup_await_frees waits for it
    struct list link;
};

struct cleanup *cleanup_start(int gpu_index, struct error *error);
// Runs what is due. A task that still waits is never run.
void cleanup_stop(struct cleanup *cleanup);

// These two never wait for the device. Tasks that are due run in order.
void cleanup_submit(struct cleanup *cleanup, struct cleanup_task *task);
// Ends the wait of a task that has been submitted, and may have begun to run.
void cleanup_expedite(struct cleanup *cleanup, struct cleanup_task *task);

// Waits for the frees that are due, and up to `patience_s` for those that wait. Gives the number of those left.
size_t cleanup_await_frees(struct cleanup *cleanup, int patience_s);
