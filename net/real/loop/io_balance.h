// Load balancing: decides which I/O thread serves which socket half. Handing a small message to another thread costs
// more than sending it, so a half stays on the loop's thread until it gets busy, and comes back when it is quiet again.
// A half is busy if it moves bulk data, or many small messages while many other halves do too.
#pragma once

#include "net/real/loop/socket_half.h"

struct io_balance {
    struct io_pool *pool;
    struct scheduler *scheduler;
    struct list busy; // the io_load of each busy half
    struct task rebalance;
    int64_t period_started_ns;
    size_t active_halves;        // the halves with traffic in this period, not counting busy ones
    atomic_bool has_many_active; // true if the last period had many; any thread may read it
};

// One half's traffic.
struct io_load {
    struct socket_half *half;
    atomic_size_t recent_bytes; // in this period
    // The rest belongs to the loop's thread.
    int64_t period_started_ns;
    struct io_thread *thread; // the thread that the half is assigned to while it is busy, and else NULL
    struct list in_busy;
};

void io_balance_init(struct io_balance *balance, struct io_pool *pool, struct scheduler *scheduler);
// Counts a half's traffic. Its owner calls this last in a run: afterwards the half may belong to another thread.
void io_balance_count(struct io_balance *balance, struct io_load *load, size_t moved_bytes);
// Marks the half as not busy, and recalls it without waiting. Only the loop's thread may call it.
void io_balance_release(struct io_load *load);
// Returns another I/O thread that has no busy half and room for a cipher batch, or NULL. Call it on an I/O thread.
struct io_thread *io_balance_spare_thread(struct io_pool *pool);
