#include "base/scheduler.h"

#define NEAR_NS 1000000000

void agenda_init(struct agenda *agenda, int64_t (*read_clock_ns)(void))
{
    *agenda = (struct agenda){.read_clock_ns = read_clock_ns};
    list_init(&agenda->ready);
}

void agenda_free(struct agenda *agenda)
{
    heap_free(&agenda->near);
    heap_free(&agenda->far);
}

static void leave_heap(struct agenda *agenda, struct task *task)
{
    size_t position = task->timed.position;
    if (position == 0)
        return;
    bool is_near =
        position <= agenda->near.entries.count && agenda->near.entries.items[position - 1].node == &task->timed;
    heap_remove(is_near ? &agenda->near : &agenda->far, &task->timed);
}

// Of two tasks with one time, the one in `far` was scheduled earlier.
static const struct heap_entry *earliest(const struct agenda *agenda)
{
    const struct heap_entry *near = heap_first(&agenda->near), *far = heap_first(&agenda->far);
    return !far || (near && near->key < far->key) ? near : far;
}

void agenda_soon(struct agenda *agenda, struct task *task)
{
    leave_heap(agenda, task);
    if (!list_is_linked(&task->ready))
        list_append(&agenda->ready, &task->ready);
}

void agenda_at(struct agenda *agenda, struct task *task, int64_t time_ns)
{
    list_remove(&task->ready);
    leave_heap(agenda, task);
    if (time_ns != NEVER_NS)
        heap_set(time_ns - agenda->now_ns < NEAR_NS ? &agenda->near : &agenda->far, &task->timed, time_ns);
}

void agenda_cancel(struct agenda *agenda, struct task *task)
{
    agenda_at(agenda, task, NEVER_NS);
}

bool agenda_step(struct agenda *agenda, int64_t until_ns)
{
    struct task *task = LIST_POP(&agenda->ready, struct task, ready);
    if (!task) {
        const struct heap_entry *first = earliest(agenda);
        if (!first || first->key > until_ns)
            return false;
        agenda->now_ns = MAX(agenda->now_ns, first->key);
        task = CONTAINER_OF(first->node, struct task, timed);
        leave_heap(agenda, task);
        // The first's children are the candidates for the turn after the next.
        for (size_t i = 0; i < MIN(agenda->near.entries.count, 5); i++)
            prefetch(agenda->near.entries.items[i].node, CACHE_LINE_BYTES);
    }
    task->run(task);
    return true;
}

int64_t agenda_next_ns(const struct agenda *agenda)
{
    if (!list_is_empty(&agenda->ready))
        return agenda->now_ns;
    const struct heap_entry *first = earliest(agenda);
    return first ? first->key : NEVER_NS;
}
