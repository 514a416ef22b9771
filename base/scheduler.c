#include "base/scheduler.h"

#define NEAR_NS 1000000000

void scheduler_init(struct scheduler *scheduler, int64_t (*read_clock_ns)(void))
{
    *scheduler = (struct scheduler){.read_clock_ns = read_clock_ns};
    list_init(&scheduler->ready);
}

void scheduler_free(struct scheduler *scheduler)
{
    heap_free(&scheduler->near);
    heap_free(&scheduler->far);
}

static void leave_heap(struct scheduler *scheduler, struct task *task)
{
    size_t position = task->timed.position;
    if (position == 0)
        return;
    bool is_near =
        position <= scheduler->near.entries.count && scheduler->near.entries.items[position - 1].node == &task->timed;
    heap_remove(is_near ? &scheduler->near : &scheduler->far, &task->timed);
}

// Of two tasks with one time, the one in `far` was scheduled earlier.
static const struct heap_entry *earliest(const struct scheduler *scheduler)
{
    const struct heap_entry *near = heap_first(&scheduler->near), *far = heap_first(&scheduler->far);
    return !far || (near && near->key < far->key) ? near : far;
}

void scheduler_soon(struct scheduler *scheduler, struct task *task)
{
    leave_heap(scheduler, task);
    if (!list_is_linked(&task->ready))
        list_append(&scheduler->ready, &task->ready);
}

void scheduler_at(struct scheduler *scheduler, struct task *task, int64_t time_ns)
{
    list_remove(&task->ready);
    leave_heap(scheduler, task);
    if (time_ns != NEVER_NS)
        heap_set(time_ns - scheduler->now_ns < NEAR_NS ? &scheduler->near : &scheduler->far, &task->timed, time_ns);
}

void scheduler_cancel(struct scheduler *scheduler, struct task *task)
{
    scheduler_at(scheduler, task, NEVER_NS);
}

bool scheduler_step(struct scheduler *scheduler, int64_t until_ns)
{
    struct task *task = LIST_POP(&scheduler->ready, struct task, ready);
    if (!task) {
        const struct heap_entry *first = earliest(scheduler);
        if (!first || first->key > until_ns)
            return false;
        scheduler->now_ns = MAX(scheduler->now_ns, first->key);
        task = CONTAINER_OF(first->node, struct task, timed);
        leave_heap(scheduler, task);
        // Prefetch the heap's new root and its children, which are the candidates for the next two timed tasks.
        for (size_t i = 0; i < MIN(scheduler->near.entries.count, 5); i++)
            prefetch(scheduler->near.entries.items[i].node, CACHE_LINE_BYTES);
    }
    task->run(task);
    return true;
}

int64_t scheduler_next_ns(const struct scheduler *scheduler)
{
    if (!list_is_empty(&scheduler->ready))
        return scheduler->now_ns;
    const struct heap_entry *first = earliest(scheduler);
    return first ? first->key : NEVER_NS;
}
