// The libevent event loop that runs protocol logic, and what the real peers on it share.
#pragma once

#include "base/error.h"
#include "base/io_threads.h"
#include "net/core/peer.h"
#include "net/real/loop/io_balance.h"

struct device;

struct loop {
    struct thread_context thread_context;
    struct event_base *events;
    struct event *alarm;
    int64_t alarm_ns;
    struct workers *workers;
    unsigned device_queues;
    unsigned io_thread_count; // the most I/O threads that it uses, its own included
    bool exiting;

    // Sockets are written last in a turn, so that all that the turn produced for one goes out in one system call.
    struct list flushes; // the tasks of loop_flush_later

    struct io_pool io;
    struct io_balance balance;

    struct list idle_connections; // the longest idle first
    size_t descriptor_count, descriptor_limit;
    uint64_t evictions;
};

// `device` may be NULL, and must outlive the loop. `io_threads` counts the loop's own, and may be IO_THREADS_AUTO.
struct loop *loop_create(struct device *device, unsigned io_threads, struct error *error);
// Its peers must have stopped.
void loop_destroy(struct loop *loop);

// Runs until loop_exit is called.
void loop_run(struct loop *loop);
void loop_exit(struct loop *loop);

// Runs the task at the end of this turn of the loop. Cancel it with scheduler_cancel.
void loop_flush_later(struct loop *loop, struct task *task);
