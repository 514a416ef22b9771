#include "compute/cuda/cleanup.h"

#include "base/thread.h"

#include <cuda_runtime_api.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

struct cleanup {
    int gpu_index, wake_descriptor;
    pthread_t thread;
    pthread_mutex_t lock; // guards the rest, and the `waits` of the tasks
    pthread_cond_t has_freed;
    struct list tasks; // only the thread removes any
    size_t due_frees, waiting_frees;
    bool is_stopping;
};

static void make_due(struct cleanup *cleanup, struct cleanup_task *task)
{
    cleanup->waiting_frees -= task->waits && task->frees_memory;
    cleanup->due_frees += task->waits && task->frees_memory;
    task->waits = false;
}

// This function and the next are called with the lock held, and release it while they work or wait. This one returns
// false if no task was due.
static bool run_first_due(struct cleanup *cleanup)
{
    LIST_EACH (task, &cleanup->tasks, struct cleanup_task, link) {
        if (task->waits)
            continue;
        bool frees_memory = task->frees_memory;
        list_remove(&task->link);
        pthread_mutex_unlock(&cleanup->lock);
        cudaSetDevice(cleanup->gpu_index);
        task->run(task);
        cudaGetLastError(); // a lost device also fails the next job, which reports it
        pthread_mutex_lock(&cleanup->lock);
        cleanup->due_frees -= frees_memory;
        pthread_cond_broadcast(&cleanup->has_freed);
        return true;
    }
    return false;
}

static void await_descriptors(struct cleanup *cleanup)
{
    ARRAY(struct pollfd) watched = {0};
    *ARRAY_APPEND(watched) = (struct pollfd){cleanup->wake_descriptor, POLLIN};
    LIST_EACH (task, &cleanup->tasks, struct cleanup_task, link)
        *ARRAY_APPEND(watched) = (struct pollfd){task->descriptor, POLLIN};
    pthread_mutex_unlock(&cleanup->lock);
    poll(watched.items, watched.count, -1);
    eventfd_t wakes;
    eventfd_read(cleanup->wake_descriptor, &wakes);
    pthread_mutex_lock(&cleanup->lock);
    size_t next = 1; // tasks that came meanwhile follow those that were watched
    LIST_EACH (task, &cleanup->tasks, struct cleanup_task, link)
        if (next < watched.count && watched.items[next++].revents)
            make_due(cleanup, task);
    free(watched.items);
}

static void *work(void *context)
{
    struct cleanup *cleanup = context;
    pthread_mutex_lock(&cleanup->lock);
    for (;;) {
        if (run_first_due(cleanup))
            continue;
        if (cleanup->is_stopping)
            break;
        await_descriptors(cleanup);
    }
    pthread_mutex_unlock(&cleanup->lock);
    return NULL;
}

static void destroy(struct cleanup *cleanup)
{
    close(cleanup->wake_descriptor);
    pthread_cond_destroy(&cleanup->has_freed);
    pthread_mutex_destroy(&cleanup->lock);
    free(cleanup);
}

struct cleanup *cleanup_start(int gpu_index, struct error *error)
{
    int descriptor = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (descriptor < 0) {
        error_set(error, "cannot create an eventfd: %s", strerror(errno));
        return NULL;
    }
    struct cleanup *cleanup = NEW(struct cleanup);
    *cleanup = (struct cleanup){gpu_index, descriptor};
    pthread_mutex_init(&cleanup->lock, NULL);
    pthread_cond_init(&cleanup->has_freed, NULL);
    list_init(&cleanup->tasks);
    if (thread_try_start(&cleanup->thread, "apiary-cleanup", work, cleanup, error))
        return cleanup;
    destroy(cleanup);
    return NULL;
}

static void unlock_and_wake(struct cleanup *cleanup)
{
    eventfd_write(cleanup->wake_descriptor, 1);
    pthread_mutex_unlock(&cleanup->lock);
}

void cleanup_stop(struct cleanup *cleanup)
{
    pthread_mutex_lock(&cleanup->lock);
    cleanup->is_stopping = true;
    unlock_and_wake(cleanup);
    pthread_join(cleanup->thread, NULL);
    for (struct cleanup_task *task; (task = LIST_POP(&cleanup->tasks, struct cleanup_task, link));)
        task->abandon(task);
    destroy(cleanup);
}

void cleanup_submit(struct cleanup *cleanup, struct cleanup_task *task)
{
    pthread_mutex_lock(&cleanup->lock);
    list_append(&cleanup->tasks, &task->link);
    *(task->waits ? &cleanup->waiting_frees : &cleanup->due_frees) += task->frees_memory;
    unlock_and_wake(cleanup);
}

void cleanup_expedite(struct cleanup *cleanup, struct cleanup_task *task)
{
    pthread_mutex_lock(&cleanup->lock);
    make_due(cleanup, task);
    unlock_and_wake(cleanup);
}

size_t cleanup_await_frees(struct cleanup *cleanup, int timeout_s)
{
    struct timespec deadline;
    clock_gettime(CLOCK_MONOTONIC, &deadline);
    deadline.tv_sec += timeout_s;
    pthread_mutex_lock(&cleanup->lock);
    for (bool is_late = false; cleanup->due_frees || (cleanup->waiting_frees && !is_late);) {
        if (cleanup->due_frees)
            pthread_cond_wait(&cleanup->has_freed, &cleanup->lock);
        else
            is_late = pthread_cond_clockwait(&cleanup->has_freed, &cleanup->lock, CLOCK_MONOTONIC, &deadline) != 0;
    }
    size_t left = cleanup->waiting_frees;
    pthread_mutex_unlock(&cleanup->lock);
    return left;
}
