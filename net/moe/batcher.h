// Merges waiting requests into batches. A batch closes only when the device has a free device_queue, so it keeps
// growing while the device is busy. The queue whose oldest request has waited longest goes next, unless its expert is
// taken: a backward batch changes the weights, and so has its expert alone.
//
// The optimizer's step costs the same for one row as for hundreds. So a small backward batch waits for the callers
// whose forward pass has just been answered, at most as long again as that took.
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "compute/expert.h"
#include "net/world.h"

enum work_kind {
    WORK_FORWARD = FORWARD,
    WORK_BACKWARD = BACKWARD,
    WORK_VISIT, // a look at an expert between two of its steps
    WORK_KINDS,
};

struct batch_queue {
    struct batched_expert *owner;
    struct list tasks;
    size_t rows;
    struct heap_node turn;
    handle patience; // the timer, while it has too few rows
    bool is_due;     // it has waited long enough for more
};

struct batched_expert {
    struct batcher *batcher;
    struct expert *expert;
    struct batch_queue queues[WORK_KINDS];
    unsigned readers;
    bool has_writer;
    size_t awaited_callers;
    int64_t awaited_until_ns;
    handle gathering;        // the timer for that
    uint64_t passed_over_in; // the round of dispatching in which one of its queues could not go
};

struct batch_task {
    struct expert_task work;
    handle request; // the task is dropped if this is no longer pending when its turn comes
    bool (*visit)(struct batch_task *task, struct device_queue *device_queue,
                  struct error *error); // in place of both, for a visit
    // Always comes, and may come before batcher_submit returns. `error` is NULL if `work` has its outputs.
    void (*done)(struct batch_task *task, const char *error);
    struct list in_queue;
    int64_t arrival;
};

struct batch_counts {
    uint64_t batches[2], rows[2]; // by direction
    double flops;
    int64_t busy_ns; // while at least one batch was on the device
};

// Start with the first four fields.
struct batcher {
    struct world *world;
    const struct expert_spec *spec; // at its full size
    size_t min_batch_rows, max_batch_rows;
    struct heap queues;
    int64_t arrivals;
    uint64_t rounds, batches_begun;
    unsigned running;
    int64_t busy_since_ns;
    struct batch_counts counts;
};

void batched_expert_init(struct batched_expert *expert, struct batcher *batcher);
// The task may have max_batch_rows at most.
void batcher_submit(struct batched_expert *expert, enum work_kind kind, struct batch_task *task);
struct batch_counts batcher_counts(const struct batcher *batcher);
// After the peer has stopped.
void batcher_free(struct batcher *batcher);
