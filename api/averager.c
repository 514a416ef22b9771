// Creates, locks and closes the library's averagers. A closed averager stays on its peer's list until the peer stops,
// since streams may still refer to it.
#include "api/averager.h"

#include "api/averager_options.h"

#include <stdio.h>
#include <stdlib.h>

struct creation {
    apiary_averager *averager;
    struct averager_options options;
    struct caller_state further;
    bool gives_state_on_request;
    enum codec *tensor_codecs; // NULL unless the options choose by tensor
    struct device *device;     // NULL for the host
    struct error error;
};

static bool may_create(const apiary_peer *peer, struct averager_options *options, struct error *error)
{
    if (peer_unready_reason(peer))
        return FAIL(error, "%s", peer_unready_reason(peer));
    LIST_EACH (other, &peer->averagers, apiary_averager, link)
        if (!other->is_closed && strcmp(other->prefix, options->prefix) == 0)
            return FAIL(error, "this peer has an averager with the prefix \"%s\" already", options->prefix);
    if (dht_status(peer->self.dht).client && options->mode == MODE_AUX)
        return FAIL(error, "an auxiliary peer must be reachable, and this one is a client");
    options->mode = dht_status(peer->self.dht).client ? MODE_CLIENT : options->mode;
    return true;
}

static void create(void *context)
{
    struct creation *creation = context;
    apiary_averager *averager = creation->averager;
    if (!may_create(averager->peer, &creation->options, &creation->error))
        return;
    creation->options.tensor_codecs = creation->tensor_codecs;
    creation->options.on_device = creation->device != NULL;
    peer_take_device(averager->peer, creation->device);
    averager->inner = averager_create(averager->peer->self.dht, &creation->options, averager->averaged.items,
                                      averager->averaged.count);
    averager->prefix = duplicate_text(creation->options.prefix);
    list_append(&averager->peer->averagers, &averager->link);
    averager_set_state(averager->inner, creation->further.metadata, creation->further.tensors.items,
                       creation->further.tensors.count);
    if (creation->gives_state_on_request)
        sharing_begin_requests(averager);
    averager_share_state(averager->inner);
}

apiary_averager *apiary_averager_create_typed(apiary_peer *peer, const apiary_averager_options *options,
                                              const apiary_typed_tensor *tensors, size_t count, apiary_error *error)
{
    struct part_traits *traits = NULL;
    struct creation creation = {NEW(apiary_averager)};
    struct caller_tensors *averaged = &creation.averager->averaged;
    apiary_averager_options given;
    creation.averager->peer = peer;
    if (options_read(&given, sizeof given, options, &creation.error) &&
        averager_options_translate(&creation.options, &given, &creation.error) &&
        caller_tensors_borrow(averaged, tensors, count, !given.has_no_values, &creation.error) &&
        caller_state_borrow(&creation.further, given.further_state, averaged, &creation.error) &&
        tensor_codecs_translate(&creation.tensor_codecs, &creation.options.codec, &given, averaged->items, count,
                                &creation.error) &&
        peer_gpu_choose(&peer->gpu, given.device, averaged, &creation.device, &creation.error) &&
        (traits = caller_tensors_as_floats(averaged, &creation.error))) {
        creation.options.traits = traits;
        creation.averager->has_no_values = given.has_no_values;
        creation.gives_state_on_request = given.gives_state_on_request;
        peer_run(peer, create, &creation);
    }
    caller_tensors_free(&creation.further.tensors);
    free(creation.tensor_codecs);
    free(traits);
    if (creation.averager->inner)
        return creation.averager;
    caller_tensors_free(averaged);
    free(creation.averager);
    return error_export(&creation.error, error);
}

apiary_averager *apiary_averager_create(apiary_peer *peer, const apiary_averager_options *options,
                                        const apiary_tensor *tensors, size_t count, apiary_error *error)
{
    apiary_typed_tensor *typed = NEW_ARRAY(apiary_typed_tensor, count);
    for (size_t i = 0; i < count; i++)
        typed[i] = (apiary_typed_tensor){tensors[i].data, tensors[i].shape, tensors[i].rank, "float32"};
    apiary_averager *averager = apiary_averager_create_typed(peer, options, typed, count, error);
    free(typed);
    return averager;
}

void peer_dismiss_owners(apiary_peer *peer)
{
    LIST_EACH (averager, &peer->averagers, apiary_averager, link)
        sharing_dismiss_owner(averager, "the peer has stopped");
}

void peer_free_averagers(apiary_peer *peer)
{
    for (apiary_averager *averager; (averager = LIST_POP(&peer->averagers, apiary_averager, link));) {
        averager_free(averager->inner);
        caller_tensors_free(&averager->averaged);
        free(averager->prefix);
        free(averager);
    }
}

static void retire(void *context)
{
    apiary_averager *averager = context;
    averager_retire(averager->inner);
    averager->is_closed = true;
    task_end(averager->closing, APIARY_DONE, NULL);
}

void end_running(apiary_averager *averager, apiary_status status, const char *message)
{
    task_end(averager->running, status, message);
    averager->running = NULL;
    averager->awaits_trigger = averager->has_trigger = false;
    if (averager->closing)
        averager_lock(averager->inner, retire, averager);
}

bool begin_running(const struct averager_call *call)
{
    if (call->averager->running || call->averager->is_locked || call->averager->locking) {
        task_end(call->task, APIARY_INVALID,
                 call->averager->running ? "the averager is busy with a step or a download" : "the tensors are locked");
        return false;
    }
    call->averager->running = call->task;
    return true;
}

apiary_task *run_task(apiary_averager *averager, void (*begin)(void *call), const void *argument)
{
    struct averager_call call = {averager, task_create(), argument};
    peer_run(averager->peer, begin, &call);
    return call.task;
}

static void on_held(void *context)
{
    ((apiary_averager *)context)->is_locked = true;
    end_running(context, APIARY_DONE, NULL);
}

static void on_held_before_trigger(void *context)
{
    apiary_averager *averager = context;
    averager->is_locked = true;
    end_waiting(&averager->locking, APIARY_DONE, NULL);
}

static void begin_lock(void *context)
{
    struct averager_call *call = context;
    if (call->averager->awaits_trigger && !call->averager->is_locked && !call->averager->locking) {
        call->averager->locking = call->task;
        averager_lock(call->averager->inner, on_held_before_trigger, call->averager);
    } else if (begin_running(call))
        averager_lock(call->averager->inner, on_held, call->averager);
}

apiary_task *apiary_lock(apiary_averager *averager)
{
    return run_task(averager, begin_lock, NULL);
}

static void unlock(void *context)
{
    apiary_averager *averager = context;
    if (averager->is_locked)
        averager_unlock(averager->inner);
    averager->is_locked = false;
    trigger_if_due(averager);
}

void apiary_unlock(apiary_averager *averager)
{
    peer_run(averager->peer, unlock, averager);
}

static void cancel(void *context)
{
    averager_cancel(((apiary_averager *)context)->inner);
}

void apiary_cancel(apiary_averager *averager)
{
    peer_run(averager->peer, cancel, averager);
}

static void begin_closing(void *context)
{
    struct averager_call *call = context;
    call->averager->closing = call->task;
    if (call->averager->running)
        averager_cancel(call->averager->inner);
    else
        averager_lock(call->averager->inner, retire, call->averager);
    sharing_dismiss_owner(call->averager, "the averager has been closed");
}

void apiary_averager_close(apiary_averager *averager)
{
    if (!averager)
        return;
    apiary_task *task = run_task(averager, begin_closing, NULL);
    apiary_wait(task, APIARY_FOREVER);
    apiary_release(task);
}

struct progress {
    const struct averager *inner;
    uint64_t round;
    struct averager_status status;
    char bits[GROUP_BITS_MAX + 1];
};

static void read_progress(void *context)
{
    struct progress *progress = context;
    progress->round = averager_round(progress->inner);
    progress->status = averager_status(progress->inner);
    snprintf(progress->bits, sizeof progress->bits, "%s", averager_group_bits(progress->inner));
}

static struct progress progress_of(const apiary_averager *averager)
{
    struct progress progress = {averager->inner};
    peer_run(averager->peer, read_progress, &progress);
    return progress;
}

uint64_t apiary_round(apiary_averager *averager)
{
    return progress_of(averager).round;
}

uint64_t apiary_revision(apiary_averager *averager)
{
    return progress_of(averager).status.revision;
}

void apiary_group_bits(apiary_averager *averager, char bits[GROUP_BITS_MAX + 1])
{
    struct progress progress = progress_of(averager);
    memcpy(bits, progress.bits, sizeof progress.bits);
}

void apiary_averager_describe(apiary_averager *averager, apiary_averager_info *info)
{
    struct averager_status status = progress_of(averager).status;
    apiary_averager_info ours = {MIN(info->size, sizeof ours), status.has_group, status.is_awaited, status.is_reducing};
    memcpy(info, &ours, ours.size);
}

struct bits_call {
    apiary_averager *averager;
    const char *bits;
    struct error error; // empty unless the call has failed
};

static void set_bits(void *context)
{
    struct bits_call *call = context;
    if (call->averager->running)
        error_set(&call->error, "the averager is busy with a step or a download");
    else if (group_bits_check(call->bits, &call->error))
        averager_set_group_bits(call->averager->inner, call->bits);
}

bool apiary_set_group_bits(apiary_averager *averager, const char *bits, apiary_error *error)
{
    struct bits_call call = {averager, bits};
    peer_run(averager->peer, set_bits, &call);
    return !call.error.message[0] || error_export(&call.error, error);
}
