// The reading or the writing half of a socket, as a unit of work for the I/O threads. One thread owns a half at a time,
// and only that thread runs it. It starts on the loop's thread, which can give it to another and recall it.
#pragma once

#include "net/real/loop/io_pool.h"

struct socket_half;

struct socket_half_ops {
    bool writes;
    // Runs on the owner, and moves what it can without waiting. A writer is no longer watched once its socket is ready.
    void (*run)(struct socket_half *half);
    // Runs on the loop's thread: after each run there, and now and then while another thread owns the half. It must not
    // close the half.
    void (*report)(struct socket_half *half);
};

struct socket_half {
    const struct socket_half_ops *ops;
    struct io_pool *pool;
    struct socket_half *other; // the other half of the same socket
    int descriptor;

    pthread_mutex_t lock; // guards changes to the next four fields, and which mailbox `wake` is in
    _Atomic(struct io_thread *) owner;
    atomic_bool is_recalled;
    unsigned helpers; // other threads' unfinished cipher batches
    pthread_cond_t quiesced;
    struct task wake;

    _Atomic(struct io_thread *) watcher; // the owner while it waits for the socket, and else NULL
    struct event *event;                 // used while the loop's thread is the owner
};

void socket_half_init(struct socket_half *half, const struct socket_half_ops *ops, struct io_pool *pool,
                      struct socket_half *other, int descriptor);
// Both halves must have been quiesced.
void socket_half_close(struct socket_half *half);

// Sets whether the half runs when the socket is ready. Only the owner may call it. Returns false, with errno set, if
// the system refuses.
bool socket_half_watch(struct socket_half *half, bool on);
// Has the owner run the half soon. Any thread may call it.
void socket_half_wake(struct socket_half *half);
// Runs the half now if the loop's thread owns it, and else wakes it. Only the loop's thread may call it.
void socket_half_run(struct socket_half *half);

// These three are for the loop's thread. It can give away only a half that it owns. A recall does not wait.
void socket_half_give(struct socket_half *half, struct io_thread *thread);
void socket_half_recall(struct socket_half *half);
// Recalls the half, and waits until no other thread works on it. That takes at most one turn of each thread.
void socket_half_quiesce(struct socket_half *half);

// The owner calls the first for each cipher batch that it gives to a helper thread. The helper calls the second when it
// is done, which wakes the half.
void socket_half_begin_help(struct socket_half *half);
void socket_half_end_help(struct socket_half *half);

// The pool's threads call this with the events from epoll.
void socket_half_on_epoll(struct socket_half *half, struct io_thread *thread, uint32_t events);

static inline bool socket_half_is_watched(const struct socket_half *half)
{
    return half->watcher != NULL;
}

static inline bool socket_half_is_on_loop(const struct socket_half *half)
{
    return half->owner == io_pool_loop_thread(half->pool);
}
