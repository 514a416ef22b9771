// Implements the averager functions of apiary.h. A closed averager stays on its peer's list until the peer stops, since
// streams may still refer to it.
#include "api/averager_options.h"
#include "api/peer.h"
#include "net/real/loop/workers.h"
#include "net/wire/pack.h"

#include <math.h>
#include <stdlib.h>

#define GATHER_MAX_BYTES (60 * KIB)

// Only the peer's thread may use these fields, except for `peer`.
struct apiary_averager {
    apiary_peer *peer;
    struct list link;
    struct averager *inner;
    char *prefix;
    apiary_task *running; // a step, a download or a lock
    apiary_task *closing;
    bool is_locked, is_closed;
};

struct creation {
    apiary_averager *averager;
    struct averager_options options;
    ARRAY(struct tensor) tensors;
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
    if (creation->device) {
        workers_take_device(averager->peer->self.loop->workers, creation->device);
        io_pool_read_into(&averager->peer->self.loop->io, creation->device->host_pool);
    }
    averager->inner =
        averager_create(averager->peer->self.dht, &creation->options, creation->tensors.items, creation->tensors.count);
    averager->prefix = duplicate_text(creation->options.prefix);
    list_append(&averager->peer->averagers, &averager->link);
    averager_share_state(averager->inner);
}

static bool read_tensors(struct creation *creation, const apiary_tensor *tensors, size_t count)
{
    size_t values = 0;
    for (size_t i = 0; i < count; i++) {
        struct tensor tensor;
        if (!tensor_translate(&tensor, &tensors[i], &creation->error))
            return FAIL_WITHIN(&creation->error, "tensor %zu", i);
        *ARRAY_APPEND(creation->tensors) = tensor;
        values += tensor_count(&tensor);
        uintptr_t start = (uintptr_t)tensors[i].data, end = start + tensor.data->size;
        for (size_t j = 0; j < i; j++)
            if (MAX(start, (uintptr_t)tensors[j].data) <
                MIN(end, (uintptr_t)tensors[j].data + creation->tensors.items[j].data->size))
                return FAIL(&creation->error, "tensors %zu and %zu share memory; give tied weights once", j, i);
    }
    return values > 0 || FAIL(&creation->error, "there are no values to average");
}

apiary_averager *apiary_averager_create(apiary_peer *peer, const apiary_averager_options *options,
                                        const apiary_tensor *tensors, size_t count, apiary_error *error)
{
    struct creation creation = {NEW(apiary_averager)};
    apiary_averager_options given;
    creation.averager->peer = peer;
    if (options_read(&given, sizeof given, options, &creation.error) &&
        averager_options_translate(&creation.options, &given, &creation.error) &&
        read_tensors(&creation, tensors, count) &&
        tensor_codecs_translate(&creation.tensor_codecs, &creation.options.codec, &given, creation.tensors.items, count,
                                &creation.error) &&
        peer_gpu_choose(&peer->gpu, given.device, tensors, count, &creation.device, &creation.error))
        peer_run(peer, create, &creation);
    for (size_t i = 0; i < creation.tensors.count; i++)
        payload_release(creation.tensors.items[i].data);
    free(creation.tensors.items);
    free(creation.tensor_codecs);
    if (creation.averager->inner)
        return creation.averager;
    free(creation.averager);
    return error_export(&creation.error, error);
}

void peer_free_averagers(apiary_peer *peer)
{
    for (apiary_averager *averager; (averager = LIST_POP(&peer->averagers, apiary_averager, link));) {
        averager_free(averager->inner);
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

static void end_running(apiary_averager *averager, apiary_status status, const char *message)
{
    task_end(averager->running, status, message);
    averager->running = NULL;
    if (averager->closing)
        averager_lock(averager->inner, retire, averager);
}

struct averager_call {
    apiary_averager *averager;
    apiary_task *task;
    struct step_request step;
    uint64_t round;
};

// Makes the task the running one. If the averager is busy or locked, ends the task and returns false.
static bool begin_running(const struct averager_call *call)
{
    if (call->averager->running || call->averager->is_locked) {
        task_end(call->task, APIARY_INVALID,
                 call->averager->running ? "the averager is busy with a step or a download" : "the tensors are locked");
        return false;
    }
    call->averager->running = call->task;
    return true;
}

static apiary_task *run_task(apiary_averager *averager, void (*begin)(void *call), struct step_request step)
{
    struct averager_call call = {averager, task_create(), step};
    peer_run(averager->peer, begin, &call);
    return call.task;
}

static void on_stepped(void *context, const struct step_report *report)
{
    static const apiary_status STATUSES[] = {
        [STEP_FULL] = APIARY_DONE, [STEP_PARTIAL] = APIARY_PARTIAL, [STEP_FAILED] = APIARY_FAILED};
    static const apiary_guarantee GUARANTEES[] = {[GUARANTEE_NONE] = APIARY_GUARANTEE_NONE,
                                                  [GUARANTEE_ATOMIC] = APIARY_GUARANTEE_ATOMIC,
                                                  [GUARANTEE_SAME_BITS] = APIARY_GUARANTEE_SAME_BITS};
    apiary_task *task = ((apiary_averager *)context)->running;
    for (const struct group_member *each = report->members; each < report->members + report->member_count; each++)
        *ARRAY_APPEND(task->members) = (apiary_member){
            arena_print(&task->arena, "%s", peer_id_to_text(&each->peer).text), task_keep(task, each->user_data),
            each->loss ? arena_print(&task->arena, "%s", each->loss) : NULL, each->rounds_behind, each->is_stale};
    task->step =
        (apiary_step_info){.guarantee = GUARANTEES[report->guarantee],
                           .must_download = report->must_download,
                           .retries = report->retries,
                           .slowest = report->slowest ? &task->members.items[report->slowest - report->members] : NULL};
    end_running(context, STATUSES[report->status], report->cause);
}

static void begin_step(void *context)
{
    struct averager_call *call = context;
    if (begin_running(call))
        averager_step(call->averager->inner, &call->step);
}

static bool check_step(double weight, const apiary_step_options *options, struct error *error)
{
    msgpack_unpacked value;
    if (!(weight >= 0 && isfinite(weight)))
        return FAIL(error, "the weight is negative or not finite");
    if (!(options->timeout_s >= 0))
        return FAIL(error, "the timeout is negative or not a number");
    if (options->gather.size == 0)
        return true;
    if (options->gather.size > GATHER_MAX_BYTES || !unpack_value(&value, span_of_bytes(options->gather)))
        return FAIL(error, "what is gathered must be one msgpack value of at most %zu bytes", (size_t)GATHER_MAX_BYTES);
    msgpack_unpacked_destroy(&value);
    return true;
}

apiary_task *apiary_step(apiary_averager *averager, double weight, const apiary_step_options *options)
{
    apiary_step_options given;
    struct error error;
    if (options_read(&given, sizeof given, options, &error) && check_step(weight, &given, &error))
        return run_task(averager, begin_step,
                        (struct step_request){weight, span_of_bytes(given.gather),
                                              given.timeout_s > 0 ? to_ns(given.timeout_s) : INT64_MAX,
                                              given.only_follows, on_stepped, averager});
    apiary_task *task = task_create();
    task_end(task, APIARY_INVALID, error.message);
    return task;
}

static void on_downloaded(void *context, const struct download_report *report)
{
    end_running(context, report->error ? APIARY_FAILED : APIARY_DONE, report->error);
}

static void begin_download(void *context)
{
    struct averager_call *call = context;
    if (begin_running(call))
        averager_download(call->averager->inner, &(struct download_request){on_downloaded, call->averager});
}

apiary_task *apiary_download(apiary_averager *averager)
{
    return run_task(averager, begin_download, (struct step_request){0});
}

static void on_held(void *context)
{
    ((apiary_averager *)context)->is_locked = true;
    end_running(context, APIARY_DONE, NULL);
}

static void begin_lock(void *context)
{
    struct averager_call *call = context;
    if (begin_running(call))
        averager_lock(call->averager->inner, on_held, call->averager);
}

apiary_task *apiary_lock(apiary_averager *averager)
{
    return run_task(averager, begin_lock, (struct step_request){0});
}

static void unlock(void *context)
{
    apiary_averager *averager = context;
    if (averager->is_locked)
        averager_unlock(averager->inner);
    averager->is_locked = false;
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
}

void apiary_averager_close(apiary_averager *averager)
{
    if (!averager)
        return;
    apiary_task *task = run_task(averager, begin_closing, (struct step_request){0});
    apiary_wait(task, APIARY_FOREVER);
    apiary_release(task);
}

static void read_round(void *context)
{
    struct averager_call *call = context;
    call->round = averager_round(call->averager->inner);
}

uint64_t apiary_round(apiary_averager *averager)
{
    struct averager_call call = {averager};
    peer_run(averager->peer, read_round, &call);
    return call.round;
}
