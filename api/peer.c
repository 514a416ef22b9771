#include "api/peer.h"

#include "base/thread.h"
#include "net/real/loop/workers.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

// A function to run on the peer's thread. It lives on the stack of the thread that waits in peer_run.
struct command {
    struct list link;
    void (*function)(void *context);
    void *context;
    bool is_done;
};

void peer_run(apiary_peer *peer, void (*function)(void *context), void *context)
{
    struct command command = {.function = function, .context = context};
    pthread_mutex_lock(&peer->lock);
    list_append(&peer->commands, &command.link);
    eventfd_write(peer->wake_fd, 1);
    while (!command.is_done)
        pthread_cond_wait(&peer->command_done, &peer->lock);
    pthread_mutex_unlock(&peer->lock);
}

static void run_commands(evutil_socket_t descriptor, short what, void *context)
{
    (void)what;
    apiary_peer *peer = context;
    eventfd_t count;
    eventfd_read(descriptor, &count);
    pthread_mutex_lock(&peer->lock);
    for (struct command *command; (command = LIST_POP(&peer->commands, struct command, link));) {
        command->function(command->context);
        command->is_done = true;
    }
    pthread_cond_broadcast(&peer->command_done);
    pthread_mutex_unlock(&peer->lock);
}

static void *run_loop(void *context)
{
    loop_run(context);
    return NULL;
}

static void peer_free(apiary_peer *peer)
{
    if (peer->wake_event)
        event_free(peer->wake_event);
    if (peer->wake_fd >= 0)
        close(peer->wake_fd);
    peer_free_averagers(peer);
    peer_free_dilocos(peer);
    for (struct attachment *each; (each = LIST_POP(&peer->attachments, struct attachment, link));)
        each->destroy(each);
    swarm_peer_close(&peer->self);
    peer_gpu_free(&peer->gpu);
    pthread_mutex_destroy(&peer->lock);
    pthread_cond_destroy(&peer->command_done);
    free(peer);
}

static bool start(apiary_peer *peer, const apiary_peer_options *given, struct error *error)
{
    apiary_peer_options options;
    if (peer->wake_fd < 0)
        return FAIL(error, "cannot create an eventfd: %s", strerror(errno));
    if (!options_read(&options, sizeof options, given, error) ||
        !swarm_peer_open(&peer->self, &options, false, NULL, error))
        return false;
    peer->is_client_by_choice = options.client_mode;
    peer->wake_event = event_new(peer->self.loop->events, peer->wake_fd, EV_READ | EV_PERSIST, run_commands, peer);
    event_add(peer->wake_event, NULL);
    return thread_try_start(&peer->thread, "apiary-io", run_loop, peer->self.loop, error);
}

apiary_peer *apiary_peer_start(const apiary_peer_options *options, apiary_error *error)
{
    apiary_peer *peer = NEW(apiary_peer);
    struct error cause;
    pthread_mutex_init(&peer->lock, NULL);
    pthread_cond_init(&peer->command_done, NULL);
    peer_gpu_init(&peer->gpu);
    list_init(&peer->commands);
    list_init(&peer->averagers);
    list_init(&peer->dilocos);
    list_init(&peer->attachments);
    peer->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    if (start(peer, options, &cause))
        return peer;
    peer_free(peer);
    return error_export(&cause, error);
}

static void stop(void *context)
{
    apiary_peer *peer = context;
    peer_dismiss_owners(peer);
    LIST_EACH (attachment, &peer->attachments, struct attachment, link)
        if (attachment->dismiss)
            attachment->dismiss(attachment);
    swarm_peer_stop(&peer->self);
}

void apiary_peer_stop(apiary_peer *peer)
{
    if (!peer)
        return;
    peer_run(peer, stop, peer);
    pthread_join(peer->thread, NULL);
    peer_free(peer);
}

const char *peer_unready_reason(const apiary_peer *peer)
{
    return peer->has_joined || peer->self.initial.peers.count == 0 ? NULL : "the peer has not joined its swarm yet";
}

void peer_take_device(apiary_peer *peer, struct device *device)
{
    if (!device)
        return;
    workers_take_device(peer->self.loop->workers, device);
    io_pool_read_into(&peer->self.loop->io, device->host_pool);
}

struct peer_call {
    apiary_peer *peer;
    apiary_task *task;
    apiary_peer_info info;
};

static void on_joined(void *context, struct dht_joined joined)
{
    apiary_peer *peer = context;
    peer->has_joined = !joined.error;
    task_end(peer->joining, joined.error ? APIARY_FAILED : APIARY_DONE, joined.error ? joined.error : joined.warning);
    peer->joining = NULL;
}

static void join(void *context)
{
    struct peer_call *call = context;
    if (call->peer->joining || call->peer->has_joined) {
        task_end(call->task, APIARY_INVALID, "the peer is joining, or has joined");
        return;
    }
    call->peer->joining = call->task;
    swarm_peer_join(&call->peer->self, on_joined, call->peer);
}

apiary_task *apiary_join(apiary_peer *peer)
{
    struct peer_call call = {peer, task_create()};
    peer_run(peer, join, &call);
    return call.task;
}

static void describe(void *context)
{
    struct peer_call *call = context;
    call->info = swarm_peer_describe(&call->peer->self);
}

void apiary_peer_describe(apiary_peer *peer, apiary_peer_info *info)
{
    struct peer_call call = {peer};
    peer_run(peer, describe, &call);
    call.info.size = MIN(info->size, sizeof call.info);
    memcpy(info, &call.info, call.info.size);
}
