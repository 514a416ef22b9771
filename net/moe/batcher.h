// Merges waiting expert requests into batches and runs them on the device, like hivemind's TaskPool and Runtime. Each
// expert has a queue for each kind of work.
//
//   state of a queue  how it ends                                             deadline
//   ----------------  -----------                                             --------
//   too few rows      It reaches min_batch_rows.                              1 s; hivemind waits for ever
//   ready             A device queue is free, and its expert is not busy.     none
//   gathering         The awaited callers have sent their backward requests.  see below
//
// A batch is formed only when the device can take it, so it keeps growing while the device is busy. The queue whose
// oldest request has waited longest goes next, unless its expert is busy: a backward batch changes the weights, and so
// needs its expert to itself.
//
// An optimizer step costs the same for one row as for hundreds. So, unlike in hivemind, a backward batch of under 128
// rows waits for the callers whose forward pass has just been answered, at most as long as that pass took.
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "net/moe/hosted.h"
#include "net/world.h"

enum work_kind {
    WORK_FORWARD = FORWARD,
    WORK_BACKWARD = BACKWARD,
    WORK_SNAPSHOT, // reads an expert's state between two of its steps
    WORK_KINDS,
};

struct batch_queue {
    struct batched_expert *owner;
    struct list tasks;
    size_t rows;
    struct heap_node by_arrival;
    handle min_batch_timer; // runs while the queue has too few rows
    bool is_due;            // that timer has expired, so a small batch may go
};

struct batched_expert {
    struct batcher *batcher;
    struct expert *expert; // NULL if it is hosted
    size_t index;          // in the server
    size_t min_batch_rows, max_batch_rows;
    struct batch_queue queues[WORK_KINDS];
    unsigned readers;
    bool has_writer;
    // Callers whose forward pass has been answered, and whose backward request is expected.
    size_t awaited_callers;
    int64_t awaited_until_ns;
    handle gather_timer;     // the timer that ends the wait for those callers
    uint64_t passed_over_in; // the last round of dispatch that skipped one of its queues
};

struct batch_task {
    struct expert_task work;
    handle request; // the task is dropped if this is no longer pending when its turn comes
    // For WORK_SNAPSHOT, set this in place of the two fields above. It runs inside the job.
    bool (*read_state)(struct batch_task *task, struct device_queue *device_queue, struct error *error);
    // Always called, possibly before batcher_submit returns. `error` is NULL if `work` has its outputs.
    void (*done)(struct batch_task *task, const char *error);
    struct list in_queue;
    int64_t arrival;
};

struct batch_counts {
    uint64_t batches[2], rows[2]; // by direction
    double flops;
    int64_t busy_ns; // while at least one batch was on the device
};

// Set the first three fields and zero the rest.
struct batcher {
    struct world *world;
    const struct expert_spec *spec; // at its full size, from which the cost of a job follows
    struct expert_host *host;       // if it is set, it computes the batches, and `spec` does not count
    struct heap queues;
    int64_t arrivals;
    uint64_t rounds, batches_begun;
    unsigned running;
    int64_t busy_since_ns;
    struct batch_counts counts;
};

void batched_expert_init(struct batched_expert *expert, struct batcher *batcher, size_t index, size_t min_batch_rows,
                         size_t max_batch_rows);
// The task must not have more than max_batch_rows rows.
void batcher_submit(struct batched_expert *expert, enum work_kind kind, struct batch_task *task);
struct batch_counts batcher_counts(const struct batcher *batcher);
// Call it only after the peer has stopped.
void batcher_free(struct batcher *batcher);
