#include "base/scheduler.h"

#define IMMINENT_NS (100 * NS_PER_US)
#define NEAR_NS NS_PER_S

void scheduler_init(struct scheduler *scheduler, int64_t (*read_clock_ns)(void))
{
    *scheduler = (struct scheduler){.read_clock_ns = read_clock_ns};
    list_init(&scheduler->ready);
}

void scheduler_free(struct scheduler *scheduler)
{
    for (enum horizon horizon = 0; horizon < HORIZON_COUNT; horizon++)
        heap_free(&scheduler->timed[horizon]);
}

// Returns NULL if the task is in none.
static struct heap *heap_of(struct scheduler *scheduler, const struct task *task)
{
    size_t position = task->timed.position;
    if (position == 0)
        return NULL;
    struct heap *heap = scheduler->timed;
    while (heap < &scheduler->timed[HORIZON_FAR] &&
           (position > heap->entries.count || heap->entries.items[position - 1].node != &task->timed))
        heap++;
    return heap;
}

static struct heap *heap_for(struct scheduler *scheduler, int64_t time_ns)
{
    int64_t delay_ns = time_ns - scheduler->now_ns;
    return time_ns == NEVER_NS ? NULL : &scheduler->timed[(delay_ns >= IMMINENT_NS) + (delay_ns >= NEAR_NS)];
}

// Of two tasks with one time, the one in the farther heap was scheduled earlier. Returns HORIZON_COUNT without any
// task.
static enum horizon earliest(const struct scheduler *scheduler)
{
    enum horizon found = HORIZON_COUNT;
    int64_t time_ns = NEVER_NS;
    for (enum horizon horizon = 0; horizon < HORIZON_COUNT; horizon++) {
        const struct heap_entry *first = heap_first(&scheduler->timed[horizon]);
        if (first && first->key <= time_ns) {
            found = horizon;
            time_ns = first->key;
        }
    }
    return found;
}

void scheduler_soon(struct scheduler *scheduler, struct task *task)
{
    if (task->timed.position)
        heap_remove(heap_of(scheduler, task), &task->timed);
    if (!list_is_linked(&task->ready))
        list_append(&scheduler->ready, &task->ready);
}

void scheduler_at(struct scheduler *scheduler, struct task *task, int64_t time_ns)
{
    list_remove(&task->ready);
    struct heap *from = heap_of(scheduler, task), *to = heap_for(scheduler, time_ns);
    if (from && from != to)
        heap_remove(from, &task->timed);
    if (to)
        heap_set(to, &task->timed, time_ns);
}

void scheduler_cancel(struct scheduler *scheduler, struct task *task)
{
    scheduler_at(scheduler, task, NEVER_NS);
}

bool scheduler_step(struct scheduler *scheduler, int64_t until_ns)
{
    struct task *task = LIST_POP(&scheduler->ready, struct task, ready);
    if (!task) {
        enum horizon horizon = earliest(scheduler);
        struct heap *heap = &scheduler->timed[horizon];
        if (horizon == HORIZON_COUNT || heap_first(heap)->key > until_ns)
            return false;
        const struct heap_entry *first = heap_first(heap);
        scheduler->now_ns = MAX(scheduler->now_ns, first->key);
        task = CONTAINER_OF(first->node, struct task, timed);
        heap_remove(heap, &task->timed);
        for (size_t i = 0; i < heap_front_count(heap); i++)
            prefetch(CONTAINER_OF(heap->entries.items[i].node, struct task, timed), 2 * CACHE_LINE_BYTES);
    }
    task->run(task);
    return true;
}

int64_t scheduler_next_ns(const struct scheduler *scheduler)
{
    if (!list_is_empty(&scheduler->ready))
        return scheduler->now_ns;
    enum horizon horizon = earliest(scheduler);
    return horizon == HORIZON_COUNT ? NEVER_NS : heap_first(&scheduler->timed[horizon])->key;
}
