#include "net/real/loop/workers.h"

#include "base/machine.h"
#include "base/thread.h"
#include "net/real/loop/mailbox.h"

#include <stdlib.h>

struct job_pool {
    struct workers *workers;
    struct device *device; // NULL for the host's pool
    struct list waiting;
    pthread_cond_t has_work;
    ARRAY(pthread_t) threads;
    size_t thread_limit, unfinished_jobs;
};

struct workers {
    pthread_mutex_t lock; // guards the lists and counts here and in both pools
    struct job_pool host, device;
    struct list finished;
    bool closing;
    struct mailbox *mailbox;
    struct task hand_over;
};

static void *work(void *context)
{
    struct job_pool *job_pool = context;
    struct workers *workers = job_pool->workers;
    struct device_queue *queue = job_pool->device ? device_queue_open(job_pool->device) : NULL;
    pthread_mutex_lock(&workers->lock);
    while (!workers->closing) {
        struct job_operation *job = LIST_POP(&job_pool->waiting, struct job_operation, queued);
        if (!job) {
            pthread_cond_wait(&job_pool->has_work, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        job->job->run(job->job, queue);
        pthread_mutex_lock(&workers->lock);
        job_pool->unfinished_jobs--;
        list_append(&workers->finished, &job->queued);
        pthread_mutex_unlock(&workers->lock); // before the post, because the woken thread takes this lock first
        mailbox_post(workers->mailbox, &workers->hand_over);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    if (queue)
        device_queue_close(queue);
    return NULL;
}

// The caller holds the lock.
static void hand_over_finished(struct workers *workers)
{
    for (struct job_operation *job; (job = LIST_POP(&workers->finished, struct job_operation, queued));)
        job_finished(job);
}

static void on_finished(struct task *task)
{
    struct workers *workers = CONTAINER_OF(task, struct workers, hand_over);
    pthread_mutex_lock(&workers->lock);
    hand_over_finished(workers);
    pthread_mutex_unlock(&workers->lock);
}

static void job_pool_init(struct job_pool *job_pool, struct workers *workers, struct device *device,
                          size_t thread_limit)
{
    *job_pool = (struct job_pool){.workers = workers, .device = device, .thread_limit = thread_limit};
    list_init(&job_pool->waiting);
    pthread_cond_init(&job_pool->has_work, NULL);
}

struct workers *workers_create(struct mailbox *mailbox, struct device *device)
{
    struct workers *workers = NEW(struct workers);
    pthread_mutex_init(&workers->lock, NULL);
    list_init(&workers->finished);
    job_pool_init(&workers->host, workers, NULL, MAX(machine_cores(), 2));
    job_pool_init(&workers->device, workers, device, device ? device->queues : 1);
    workers->mailbox = mailbox;
    workers->hand_over.run = on_finished;
    return workers;
}

void workers_take_device(struct workers *workers, struct device *device)
{
    if (workers->device.device) // the device's threads may be reading this field
        return;
    workers->device.device = device;
    workers->device.thread_limit = device->queues;
}

static void job_pool_join(struct job_pool *job_pool)
{
    pthread_cond_broadcast(&job_pool->has_work);
    for (size_t i = 0; i < job_pool->threads.count; i++)
        pthread_join(job_pool->threads.items[i], NULL);
    free(job_pool->threads.items);
    pthread_cond_destroy(&job_pool->has_work);
}

void workers_destroy(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    job_pool_join(&workers->host);
    job_pool_join(&workers->device);
    mailbox_withdraw(workers->mailbox, &workers->hand_over);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

static struct job_pool *job_pool_for(struct workers *workers, const struct job_operation *job)
{
    return job->job->on_device ? &workers->device : &workers->host;
}

// A container may allow no more threads. The pool then makes do with the threads that it has.
static void try_to_grow(struct job_pool *job_pool)
{
    pthread_t thread;
    struct error ignored;
    if (job_pool->threads.count < job_pool->thread_limit &&
        thread_try_start(&thread, job_pool->device ? "apiary-device" : "apiary-job", work, job_pool, &ignored))
        *ARRAY_APPEND(job_pool->threads) = thread;
}

static void run_on_this_thread(struct device *device, struct job_operation *job)
{
    struct device_queue *queue = device ? device_queue_open(device) : NULL;
    job->job->run(job->job, queue);
    if (queue)
        device_queue_close(queue);
    job_finished(job);
}

void workers_submit(struct workers *workers, struct job_operation *job)
{
    struct job_pool *job_pool = job_pool_for(workers, job);
    if (job_pool->threads.count == 0)
        try_to_grow(job_pool);
    if (job_pool->threads.count == 0) {
        run_on_this_thread(job_pool->device, job);
        return;
    }
    pthread_mutex_lock(&workers->lock);
    list_append(&job_pool->waiting, &job->queued);
    bool short_of_threads = ++job_pool->unfinished_jobs > job_pool->threads.count;
    pthread_mutex_unlock(&workers->lock);
    if (short_of_threads)
        try_to_grow(job_pool);
    pthread_cond_signal(&job_pool->has_work);
}

bool workers_withdraw(struct workers *workers, struct job_operation *job)
{
    pthread_mutex_lock(&workers->lock);
    hand_over_finished(workers); // after this, a job that is in a list must be waiting
    bool waiting = list_is_linked(&job->queued);
    list_remove(&job->queued);
    job_pool_for(workers, job)->unfinished_jobs -= waiting;
    pthread_mutex_unlock(&workers->lock);
    return waiting;
}
