#include "net/core/peer.h"

#include "net/core/channel.h"
#include "net/core/operation.h"

#include <stdlib.h>

struct timer {
    struct operation operation;
    timer_fn *done;
    void *context;
};

void thread_context_init(struct thread_context *thread_context, int64_t (*read_clock_ns)(void))
{
    *thread_context = (struct thread_context){0};
    scheduler_init(&thread_context->scheduler, read_clock_ns);
}

void thread_context_free(struct thread_context *thread_context)
{
    scheduler_free(&thread_context->scheduler);
    handles_free(&thread_context->handles);
}

int64_t world_now_ns(struct world *world)
{
    return scheduler_now_ns(&peer_of(world)->thread_context->scheduler);
}

double world_unix_time_s(struct world *world)
{
    return peer_of(world)->backend->unix_time_s(peer_of(world));
}

struct random world_random(struct world *world, const char *purpose)
{
    return random_stream(peer_of(world)->seed, purpose, 0);
}

static void complete_timer(struct task *task)
{
    struct timer *timer = CONTAINER_OF(task, struct timer, operation.task);
    if (operation_park(&timer->operation))
        return;
    operation_end(&timer->operation);
    timer->done(timer->context, timer->operation.failure);
    free(timer);
}

handle world_after(struct world *world, int64_t delay_ns, timer_fn *done, void *context)
{
    struct peer *peer = peer_of(world);
    struct timer *timer = allocate(sizeof *timer);
    *timer = (struct timer){.done = done, .context = context};
    operation_begin(&timer->operation, peer, OPERATION_TIMER, complete_timer);
    if (delay_ns <= 0)
        operation_wake(&timer->operation);
    else if (!timer->operation.failure)
        scheduler_at(&peer->thread_context->scheduler, &timer->operation.task,
                     time_after(timer->operation.started_ns, delay_ns));
    return timer->operation.id;
}

static void complete_job(struct task *task)
{
    struct job_operation *job = CONTAINER_OF(task, struct job_operation, operation.task);
    if (operation_park(&job->operation))
        return;
    operation_report(&job->operation, (struct activity){.name = job->job->name});
    operation_end(&job->operation);
    job->job->done(job->job, job->operation.failure);
    free(job);
}

void world_compute(struct world *world, struct job *job)
{
    struct job_operation *started = NEW(struct job_operation);
    started->job = job;
    operation_begin(&started->operation, peer_of(world), OPERATION_JOB, complete_job);
    if (!started->operation.failure)
        peer_of(world)->backend->submit(started);
}

void job_finished(struct job_operation *job)
{
    operation_wake(&job->operation);
}

static void abort_operation(struct operation *operation, enum failure failure)
{
    if (operation->kind == OPERATION_CHANNEL) {
        channel_fail(CONTAINER_OF(operation, struct channel, operation), failure, NULL);
        return;
    }
    if (operation->failure && failure != FAILURE_STOPPED)
        return;
    operation->failure = failure;
    // A running job cannot be interrupted: it completes when its thread has finished with it.
    if (operation->kind == OPERATION_TIMER ||
        operation->peer->backend->withdraw(CONTAINER_OF(operation, struct job_operation, operation)))
        operation_wake(operation);
}

void world_cancel(struct world *world, handle id)
{
    struct operation *operation = operation_find(world, id);
    if (operation)
        abort_operation(operation, FAILURE_CANCELLED);
}

bool world_is_pending(struct world *world, handle id)
{
    const struct operation *operation = operation_find(world, id);
    return operation && !operation->failure;
}

const struct handler *peer_find_handler(const struct peer *peer, struct span name)
{
    for (size_t i = 0; i < peer->handlers.count; i++) {
        const struct handler *handler = &peer->handlers.items[i];
        if ((const uint8_t *)handler->name == name.data || span_equal(span_of_text(handler->name), name))
            return handler;
    }
    return NULL;
}

void world_serve(struct world *world, const char *name, enum handler_kind kind, handler_fn *run, void *context)
{
    struct peer *peer = peer_of(world);
    const struct handler *old = peer_find_handler(peer, span_of_text(name));
    if (old)
        peer->handlers.items[old - peer->handlers.items] = peer->handlers.items[--peer->handlers.count];
    if (run && !peer->stopping)
        *ARRAY_APPEND(peer->handlers) = (struct handler){name, kind, run, context};
}

struct span world_address_hint(struct world *world, const struct peer_id *other)
{
    return peer_of(world)->backend->address_hint(peer_of(world), other);
}

void world_learn_address(struct world *world, const struct peer_id *other, struct span hint)
{
    peer_of(world)->backend->learn_address(peer_of(world), other, hint);
}

struct link_stats world_link_stats(struct world *world, const struct peer_id *other)
{
    struct link_stats stats = peer_of(world)->backend->link_stats(peer_of(world), other);
    if (stats.round_trip_ns == 0)
        stats.round_trip_ns = world_typical_round_trip_ns(world);
    return stats;
}

int64_t world_typical_round_trip_ns(struct world *world)
{
    return round_trips_median_ns(&peer_of(world)->round_trips);
}

uint32_t world_accepted_connections(struct world *world)
{
    return peer_of(world)->accepted_connections;
}

static void finish_stopping(struct task *task)
{
    struct peer *peer = CONTAINER_OF(task, struct peer, stop_task);
    if (!list_is_empty(&peer->operations))
        return;
    free(peer->handlers.items);
    peer->handlers.items = NULL;
    peer->stopped(peer->stopped_context);
}

void peer_init(struct peer *peer, struct thread_context *thread_context, const struct world_backend *backend,
               uint64_t seed)
{
    *peer = (struct peer){
        .thread_context = thread_context,
        .backend = backend,
        .seed = seed,
        .stop_task.run = finish_stopping,
    };
    list_init(&peer->operations);
    list_init(&peer->parked);
}

void peer_pause(struct peer *peer, bool paused)
{
    peer->paused = paused;
    for (struct task *task; !paused && (task = LIST_POP(&peer->parked, struct task, ready));)
        scheduler_soon(&peer->thread_context->scheduler, task);
}

void peer_stop(struct peer *peer, stopped_fn *stopped, void *context)
{
    peer->stopping = true;
    peer->stopped = stopped;
    peer->stopped_context = context;
    peer->handlers.count = 0;
    peer_pause(peer, false);
    LIST_EACH (operation, &peer->operations, struct operation, link)
        abort_operation(operation, FAILURE_STOPPED);
    scheduler_soon(&peer->thread_context->scheduler, &peer->stop_task);
}
