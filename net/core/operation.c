#include "net/core/operation.h"

void operation_begin(struct operation *operation, struct peer *peer, enum operation_kind kind, task_fn *run)
{
    operation->task.run = run;
    operation->peer = peer;
    operation->kind = kind;
    operation->id = handles_add(&peer->thread_context->handles, operation);
    operation->started_ns = scheduler_now_ns(&peer->thread_context->scheduler);
    list_append(&peer->operations, &operation->link);
    if (peer->stopping) {
        operation->failure = FAILURE_STOPPED;
        operation_wake(operation);
    }
}

bool operation_park(struct operation *operation)
{
    if (operation->peer->paused)
        list_append(&operation->peer->parked, &operation->task.ready);
    return operation->peer->paused;
}

void operation_end(struct operation *operation)
{
    struct peer *peer = operation->peer;
    scheduler_cancel(&peer->thread_context->scheduler, &operation->task);
    handles_remove(&peer->thread_context->handles, operation->id);
    list_remove(&operation->link);
    if (peer->stopping)
        scheduler_soon(&peer->thread_context->scheduler, &peer->stop_task);
}

struct operation *operation_find(struct world *world, handle id)
{
    struct operation *operation = handles_get(&peer_of(world)->thread_context->handles, id);
    return operation && operation->peer == peer_of(world) ? operation : NULL;
}

void operation_report(const struct operation *operation, struct activity activity)
{
    struct thread_context *thread_context = operation->peer->thread_context;
    if (!thread_context->observe)
        return;
    activity.peer_number = operation->peer->number;
    activity.started_ns = operation->started_ns;
    activity.ended_ns = scheduler_now_ns(&thread_context->scheduler);
    activity.failure = operation->failure;
    thread_context->observe(thread_context->observer_context, &activity);
}
