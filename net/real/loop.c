#include "net/real/loop.h"

#include "base/machine.h"
#include "net/real/workers.h"

#include <event2/event.h>
#include <stdlib.h>
#include <unistd.h>

#define READ_MIN_BYTES (32 * KIB)
// A chain of ready tasks must not keep the sockets waiting.
#define TASKS_PER_TURN 4096
// Left for files, the device and the C library.
#define SPARE_DESCRIPTORS 64
#define DESCRIPTORS_MAX 16384

static void on_alarm(evutil_socket_t descriptor, short what, void *context)
{
    (void)descriptor;
    (void)what;
    ((struct loop *)context)->alarm_ns = NEVER_NS;
}

struct loop *loop_create(struct device *device, unsigned io_threads, struct error *error)
{
    if (!io_threads_check(io_threads, error))
        return NULL;
    struct event_config *config = event_config_new();
    if (config)
        event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_NO_CACHE_TIME);
    struct event_base *events = config ? event_base_new_with_config(config) : NULL;
    if (config)
        event_config_free(config);
    if (!events) {
        error_set(error, "libevent cannot create an event loop");
        return NULL;
    }
    struct workers *workers = workers_create(events, device, error);
    if (!workers) {
        event_base_free(events);
        return NULL;
    }
    struct loop *loop = NEW(struct loop);
    hub_init(&loop->hub, machine_monotonic_ns);
    loop->events = events;
    loop->alarm = evtimer_new(events, on_alarm, loop);
    loop->alarm_ns = NEVER_NS;
    loop->workers = workers;
    loop->device_lanes = device ? device->lanes : 1;
    loop->io_thread_count = io_threads_resolve(io_threads);
    list_init(&loop->flushes);
    list_init(&loop->idle_connections);
    size_t allowed = (size_t)sysconf(_SC_OPEN_MAX);
    loop->descriptor_limit = MIN(allowed - MIN(allowed / 2, SPARE_DESCRIPTORS), DESCRIPTORS_MAX);
    return loop;
}

void loop_destroy(struct loop *loop)
{
    workers_destroy(loop->workers);
    event_free(loop->alarm);
    event_base_free(loop->events);
    block_release(loop->read_block);
    hub_free(&loop->hub);
    free(loop);
}

void loop_flush_later(struct loop *loop, struct task *task)
{
    if (list_is_linked(&task->ready))
        return;
    agenda_cancel(&loop->hub.agenda, task);
    list_append(&loop->flushes, &task->ready);
}

// A flush that asks for another gets it in the next turn.
static void run_flushes(struct loop *loop)
{
    struct task end = {0};
    list_append(&loop->flushes, &end.ready);
    for (struct task *task; (task = LIST_POP(&loop->flushes, struct task, ready)) != &end;)
        task->run(task);
}

static void run_tasks(struct loop *loop)
{
    int64_t now_ns = agenda_now_ns(&loop->hub.agenda);
    for (int i = 0; i < TASKS_PER_TURN && agenda_step(&loop->hub.agenda, now_ns); i++)
        continue;
}

static void wait_for_events(struct loop *loop)
{
    int64_t next_ns = agenda_next_ns(&loop->hub.agenda), delay_ns = next_ns - agenda_now_ns(&loop->hub.agenda);
    if (delay_ns <= 0 || !list_is_empty(&loop->flushes)) {
        event_base_loop(loop->events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
        return;
    }
    // An alarm that rings early costs one idle turn, which is less than moving it for every call.
    if (next_ns < loop->alarm_ns) {
        struct timeval delay = {delay_ns / NS_PER_S, delay_ns % NS_PER_S / NS_PER_US};
        evtimer_add(loop->alarm, &delay);
        loop->alarm_ns = next_ns;
    }
    event_base_loop(loop->events, EVLOOP_ONCE);
}

void loop_run(struct loop *loop)
{
    for (;;) {
        run_tasks(loop);
        run_flushes(loop);
        run_tasks(loop); // those that the writes completed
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

struct slice loop_read_space(struct loop *loop)
{
    if (loop->read_block && block_is_exclusive(loop->read_block))
        loop->read_offset = 0;
    if (!loop->read_block || READ_BLOCK_BYTES - loop->read_offset < READ_MIN_BYTES) {
        block_release(loop->read_block);
        loop->read_block = block_allocate(READ_BLOCK_BYTES);
        loop->read_offset = 0;
    }
    return (struct slice){loop->read_block, loop->read_offset, READ_BLOCK_BYTES - loop->read_offset};
}

void loop_commit_read(struct loop *loop, struct slice *space, size_t size)
{
    space->size = size;
    loop->read_offset += size;
}
