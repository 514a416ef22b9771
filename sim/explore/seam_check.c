#include "sim/explore/seam_check.h"

#include "base/arena.h"
#include "net/world.h"
#include "sim/explore/invariants.h"

// One operation. It is kept until the run ends, so that a second completion can be detected.
struct watched {
    const char *name;
    bool is_complete;
    union {
        timer_fn *on_time;
        reply_fn *on_reply;
        const struct stream_events *events;
    };
    void *context;
};

struct watched_job {
    struct job job;
    struct watched watched;
};

static struct {
    bool is_on;
    struct arena arena;
    size_t pending;
    bool is_in_call;
} seam;

// With --wrap=NAME, the linker sends every call of NAME to __wrap_NAME, and __real_NAME to the function itself.
#define INTERCEPT(name)                                                                                                \
    __typeof__(name) checked_##name __asm__("__wrap_" #name);                                                          \
    __typeof__(name) plain_##name __asm__("__real_" #name)

INTERCEPT(world_after);
INTERCEPT(world_cancel);
INTERCEPT(world_call);
INTERCEPT(world_open);
INTERCEPT(world_accept);
INTERCEPT(world_compute);

#define IN_CALL(statement) (seam.is_in_call = true, (statement), seam.is_in_call = false)

static struct watched *watch(struct watched watched)
{
    seam.pending++;
    return memcpy(ARENA_ARRAY(&seam.arena, struct watched, 1), &watched, sizeof watched);
}

// Returns false if the operation has already completed, so the callback must not be forwarded.
static bool may_call_back(struct watched *watched, bool completes)
{
    if (watched->is_complete || seam.is_in_call)
        violate(NULL, INVARIANT_COMPLETES_ONCE, "%s was called back %s", watched->name,
                watched->is_complete ? "after it had completed" : "inside a call to the world");
    if (watched->is_complete)
        return false;
    watched->is_complete = completes;
    seam.pending -= completes;
    return true;
}

static void on_time(void *context, enum failure failure)
{
    struct watched *watched = context;
    if (may_call_back(watched, true))
        watched->on_time(watched->context, failure);
}

handle checked_world_after(struct world *world, int64_t delay_ns, timer_fn *done, void *context)
{
    if (!seam.is_on)
        return plain_world_after(world, delay_ns, done, context);
    struct watched *watched = watch((struct watched){"a timer", .on_time = done, .context = context});
    handle timer;
    IN_CALL(timer = plain_world_after(world, delay_ns, on_time, watched));
    return timer;
}

void checked_world_cancel(struct world *world, handle operation)
{
    if (!seam.is_on) {
        plain_world_cancel(world, operation);
        return;
    }
    IN_CALL(plain_world_cancel(world, operation));
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    struct watched *watched = context;
    if (may_call_back(watched, true))
        watched->on_reply(watched->context, outcome, reply);
}

handle checked_world_call(struct world *world, const struct call *call)
{
    if (!seam.is_on)
        return plain_world_call(world, call);
    struct call watched = *call;
    watched.done = on_reply;
    watched.context = watch((struct watched){call->name, .on_reply = call->done, .context = call->context});
    handle operation;
    IN_CALL(operation = plain_world_call(world, &watched));
    return operation;
}

static void on_message(void *context, struct payload *message)
{
    struct watched *watched = context;
    if (may_call_back(watched, false) && watched->events->message)
        watched->events->message(watched->context, message);
}

static void on_ended(void *context)
{
    struct watched *watched = context;
    if (may_call_back(watched, false) && watched->events->ended)
        watched->events->ended(watched->context);
}

static void on_writable(void *context)
{
    struct watched *watched = context;
    if (may_call_back(watched, false) && watched->events->writable)
        watched->events->writable(watched->context);
}

static void on_closed(void *context, struct outcome outcome)
{
    struct watched *watched = context;
    if (may_call_back(watched, true))
        watched->events->closed(watched->context, outcome);
}

static struct stream_reader watch_reader(const char *name, struct stream_reader reader)
{
    static const struct stream_events EVENTS = {on_message, on_ended, on_writable, on_closed};
    reader.context = watch((struct watched){name, .events = reader.events, .context = reader.context});
    reader.events = &EVENTS;
    return reader;
}

handle checked_world_open(struct world *world, const struct peer_id *to, const char *name,
                          const struct stream_reader *reader)
{
    if (!seam.is_on)
        return plain_world_open(world, to, name, reader);
    struct stream_reader watched = watch_reader(name, *reader);
    handle stream;
    IN_CALL(stream = plain_world_open(world, to, name, &watched));
    return stream;
}

void checked_world_accept(struct world *world, handle stream, const struct stream_reader *reader)
{
    if (!seam.is_on) {
        plain_world_accept(world, stream, reader);
        return;
    }
    struct stream_reader watched = watch_reader("a stream that came in", *reader);
    IN_CALL(plain_world_accept(world, stream, &watched));
}

static void run_job(struct job *job, struct device_queue *queue)
{
    struct job *plain = CONTAINER_OF(job, struct watched_job, job)->watched.context;
    plain->run(plain, queue);
}

static void on_job_done(struct job *job, enum failure failure)
{
    struct watched *watched = &CONTAINER_OF(job, struct watched_job, job)->watched;
    struct job *plain = watched->context;
    if (may_call_back(watched, true))
        plain->done(plain, failure);
}

void checked_world_compute(struct world *world, struct job *job)
{
    if (!seam.is_on) {
        plain_world_compute(world, job);
        return;
    }
    struct watched_job *watched = ARENA_ARRAY(&seam.arena, struct watched_job, 1);
    *watched = (struct watched_job){*job, {"a job", .context = job}};
    watched->job.run = run_job;
    watched->job.done = on_job_done;
    seam.pending++;
    IN_CALL(plain_world_compute(world, &watched->job));
}

void seam_check_begin(void)
{
    seam.is_on = true;
    seam.pending = 0;
}

void seam_check_end(void)
{
    if (seam.pending)
        violate(NULL, INVARIANT_COMPLETES_ONCE, "%zu timers, calls, streams or jobs never completed", seam.pending);
    arena_free(&seam.arena);
    seam.is_on = false;
}
