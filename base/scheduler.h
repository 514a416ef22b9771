// The event queue of one thread: the tasks that it has to run, and when. The simulator jumps from one task's time to
// the next, and the real event loop sleeps in between.
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "base/units.h"

struct task;
typedef void task_fn(struct task *task);

// A task is embedded in its owner. It is scheduled at most once at a time, and is unscheduled before `run` is called.
struct task {
    task_fn *run;
    struct heap_node timed;
    struct list ready;
};

// A task goes into one of three heaps, by how far ahead it is scheduled. The nearer ones are busier and have fewer
// tasks, so they stay shallow. Timeouts are many, and most never run.
enum horizon {
    HORIZON_IMMINENT,
    HORIZON_NEAR,
    HORIZON_FAR,
    HORIZON_COUNT
};

struct scheduler {
    struct heap timed[HORIZON_COUNT];
    struct list ready;
    int64_t now_ns;
    int64_t (*read_clock_ns)(void); // NULL where time is simulated
};

void scheduler_init(struct scheduler *scheduler, int64_t (*read_clock_ns)(void));
void scheduler_free(struct scheduler *scheduler);

// Runs the task after those that are ready already. A task that is ready keeps its place.
void scheduler_soon(struct scheduler *scheduler, struct task *task);
// Schedules or reschedules. Tasks of one time run in the order in which they were scheduled.
void scheduler_at(struct scheduler *scheduler, struct task *task, int64_t time_ns);
void scheduler_cancel(struct scheduler *scheduler, struct task *task);

// Runs the oldest ready task, else the earliest one due by `until_ns`. Returns false if there was none.
bool scheduler_step(struct scheduler *scheduler, int64_t until_ns);
// Returns when the next task is due: now if one is ready, NEVER_NS if there is none.
int64_t scheduler_next_ns(const struct scheduler *scheduler);

static inline int64_t scheduler_now_ns(struct scheduler *scheduler)
{
    if (scheduler->read_clock_ns)
        scheduler->now_ns = scheduler->read_clock_ns();
    return scheduler->now_ns;
}

// Saturates, so that a delay of NEVER_NS stays never.
static inline int64_t time_after(int64_t time_ns, int64_t delay_ns)
{
    return delay_ns > NEVER_NS - time_ns ? NEVER_NS : time_ns + delay_ns;
}

static inline void scheduler_after(struct scheduler *scheduler, struct task *task, int64_t delay_ns)
{
    scheduler_at(scheduler, task, time_after(scheduler_now_ns(scheduler), delay_ns));
}

static inline bool task_is_scheduled(const struct task *task)
{
    return task->timed.position || list_is_linked(&task->ready);
}
