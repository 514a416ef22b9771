// One thread's event loop, and what the real peers on it share.
#pragma once

#include "base/error.h"
#include "base/io_threads.h"
#include "net/core/peer.h"

#define READ_BLOCK_BYTES (512 * KIB)

struct device;

struct loop {
    struct hub hub;
    struct event_base *events;
    struct event *alarm;
    int64_t alarm_ns;
    struct workers *workers;
    unsigned device_lanes;
    unsigned io_thread_count; // the most that it uses, its own included
    bool exiting;

    // Sockets are written last in a turn, so that all that the turn produced for one goes out in one system call.
    struct list flushes; // of tasks

    struct block *read_block; // every socket is read into this; what is not copied out of it is shared
    size_t read_offset;

    struct list idle_connections; // the longest idle first
    size_t descriptor_count, descriptor_limit;
    uint64_t evictions;
};

// `device` may be NULL, and must outlive the loop. `io_threads` counts the loop's own, and may be IO_THREADS_AUTO.
struct loop *loop_create(struct device *device, unsigned io_threads, struct error *error);
// Its peers must have stopped.
void loop_destroy(struct loop *loop);

// Returns after loop_exit.
void loop_run(struct loop *loop);
void loop_exit(struct loop *loop);

// Cancel it with agenda_cancel.
void loop_flush_later(struct loop *loop, struct task *task);
// Room to read into, which loop_commit_read then cuts to what came.
struct slice loop_read_space(struct loop *loop);
void loop_commit_read(struct loop *loop, struct slice *space, size_t size);
