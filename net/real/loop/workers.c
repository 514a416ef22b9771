#include "net/real/loop/workers.h"

#include "base/machine.h"
#include "base/thread.h"
#include "net/real/loop/mailbox.h"

#include <stdlib.h>

struct crew {
    struct workers *workers;
    struct device *device; // NULL for the host's crew
    struct list waiting;
    pthread_cond_t has_work;
    ARRAY(pthread_t) threads;
    size_t thread_limit, unfinished_jobs;
};

struct workers {
    pthread_mutex_t lock; // guards the lists and counts here and in the crews
    struct crew host, device;
    struct list finished;
    bool closing;
    struct mailbox *mailbox;
    struct task hand_over;
};

static void *work(void *context)
{
    struct crew *crew = context;
    struct workers *workers = crew->workers;
    struct lane *lane = crew->device ? lane_open(crew->device) : NULL;
    pthread_mutex_lock(&workers->lock);
    while (!workers->closing) {
        struct job_operation *job = LIST_POP(&crew->waiting, struct job_operation, queued);
        if (!job) {
            pthread_cond_wait(&crew->has_work, &workers->lock);
            continue;
        }
        pthread_mutex_unlock(&workers->lock);
        job->job->run(job->job, lane);
        pthread_mutex_lock(&workers->lock);
        crew->unfinished_jobs--;
        list_append(&workers->finished, &job->queued);
        pthread_mutex_unlock(&workers->lock); // which the woken thread takes first of all
        mailbox_post(workers->mailbox, &workers->hand_over);
        pthread_mutex_lock(&workers->lock);
    }
    pthread_mutex_unlock(&workers->lock);
    if (lane)
        lane_close(lane);
    return NULL;
}

// Under the lock.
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

static void crew_init(struct crew *crew, struct workers *workers, struct device *device, size_t thread_limit)
{
    *crew = (struct crew){.workers = workers, .device = device, .thread_limit = thread_limit};
    list_init(&crew->waiting);
    pthread_cond_init(&crew->has_work, NULL);
}

struct workers *workers_create(struct mailbox *mailbox, struct device *device)
{
    struct workers *workers = NEW(struct workers);
    pthread_mutex_init(&workers->lock, NULL);
    list_init(&workers->finished);
    crew_init(&workers->host, workers, NULL, MAX(machine_cores(), 2));
    crew_init(&workers->device, workers, device, device ? device->lanes : 1);
    workers->mailbox = mailbox;
    workers->hand_over.run = on_finished;
    return workers;
}

void workers_take_device(struct workers *workers, struct device *device)
{
    if (workers->device.device) // its threads may be reading it
        return;
    workers->device.device = device;
    workers->device.thread_limit = device->lanes;
}

static void crew_join(struct crew *crew)
{
    pthread_cond_broadcast(&crew->has_work);
    for (size_t i = 0; i < crew->threads.count; i++)
        pthread_join(crew->threads.items[i], NULL);
    free(crew->threads.items);
    pthread_cond_destroy(&crew->has_work);
}

void workers_destroy(struct workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_mutex_unlock(&workers->lock);
    crew_join(&workers->host);
    crew_join(&workers->device);
    mailbox_withdraw(workers->mailbox, &workers->hand_over);
    pthread_mutex_destroy(&workers->lock);
    free(workers);
}

static struct crew *crew_for(struct workers *workers, const struct job_operation *job)
{
    return job->job->on_device ? &workers->device : &workers->host;
}

// A container may allow no more threads. Then those that there are must do.
static void try_to_grow(struct crew *crew)
{
    pthread_t thread;
    struct error ignored;
    if (crew->threads.count < crew->thread_limit &&
        thread_try_start(&thread, crew->device ? "apiary-lane" : "apiary-job", work, crew, &ignored))
        *ARRAY_APPEND(crew->threads) = thread;
}

static void run_without_crew(struct device *device, struct job_operation *job)
{
    struct lane *lane = device ? lane_open(device) : NULL;
    job->job->run(job->job, lane);
    if (lane)
        lane_close(lane);
    job_finished(job);
}

void workers_submit(struct workers *workers, struct job_operation *job)
{
    struct crew *crew = crew_for(workers, job);
    if (crew->threads.count == 0)
        try_to_grow(crew);
    if (crew->threads.count == 0) {
        run_without_crew(crew->device, job);
        return;
    }
    pthread_mutex_lock(&workers->lock);
    list_append(&crew->waiting, &job->queued);
    bool short_of_threads = ++crew->unfinished_jobs > crew->threads.count;
    pthread_mutex_unlock(&workers->lock);
    if (short_of_threads)
        try_to_grow(crew);
    pthread_cond_signal(&crew->has_work);
}

bool workers_withdraw(struct workers *workers, struct job_operation *job)
{
    pthread_mutex_lock(&workers->lock);
    hand_over_finished(workers); // after which a job in a list is one that waits
    bool waiting = list_is_linked(&job->queued);
    list_remove(&job->queued);
    crew_for(workers, job)->unfinished_jobs -= waiting;
    pthread_mutex_unlock(&workers->lock);
    return waiting;
}
