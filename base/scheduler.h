// What one thread has to do, and when. The simulator jumps from each time to the next; the real loop sleeps between.
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "base/units.h"

struct task;
typedef void task_fn(struct task *task);

// Embedded in its owner. A task is on the agenda once at most, and is off it when `run` is called.
struct task {
    task_fn *run;
    struct heap_node timed;
    struct list ready;
};

struct agenda {
    // Timeouts and other distant tasks are many, and most never run. Kept apart, they do not deepen the busy heap.
    struct heap near, far;
    struct list ready;
    int64_t now_ns;
    int64_t (*read_clock_ns)(void); // NULL where time is simulated
};

void agenda_init(struct agenda *agenda, int64_t (*read_clock_ns)(void));
void agenda_free(struct agenda *agenda);

// Runs the task after those that are ready already. A task that is ready keeps its place.
void agenda_soon(struct agenda *agenda, struct task *task);
// Schedules or reschedules. Tasks of one time run in the order in which they were scheduled.
void agenda_at(struct agenda *agenda, struct task *task, int64_t time_ns);
void agenda_cancel(struct agenda *agenda, struct task *task);

// Runs the oldest ready task, else the earliest one due by `until_ns`. False if there was none.
bool agenda_step(struct agenda *agenda, int64_t until_ns);
// When the next task is due: now if one is ready, NEVER_NS if there is none.
int64_t agenda_next_ns(const struct agenda *agenda);

static inline int64_t agenda_now_ns(struct agenda *agenda)
{
    if (agenda->read_clock_ns)
        agenda->now_ns = agenda->read_clock_ns();
    return agenda->now_ns;
}

// Saturates, so that a delay of NEVER_NS stays never.
static inline int64_t time_after(int64_t time_ns, int64_t delay_ns)
{
    return delay_ns > NEVER_NS - time_ns ? NEVER_NS : time_ns + delay_ns;
}

static inline void agenda_after(struct agenda *agenda, struct task *task, int64_t delay_ns)
{
    agenda_at(agenda, task, time_after(agenda_now_ns(agenda), delay_ns));
}

static inline bool task_is_scheduled(const struct task *task)
{
    return task->timed.position || list_is_linked(&task->ready);
}
