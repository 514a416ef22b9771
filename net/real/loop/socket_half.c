#include "net/real/loop/socket_half.h"

#include <event2/event.h>
#include <sys/epoll.h>

static uint32_t epoll_events_of(const struct socket_half *half, const struct io_thread *thread)
{
    return half->watcher != thread ? 0 : half->ops->writes ? EPOLLOUT : EPOLLIN;
}

bool socket_half_watch(struct socket_half *half, bool on)
{
    struct io_thread *thread = half->owner;
    if (on == socket_half_is_watched(half))
        return true;
    half->watcher = on ? thread : NULL;
    if (socket_half_is_on_loop(half))
        return (on ? event_add(half->event, NULL) : event_del(half->event)) == 0;
    // An epoll has one entry for a socket, which both halves share if this thread watches both.
    uint32_t others = epoll_events_of(half->other, thread);
    struct epoll_event event = {epoll_events_of(half, thread) | others, {.ptr = half}};
    int operation = others ? EPOLL_CTL_MOD : on ? EPOLL_CTL_ADD : EPOLL_CTL_DEL;
    return epoll_ctl(thread->epoll_descriptor, operation, half->descriptor, &event) == 0;
}

static void run_here(struct socket_half *half)
{
    half->ops->run(half);
    if (is_loop_thread())
        half->ops->report(half);
}

static void on_ready(struct socket_half *half)
{
    if (half->ops->writes)
        socket_half_watch(half, false);
    run_here(half);
}

static void on_event(evutil_socket_t descriptor, short what, void *context)
{
    (void)descriptor;
    (void)what;
    on_ready(context);
}

void socket_half_on_epoll(struct socket_half *half, struct io_thread *thread, uint32_t events)
{
    if (events & (EPOLLERR | EPOLLHUP))
        events |= EPOLLIN | EPOLLOUT;
    if (events & epoll_events_of(half, thread))
        on_ready(half);
    if (events & epoll_events_of(half->other, thread))
        on_ready(half->other);
}

// Only the owner calls this. The new owner first runs the half, and then watches it as needed.
void socket_half_give(struct socket_half *half, struct io_thread *thread)
{
    socket_half_watch(half, false);
    pthread_mutex_lock(&half->lock);
    mailbox_withdraw(&half->owner->mailbox, &half->wake);
    half->owner = thread;
    half->is_recalled = false;
    mailbox_post(&thread->mailbox, &half->wake);
    pthread_cond_signal(&half->quiesced);
    pthread_mutex_unlock(&half->lock);
}

static void on_wake(struct task *task)
{
    struct socket_half *half = CONTAINER_OF(task, struct socket_half, wake);
    if (half->is_recalled)
        socket_half_give(half, io_pool_loop_thread(half->pool));
    else
        run_here(half);
}

void socket_half_wake(struct socket_half *half)
{
    pthread_mutex_lock(&half->lock);
    mailbox_post(&half->owner->mailbox, &half->wake);
    pthread_mutex_unlock(&half->lock);
}

void socket_half_run(struct socket_half *half)
{
    if (socket_half_is_on_loop(half))
        run_here(half);
    else
        socket_half_wake(half);
}

void socket_half_recall(struct socket_half *half)
{
    pthread_mutex_lock(&half->lock);
    if (!socket_half_is_on_loop(half)) {
        half->is_recalled = true;
        mailbox_post(&half->owner->mailbox, &half->wake);
    }
    pthread_mutex_unlock(&half->lock);
}

void socket_half_quiesce(struct socket_half *half)
{
    socket_half_recall(half);
    pthread_mutex_lock(&half->lock);
    while (!socket_half_is_on_loop(half) || half->helpers)
        pthread_cond_wait(&half->quiesced, &half->lock);
    pthread_mutex_unlock(&half->lock);
}

void socket_half_begin_help(struct socket_half *half)
{
    pthread_mutex_lock(&half->lock);
    half->helpers++;
    pthread_mutex_unlock(&half->lock);
}

void socket_half_end_help(struct socket_half *half)
{
    pthread_mutex_lock(&half->lock);
    half->helpers--;
    mailbox_post(&half->owner->mailbox, &half->wake);
    pthread_cond_signal(&half->quiesced);
    pthread_mutex_unlock(&half->lock);
}

void socket_half_init(struct socket_half *half, const struct socket_half_ops *ops, struct io_pool *pool,
                      struct socket_half *other, int descriptor)
{
    *half = (struct socket_half){ops,
                                 pool,
                                 other,
                                 descriptor,
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .owner = io_pool_loop_thread(pool),
                                 .quiesced = PTHREAD_COND_INITIALIZER,
                                 .wake.run = on_wake};
    half->event = event_new(pool->events, descriptor, (ops->writes ? EV_WRITE : EV_READ) | EV_PERSIST, on_event, half);
}

void socket_half_close(struct socket_half *half)
{
    mailbox_withdraw(&half->owner->mailbox, &half->wake);
    event_free(half->event);
    pthread_cond_destroy(&half->quiesced);
    pthread_mutex_destroy(&half->lock);
}
