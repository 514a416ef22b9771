// The reading or the writing half of a socket. One I/O thread owns it at a time, and only that thread runs it. It
// starts on the loop's thread, which can give it to another and recall it.
#pragma once

#include "net/real/loop/io_pool.h"

struct socket_half;

struct socket_half_ops {
    bool writes;
    // On the owner: moves what it can without waiting. A writer is no longer watched once its socket is ready.
    void (*run)(struct socket_half *half);
    // On the loop's thread, after a run that it has made and now and then while another thread owns the half. It must
    // not close the half.
    void (*report)(struct socket_half *half);
};

struct socket_half {
    const struct socket_half_ops *ops;
    struct io_pool *pool;
    struct socket_half *other; // of the same socket
    int descriptor;

    pthread_mutex_t lock; // guards changes of these four, and where `wake` waits
    _Atomic(struct io_thread *) owner;
    atomic_bool is_recalled;
    unsigned helpers; // other threads' unfinished cipher batches
    pthread_cond_t has_settled;
    struct task wake;

    _Atomic(struct io_thread *) watcher; // the owner while it waits for the socket, and else NULL
    struct event *event;                 // the loop's
};

void socket_half_init(struct socket_half *half, const struct socket_half_ops *ops, struct io_pool *pool,
                      struct socket_half *other, int descriptor);
// Both halves must have settled.
void socket_half_close(struct socket_half *half);

// On the owner: whether to run when the socket is ready. False, with errno set, if the system refuses.
bool socket_half_watch(struct socket_half *half, bool on);
// On any thread: its owner runs it soon.
void socket_half_wake(struct socket_half *half);
// On the loop's thread: runs it now if that thread owns it, and else wakes it.
void socket_half_run(struct socket_half *half);

// These three are for the loop's thread. Only a half that it owns can be given away.
void socket_half_give(struct socket_half *half, struct io_thread *thread);
void socket_half_recall(struct socket_half *half);
// Recalls it, and waits until no other thread works on it. That takes at most one turn of each.
void socket_half_settle(struct socket_half *half);

// The owner counts each batch that it gives to another thread. That thread ends the help, which wakes the half.
void socket_half_begin_help(struct socket_half *half);
void socket_half_end_help(struct socket_half *half);

// For the pool's threads.
void socket_half_on_epoll(struct socket_half *half, struct io_thread *thread, uint32_t events);

static inline bool socket_half_is_watched(const struct socket_half *half)
{
    return half->watcher != NULL;
}

static inline bool socket_half_is_on_loop(const struct socket_half *half)
{
    return half->owner == io_pool_loop_thread(half->pool);
}
