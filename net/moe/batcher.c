#include "net/moe/batcher.h"

#include "net/marks.h"

#include <stdlib.h>

// How long a queue with fewer than min_batch_rows waits for more. hivemind waits for ever.
#define MIN_BATCH_TIMEOUT_NS NS_PER_S

// From this many rows on, a backward batch's arithmetic costs more than its optimizer step.
#define GATHERED_ROWS_MAX 128

struct batch {
    struct job job;
    struct batched_expert *owner;
    enum work_kind kind;
    ARRAY(struct expert_task *) tasks;
    size_t rows;
    uint64_t number;
    int64_t begun_ns;
    bool succeeded;
    struct error error;
};

static void dispatch(struct batcher *batcher);

void batched_expert_init(struct batched_expert *expert, struct batcher *batcher, size_t index, size_t min_batch_rows,
                         size_t max_batch_rows)
{
    *expert = (struct batched_expert){batcher, NULL, index, min_batch_rows, max_batch_rows};
    for (size_t kind = 0; kind < WORK_KINDS; kind++) {
        expert->queues[kind].owner = expert;
        list_init(&expert->queues[kind].tasks);
    }
}

static enum work_kind kind_of(const struct batch_queue *queue)
{
    return (enum work_kind)(queue - queue->owner->queues);
}

static size_t rows_of(const struct batch_task *task)
{
    return task->read_state ? 0 : task->work.inputs.items[0].shape[0];
}

static struct batch_task *task_at(const struct batch *batch, size_t index)
{
    return CONTAINER_OF(batch->tasks.items[index], struct batch_task, work);
}

static void run_batch(struct job *job, struct device_queue *device_queue)
{
    struct batch *batch = CONTAINER_OF(job, struct batch, job);
    if (batch->kind == WORK_SNAPSHOT)
        batch->succeeded = task_at(batch, 0)->read_state(task_at(batch, 0), device_queue, &batch->error);
    else if (batch->owner->batcher->host)
        batch->succeeded = hosted_run(batch->owner->batcher->host, batch->owner->index, (enum direction)batch->kind,
                                      batch->tasks.items, batch->tasks.count, &batch->error);
    else
        batch->succeeded = expert_run(batch->owner->expert, device_queue, (enum direction)batch->kind,
                                      batch->tasks.items, batch->tasks.count, batch->number, &batch->error);
}

static void await_callers(const struct batch *batch)
{
    struct batched_expert *owner = batch->owner;
    int64_t now_ns = world_now_ns(owner->batcher->world);
    owner->awaited_callers =
        batch->tasks.count + (batch->begun_ns <= owner->awaited_until_ns ? owner->awaited_callers : 0);
    owner->awaited_until_ns = MAX(owner->awaited_until_ns, now_ns + (now_ns - batch->begun_ns));
}

static void on_gathered(void *context, enum failure failure)
{
    struct batched_expert *expert = context;
    expert->gather_timer = 0;
    expert->awaited_callers = failure ? 0 : expert->awaited_callers;
    dispatch(expert->batcher);
}

static bool is_gathering(struct batched_expert *expert)
{
    struct world *world = expert->batcher->world;
    int64_t left_ns = expert->awaited_until_ns - world_now_ns(world);
    if (left_ns <= 0 || expert->awaited_callers == 0 ||
        expert->queues[WORK_BACKWARD].rows >= MIN(GATHERED_ROWS_MAX, expert->max_batch_rows))
        return false;
    if (!expert->gather_timer)
        expert->gather_timer = world_after(world, left_ns, on_gathered, expert);
    return true;
}

static void on_batch_done(struct job *job, enum failure failure)
{
    struct batch *batch = CONTAINER_OF(job, struct batch, job);
    struct batcher *batcher = batch->owner->batcher;
    batch->owner->readers -= batch->kind != WORK_BACKWARD;
    batch->owner->has_writer = false;
    if (--batcher->running == 0)
        batcher->counts.busy_ns += world_now_ns(batcher->world) - batcher->busy_since_ns;
    const char *error = failure ? outcome_of(failure).detail : batch->succeeded ? NULL : batch->error.message;
    if (!error && batch->kind != WORK_SNAPSHOT) {
        batcher->counts.batches[batch->kind]++;
        batcher->counts.rows[batch->kind] += batch->rows;
        batcher->counts.flops += job->flops;
    }
    if (!error && batch->kind == WORK_FORWARD)
        await_callers(batch);
    dispatch(batcher); // first, so that the device does not wait for the replies
    for (size_t i = 0; i < batch->tasks.count; i++)
        task_at(batch, i)->done(task_at(batch, i), error ? error : batch->tasks.items[i]->fault);
    free(batch->tasks.items);
    free(batch);
}

static void on_min_batch_timeout(void *context, enum failure failure)
{
    struct batch_queue *queue = context;
    if (failure == FAILURE_CANCELLED)
        return;
    const struct batch_task *first = LIST_FIRST(&queue->tasks, struct batch_task, in_queue);
    queue->min_batch_timer = 0;
    queue->is_due = first != NULL;
    mark_if(first && !failure, MARK_SMALL_BATCH);
    if (first)
        heap_set(&queue->owner->batcher->queues, &queue->by_arrival, first->arrival);
    dispatch(queue->owner->batcher);
}

// Puts the queue in the batcher's heap if it is ready. If it has too few rows, starts its timer.
static void schedule_queue(struct batch_queue *queue)
{
    struct batcher *batcher = queue->owner->batcher;
    const struct batch_task *first = LIST_FIRST(&queue->tasks, struct batch_task, in_queue);
    if (first && (queue->rows >= queue->owner->min_batch_rows || queue->is_due || first->read_state)) {
        world_cancel(batcher->world, queue->min_batch_timer);
        queue->min_batch_timer = 0;
        heap_set(&batcher->queues, &queue->by_arrival, first->arrival);
    } else if (first && !queue->min_batch_timer) {
        queue->min_batch_timer = world_after(batcher->world, MIN_BATCH_TIMEOUT_NS, on_min_batch_timeout, queue);
    }
}

static void fill(struct batch *batch, struct batch_queue *queue)
{
    struct batcher *batcher = batch->owner->batcher;
    LIST_EACH (task, &queue->tasks, struct batch_task, in_queue) {
        bool wanted = task->read_state || world_is_pending(batcher->world, task->request);
        bool follows = wanted && batch->tasks.count;
        if (follows && (task->read_state || batch->rows + rows_of(task) > batch->owner->max_batch_rows))
            break;
        if (follows && batcher->host && !hosted_can_merge(&batch->tasks.items[0]->inputs, &task->work.inputs))
            continue;
        list_remove(&task->in_queue);
        queue->rows -= rows_of(task);
        if (wanted) {
            *ARRAY_APPEND(batch->tasks) = &task->work;
            batch->rows += rows_of(task);
        } else {
            mark_reached(MARK_CALLER_GONE);
            task->done(task, "the caller has gone");
        }
    }
    queue->is_due = false;
    schedule_queue(queue);
}

static void start_job(void *context, enum failure failure)
{
    (void)failure; // if the peer has stopped, the job fails too
    struct batch *batch = context;
    world_compute(batch->owner->batcher->world, &batch->job);
}

static struct expert_cost cost_of(const struct batch *batch)
{
    const struct batcher *batcher = batch->owner->batcher;
    if (batcher->host)
        return (struct expert_cost){0};
    if (batch->kind == WORK_SNAPSHOT)
        return (struct expert_cost){.traffic_bytes = (double)expert_parameter_bytes(batcher->spec)};
    return expert_cost(batcher->spec, (enum direction)batch->kind, batch->rows, task_positions(batch->tasks.items[0]));
}

static void begin_batch(struct batch_queue *queue)
{
    static const char *const NAMES[] = {"forward", "backward", "snapshot"};
    struct batcher *batcher = queue->owner->batcher;
    struct batch *batch = NEW(struct batch);
    *batch = (struct batch){{run_batch, on_batch_done, NAMES[kind_of(queue)], !batcher->host},
                            queue->owner,
                            kind_of(queue),
                            .number = batcher->batches_begun++,
                            .begun_ns = world_now_ns(batcher->world)};
    fill(batch, queue);
    if (batch->tasks.count == 0) {
        free(batch);
        return;
    }
    struct expert_cost cost = cost_of(batch);
    batch->job.flops = cost.flops;
    batch->job.bytes = cost.traffic_bytes;
    queue->owner->readers += batch->kind != WORK_BACKWARD;
    queue->owner->has_writer = batch->kind == WORK_BACKWARD;
    if (batcher->running++ == 0)
        batcher->busy_since_ns = world_now_ns(batcher->world);
    if (cost.delay_s > 0)
        world_after(batcher->world, to_ns(cost.delay_s), start_job, batch);
    else
        start_job(batch, FAILURE_NONE);
}

// Starts batches while the device has room. Once a queue has been skipped, so are its expert's later queues, which
// could otherwise starve it.
static void dispatch(struct batcher *batcher)
{
    ARRAY(struct batch_queue *) passed_over = {0};
    unsigned room = batcher->host ? batcher->host->batches_at_once : batcher->world->device_queues;
    batcher->rounds++;
    while (batcher->running < room && heap_first(&batcher->queues)) {
        struct batch_queue *queue = CONTAINER_OF(heap_first(&batcher->queues)->node, struct batch_queue, by_arrival);
        struct batched_expert *owner = queue->owner;
        heap_remove(&batcher->queues, &queue->by_arrival);
        if (owner->has_writer || (kind_of(queue) == WORK_BACKWARD && (owner->readers || is_gathering(owner))) ||
            owner->passed_over_in == batcher->rounds) {
            owner->passed_over_in = batcher->rounds;
            mark_reached(MARK_EXPERT_TAKEN);
            *ARRAY_APPEND(passed_over) = queue;
        } else {
            begin_batch(queue);
        }
    }
    for (size_t i = 0; i < passed_over.count; i++)
        schedule_queue(passed_over.items[i]);
    free(passed_over.items);
}

void batcher_submit(struct batched_expert *expert, enum work_kind kind, struct batch_task *task)
{
    struct batch_queue *queue = &expert->queues[kind];
    task->arrival = expert->batcher->arrivals++;
    list_append(&queue->tasks, &task->in_queue);
    queue->rows += rows_of(task);
    expert->awaited_callers -= kind == WORK_BACKWARD && expert->awaited_callers > 0;
    schedule_queue(queue);
    dispatch(expert->batcher);
}

struct batch_counts batcher_counts(const struct batcher *batcher)
{
    struct batch_counts counts = batcher->counts;
    if (batcher->running)
        counts.busy_ns += world_now_ns(batcher->world) - batcher->busy_since_ns;
    return counts;
}

void batcher_free(struct batcher *batcher)
{
    heap_free(&batcher->queues);
}
