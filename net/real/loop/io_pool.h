// The I/O threads of one loop. The first is the loop's own thread, which also runs all protocol logic. The others start
// when a connection first gets busy, and serve the socket halves that io_balance.h assigns to them.
#pragma once

#include "net/real/loop/mailbox.h"
#include "net/real/loop/read_buffer.h"

struct event;
struct event_base;

struct io_thread {
    struct io_pool *pool;
    struct mailbox mailbox;
    struct read_buffer plain, sealed; // only this thread uses them
    atomic_uint busy_halves;          // how many are assigned to this thread
    atomic_uint cipher_batches;       // how many it has yet to do as a helper
    // The rest is unused in the loop's own thread.
    pthread_t id;
    int epoll_descriptor;
    struct task stop;
    bool is_stopping;
};

struct io_pool {
    struct event_base *events;
    struct event *mailbox_event;
    unsigned thread_limit;
    unsigned thread_count; // the threads that run; it changes once, before another thread has any work
    struct io_thread *threads;
};

// `events` is the loop's libevent base.
bool io_pool_open(struct io_pool *pool, struct event_base *events, unsigned thread_limit, struct error *error);
// Every socket half must have been closed.
void io_pool_close(struct io_pool *pool);
// Starts the other threads, as far as the system allows. It does nothing the second time.
void io_pool_start(struct io_pool *pool);
// From now on, messages are read or decrypted into pinned memory from `host_pool`, which must outlive the I/O pool. It
// may be NULL.
void io_pool_read_into(struct io_pool *pool, struct block_pool *host_pool);

// Returns false on a thread that io_pool_start has started, and true on any other.
bool is_loop_thread(void);
struct io_thread *io_pool_current(struct io_pool *pool);
// Returns the CPU time of a running I/O thread. Only the loop's thread may call it.
int64_t io_pool_thread_time_ns(const struct io_pool *pool, unsigned index);

static inline struct io_thread *io_pool_loop_thread(struct io_pool *pool)
{
    return pool->threads;
}
