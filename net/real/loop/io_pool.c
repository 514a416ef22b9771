#include "net/real/loop/io_pool.h"

#include "base/thread.h"
#include "net/real/loop/socket_half.h"

#include <event2/event.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#define EVENTS_PER_TURN 64

static _Thread_local struct io_thread *started_thread;

bool is_loop_thread(void)
{
    return !started_thread;
}

struct io_thread *io_pool_current(struct io_pool *pool)
{
    return started_thread ? started_thread : io_pool_loop_thread(pool);
}

// These threads use epoll directly: a libevent base takes twice the descriptors, and ends the process if it gets none.
static void *serve(void *context)
{
    struct io_thread *thread = started_thread = context;
    while (!thread->is_stopping) {
        struct epoll_event events[EVENTS_PER_TURN];
        int count = epoll_wait(thread->epoll_descriptor, events, EVENTS_PER_TURN, -1);
        bool has_tasks = false;
        for (int i = 0; i < count; i++) {
            if (events[i].data.ptr)
                socket_half_on_epoll(events[i].data.ptr, thread, events[i].events);
            else
                has_tasks = true;
        }
        // The mailbox runs last, since its tasks may take away a half that the events still point to.
        if (has_tasks)
            mailbox_run(&thread->mailbox);
    }
    return NULL;
}

static void stop(struct task *task)
{
    CONTAINER_OF(task, struct io_thread, stop)->is_stopping = true;
}

static bool start_thread(struct io_pool *pool, unsigned index)
{
    struct io_thread *thread = &pool->threads[index];
    struct error ignored;
    char name[16];
    snprintf(name, sizeof name, "apiary-io-%u", index % 1000);
    thread->pool = pool;
    thread->stop.run = stop;
    if (!mailbox_open(&thread->mailbox, &ignored))
        return false;
    thread->epoll_descriptor = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_ctl(thread->epoll_descriptor, EPOLL_CTL_ADD, thread->mailbox.wake_descriptor,
                  &(struct epoll_event){EPOLLIN | EPOLLET}) == 0 &&
        thread_try_start(&thread->id, name, serve, thread, &ignored))
        return true;
    if (thread->epoll_descriptor >= 0)
        close(thread->epoll_descriptor);
    mailbox_close(&thread->mailbox);
    return false;
}

// A container may allow no more threads or descriptors. The pool then makes do with the threads that it has.
void io_pool_start(struct io_pool *pool)
{
    while (pool->thread_count < pool->thread_limit) {
        if (start_thread(pool, pool->thread_count))
            pool->thread_count++;
        else
            pool->thread_limit = pool->thread_count;
    }
}

static void on_mailbox_ready(evutil_socket_t descriptor, short what, void *context)
{
    (void)descriptor;
    (void)what;
    mailbox_run(context);
}

bool io_pool_open(struct io_pool *pool, struct event_base *events, unsigned thread_limit, struct error *error)
{
    *pool = (struct io_pool){events, NULL, thread_limit, 1, NEW_ARRAY(struct io_thread, thread_limit)};
    struct io_thread *own = io_pool_loop_thread(pool);
    own->pool = pool;
    if (!mailbox_open(&own->mailbox, error)) {
        free(pool->threads);
        return false;
    }
    pool->mailbox_event =
        event_new(events, own->mailbox.wake_descriptor, EV_READ | EV_PERSIST | EV_ET, on_mailbox_ready, &own->mailbox);
    event_add(pool->mailbox_event, NULL);
    return true;
}

void io_pool_close(struct io_pool *pool)
{
    struct io_thread *end = pool->threads + pool->thread_count;
    // All are joined first, since one may still be signalling another's mailbox.
    for (struct io_thread *thread = pool->threads + 1; thread < end; thread++) {
        mailbox_post(&thread->mailbox, &thread->stop);
        pthread_join(thread->id, NULL);
        close(thread->epoll_descriptor);
    }
    event_free(pool->mailbox_event);
    for (struct io_thread *thread = pool->threads; thread < end; thread++) {
        mailbox_close(&thread->mailbox);
        block_release(thread->plain.block);
        block_release(thread->sealed.block);
    }
    free(pool->threads);
}

int64_t io_pool_thread_time_ns(const struct io_pool *pool, unsigned index)
{
    clockid_t clock;
    struct timespec time = {0};
    if (pthread_getcpuclockid(index ? pool->threads[index].id : pthread_self(), &clock) == 0)
        clock_gettime(clock, &time);
    return time.tv_sec * NS_PER_S + time.tv_nsec;
}

void io_pool_read_into(struct io_pool *pool, struct block_pool *host_pool)
{
    for (unsigned i = 0; i < pool->thread_limit; i++)
        pool->threads[i].plain.pool = host_pool;
}
