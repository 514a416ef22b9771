#include "net/real/loop/loop.h"

#include "base/machine.h"
#include "net/real/loop/workers.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/timerfd.h>
#include <unistd.h>

// A chain of ready tasks must not keep the sockets waiting.
#define TASKS_PER_TURN 4096
// These descriptors are left for files, the device and the C library.
#define SPARE_DESCRIPTORS 64
#define DESCRIPTORS_MAX 16384
#define DESCRIPTORS_PER_IO_THREAD 2

static void on_alarm(evutil_socket_t descriptor, short what, void *context)
{
    (void)descriptor;
    (void)what;
    ((struct loop *)context)->alarm_ns = NEVER_NS;
}

// libevent's own timers are 4 ms coarse, and its precise ones cost a system call in every turn. This timer is precise,
// and is set only when the next task has become earlier.
static bool open_alarm(struct loop *loop, struct error *error)
{
    int descriptor = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    if (descriptor < 0)
        return FAIL(error, "cannot create a timer: %s", strerror(errno));
    loop->alarm = event_new(loop->events, descriptor, EV_READ | EV_PERSIST | EV_ET, on_alarm, loop);
    loop->alarm_ns = NEVER_NS;
    event_add(loop->alarm, NULL);
    return true;
}

static bool open_events(struct loop *loop, struct error *error)
{
    struct event_config *config = event_config_new();
    if (config) {
        event_config_set_flag(config,
                              EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_NO_CACHE_TIME | EVENT_BASE_FLAG_IGNORE_ENV);
        event_config_require_features(config, EV_FEATURE_ET);
        loop->events = event_base_new_with_config(config);
        event_config_free(config);
    }
    return loop->events ? open_alarm(loop, error) : FAIL(error, "libevent cannot create an event loop");
}

static void close_events(struct loop *loop)
{
    if (loop->alarm) {
        int descriptor = event_get_fd(loop->alarm);
        event_free(loop->alarm);
        close(descriptor);
    }
    if (loop->events)
        event_base_free(loop->events);
}

// Under a low limit on descriptors, the I/O threads take a quarter of them at most.
static bool open_io(struct loop *loop, struct error *error)
{
    size_t allowed = (size_t)sysconf(_SC_OPEN_MAX), usable = allowed - MIN(allowed / 2, SPARE_DESCRIPTORS);
    size_t other_threads = MIN(loop->io_thread_count - 1, usable / 4 / DESCRIPTORS_PER_IO_THREAD);
    loop->io_thread_count = 1 + (unsigned)other_threads;
    loop->descriptor_limit = MIN(usable - other_threads * DESCRIPTORS_PER_IO_THREAD, DESCRIPTORS_MAX);
    return io_pool_open(&loop->io, loop->events, loop->io_thread_count, error);
}

struct loop *loop_create(struct device *device, unsigned io_threads, struct error *error)
{
    if (!io_threads_check(io_threads, error))
        return NULL;
    struct loop *loop = NEW(struct loop);
    loop->io_thread_count = io_threads_resolve(io_threads);
    if (!open_events(loop, error) || !open_io(loop, error)) {
        close_events(loop);
        free(loop);
        return NULL;
    }
    thread_context_init(&loop->thread_context, machine_monotonic_ns);
    io_balance_init(&loop->balance, &loop->io, &loop->thread_context.scheduler);
    loop->workers = workers_create(&io_pool_loop_thread(&loop->io)->mailbox, device);
    loop->device_queues = device ? device->queues : 1;
    io_pool_read_into(&loop->io, device ? device->host_pool : NULL);
    list_init(&loop->flushes);
    list_init(&loop->idle_connections);
    return loop;
}

void loop_destroy(struct loop *loop)
{
    workers_destroy(loop->workers);
    io_pool_close(&loop->io);
    close_events(loop);
    thread_context_free(&loop->thread_context);
    free(loop);
}

void loop_flush_later(struct loop *loop, struct task *task)
{
    if (list_is_linked(&task->ready))
        return;
    scheduler_cancel(&loop->thread_context.scheduler, task);
    list_append(&loop->flushes, &task->ready);
}

// A flush that is requested during this pass runs in the next turn.
static void run_flushes(struct loop *loop)
{
    struct task end = {0};
    list_append(&loop->flushes, &end.ready);
    for (struct task *task; (task = LIST_POP(&loop->flushes, struct task, ready)) != &end;)
        task->run(task);
}

static void run_tasks(struct loop *loop)
{
    int64_t now_ns = scheduler_now_ns(&loop->thread_context.scheduler);
    for (int i = 0; i < TASKS_PER_TURN && scheduler_step(&loop->thread_context.scheduler, now_ns); i++)
        continue;
}

static void wait_for_events(struct loop *loop)
{
    int64_t next_ns = scheduler_next_ns(&loop->thread_context.scheduler),
            delay_ns = next_ns - scheduler_now_ns(&loop->thread_context.scheduler);
    if (delay_ns <= 0 || !list_is_empty(&loop->flushes)) {
        event_base_loop(loop->events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
        return;
    }
    // A timer that fires early costs one idle turn, which is cheaper than setting it again for every call.
    if (next_ns < loop->alarm_ns) {
        struct itimerspec time = {.it_value = {next_ns / NS_PER_S, next_ns % NS_PER_S}};
        timerfd_settime(event_get_fd(loop->alarm), TFD_TIMER_ABSTIME, &time, NULL);
        loop->alarm_ns = next_ns;
    }
    event_base_loop(loop->events, EVLOOP_ONCE);
}

void loop_run(struct loop *loop)
{
    for (;;) {
        run_tasks(loop);
        run_flushes(loop);
        run_tasks(loop); // the tasks that the writes have made ready
        if (loop->exiting)
            break;
        wait_for_events(loop);
    }
    loop->exiting = false;
}

void loop_exit(struct loop *loop)
{
    loop->exiting = true;
}
