// Which I/O thread serves which socket half. Handing a small message to another thread costs more than sending it, so
// a half stays on the loop's thread until it gets busy, and comes back when it is quiet again. It is busy if it moves
// bulk, or many small messages while many other halves do too.
#pragma once

#include "net/real/loop/socket_half.h"

struct io_balance {
    struct io_pool *pool;
    struct scheduler *scheduler;
    struct list busy; // of loads
    struct task review;
    int64_t period_started_ns;
    size_t active_halves;   // in this period, beside the busy ones
    atomic_bool is_crowded; // in the last one. Any thread may look
};

// One half's traffic.
struct io_load {
    struct socket_half *half;
    atomic_size_t recent_bytes; // in this period
    // The rest belongs to the loop's thread.
    int64_t period_started_ns;
    struct io_thread *thread; // that it has been given to while it is busy; else NULL
    struct list in_busy;
};

void io_balance_init(struct io_balance *balance, struct io_pool *pool, struct scheduler *scheduler);
// On the half's owner, as the last thing of a run: the half may belong to another thread afterwards.
void io_balance_count(struct io_balance *balance, struct io_load *load, size_t moved_bytes);
// On the loop's thread. It recalls the half without waiting for it.
void io_balance_release(struct io_load *load);
// On an I/O thread: another one that has no busy half and room for a cipher batch, or NULL.
struct io_thread *io_balance_spare_thread(struct io_pool *pool);
