// Implements the outer optimizer of apiary.h. A closed one stays on its peer's list until the peer stops, since streams
// may still refer to it.
#include "net/training/diloco.h"
#include "api/averager_options.h"
#include "api/peer.h"
#include "net/averaging/group.h"

#include <math.h>
#include <stdlib.h>

#define DEFAULT_TOP_K 64
#define TIMEOUT_MAX_S 1e9

struct apiary_diloco {
    apiary_peer *peer;
    struct diloco *inner;

    // Only the peer's thread may use the rest.
    struct list link;
    char *run_id;
    apiary_task *running, *closing;
    struct diloco_checkpoint checkpoint;
    bool has_started, is_closed;
    bool may_touch_model; // false if its owner has been told that the next step will not
};

struct creation {
    apiary_diloco *diloco;
    struct diloco_options options;
    struct model_tensor *tensors;
    size_t count;
    struct error error;
};

static bool read_options(struct diloco_options *options, const apiary_diloco_options *given, struct error *error)
{
    bool is_sparse = given->compression && strcmp(given->compression, "sparse") == 0;
    apiary_averager_options shared = {.prefix = given->run_id,
                                      .min_group_size = given->min_group_size > 1 ? given->min_group_size : 0,
                                      .compression = is_sparse ? NULL : given->compression,
                                      .bandwidth = given->bandwidth,
                                      .min_matchmaking_time_s = given->min_matchmaking_time_s,
                                      .request_timeout_s = given->request_timeout_s,
                                      .silence_timeout_s = given->silence_timeout_s,
                                      .allreduce_timeout_s = given->allreduce_timeout_s,
                                      .plan = given->plan,
                                      .client_mode = given->client_mode};
    *options = diloco_default_options(given->run_id);
    if (!given->run_id || !*given->run_id || strchr(given->run_id, '.'))
        return FAIL(error, "run_id must be a text without dots");
    if (!averager_options_translate(&options->averager, &shared, error)) {
        if (strncmp(error->message, "compression", strlen("compression")) == 0)
            error_append(error, "; or take sparse");
        return false;
    }
    if (!(given->timeout_s >= 0))
        return FAIL(error, "the timeout is negative or not a number");
    if (!is_sparse && (given->top_k || given->error_decay != 0))
        return FAIL(error, "top_k and error_decay belong to the compression \"sparse\"");
    if (given->target_group_size && given->target_group_size < given->min_group_size)
        return FAIL(error, "target_group_size must not be below min_group_size");
    options->averager.min_group_size = given->min_group_size == 1 ? 1 : options->averager.min_group_size;
    options->enough_members = given->target_group_size;
    options->sync_every = given->sync_every ? given->sync_every : options->sync_every;
    options->delay_steps = given->delay_steps;
    options->fragment_count = (unsigned)MIN(MAX(given->fragments, 1), UINT32_MAX);
    options->outer_rate = given->outer_lr != 0 ? (float)given->outer_lr : options->outer_rate;
    if (given->outer_momentum != 0 || given->has_no_momentum)
        options->outer_momentum = (float)given->outer_momentum;
    options->mixing = (float)given->mixing;
    options->top_k = !is_sparse ? 0 : given->top_k ? (unsigned)MIN(given->top_k, UINT32_MAX) : DEFAULT_TOP_K;
    options->error_decay = given->error_decay != 0 ? (float)given->error_decay : options->error_decay;
    options->timeout_ns = to_ns(MIN(given->timeout_s, TIMEOUT_MAX_S));
    return diloco_check_options(options, error);
}

static bool read_tensors(struct creation *creation, const apiary_model_tensor *given, const char *device)
{
    struct caller_tensors borrowed = {0};
    apiary_typed_tensor *typed = NEW_ARRAY(apiary_typed_tensor, creation->count);
    for (size_t i = 0; i < creation->count; i++)
        typed[i] = given[i].tensor;
    bool are_sound =
        caller_tensors_borrow(&borrowed, typed, creation->count, true, &creation->error) &&
        peer_gpu_choose(&creation->diloco->peer->gpu, device, &borrowed, &creation->options.device, &creation->error);
    for (size_t i = 0; are_sound && i < creation->count; i++) {
        creation->tensors[i] = (struct model_tensor){borrowed.items[i], borrowed.views[i],
                                                     (unsigned)MIN(given[i].fragment, UINT32_MAX), given[i].is_buffer};
        creation->tensors[i].layout.data = NULL;
    }
    caller_tensors_free(&borrowed);
    free(typed);
    return are_sound;
}

static void create(void *context)
{
    struct creation *creation = context;
    apiary_diloco *diloco = creation->diloco;
    struct averager_options *options = &creation->options.averager;
    if (peer_unready_reason(diloco->peer))
        error_set(&creation->error, "%s", peer_unready_reason(diloco->peer));
    LIST_EACH (other, &diloco->peer->dilocos, apiary_diloco, link)
        if (!other->is_closed && strcmp(other->run_id, options->prefix) == 0)
            error_set(&creation->error, "this peer is in the run \"%s\" already; each worker needs a peer of its own",
                      options->prefix);
    if (creation->error.message[0])
        return;
    options->mode = dht_status(diloco->peer->self.dht).client ? MODE_CLIENT : options->mode;
    peer_take_device(diloco->peer, creation->options.device);
    diloco->inner =
        diloco_create(diloco->peer->self.dht, &creation->options, creation->tensors, creation->count, &creation->error);
    if (!diloco->inner)
        return;
    diloco->run_id = duplicate_text(options->prefix);
    list_append(&diloco->peer->dilocos, &diloco->link);
}

apiary_diloco *apiary_diloco_create(apiary_peer *peer, const apiary_diloco_options *options,
                                    const apiary_model_tensor *tensors, size_t count, apiary_error *error)
{
    struct creation creation = {NEW(apiary_diloco), .tensors = NEW_ARRAY(struct model_tensor, count), count};
    apiary_diloco_options given;
    *creation.diloco = (apiary_diloco){peer, .may_touch_model = true};
    if (options_read(&given, sizeof given, options, &creation.error) &&
        read_options(&creation.options, &given, &creation.error) && read_tensors(&creation, tensors, given.device))
        peer_run(peer, create, &creation);
    free(creation.tensors);
    if (creation.diloco->inner)
        return creation.diloco;
    free(creation.diloco);
    return error_export(&creation.error, error);
}

void peer_free_dilocos(apiary_peer *peer)
{
    for (apiary_diloco *diloco; (diloco = LIST_POP(&peer->dilocos, apiary_diloco, link));) {
        diloco_free(diloco->inner);
        free(diloco->run_id);
        free(diloco);
    }
}

// The values of enum diloco_outcome and of apiary_outcome are the same.
static void on_done(void *context, const struct diloco_report *report)
{
    apiary_diloco *diloco = context;
    apiary_task *task = diloco->running;
    struct diloco_status status = diloco_status(diloco->inner);
    const struct diloco_progress *progress = &status.progress;
    bool is_broken = report->outcome == DILOCO_BROKEN;
    task->diloco = (apiary_diloco_info){
        .outcome = is_broken ? APIARY_OUTCOME_NOTHING : (apiary_outcome)report->outcome,
        .progress = {progress->revision, progress->digest, progress->priority, progress->run_steps, progress->own_steps,
                     progress->steps_since_sync, progress->steps_since_download, (apiary_outcome)progress->pending},
        .fragment = report->fragment,
        .member_count = report->member_count,
        .bytes_sent = report->bytes_sent,
        .matchmaking_s = to_seconds(report->matchmaking_ns),
        .allreduce_s = to_seconds(report->allreduce_ns),
        .download_s = to_seconds(report->download_ns),
        .value_count = status.value_count,
        .has_momenta = status.has_array[OUTER_MOMENTA],
        .has_errors = status.has_array[OUTER_ERRORS]};
    // The pool would keep a download's copy of the state for as long as the process lives.
    if (report->outcome == DILOCO_DOWNLOADED)
        block_pool_empty();
    diloco->running = NULL;
    task_end(task, is_broken ? APIARY_FAILED : APIARY_DONE, report->cause);
}

struct diloco_call {
    apiary_diloco *diloco;
    bool (*begin)(apiary_diloco *diloco); // false if there is nothing to do
    struct diloco_checkpoint checkpoint;
    apiary_task *task;
    bool is_due;
};

static bool start(apiary_diloco *diloco)
{
    diloco->has_started = true;
    diloco_start(diloco->inner, on_done, diloco);
    return true;
}

static void begin_task(void *context)
{
    struct diloco_call *call = context;
    apiary_diloco *diloco = call->diloco;
    if (diloco->running || (!diloco->has_started && call->begin != start)) {
        task_end(call->task, APIARY_INVALID,
                 diloco->running ? "its last task has not ended" : "call apiary_diloco_start first");
        return;
    }
    diloco->running = call->task;
    diloco->checkpoint = call->checkpoint;
    if (!call->begin(diloco))
        on_done(diloco, &(struct diloco_report){0});
}

static apiary_task *run_call(struct diloco_call call)
{
    call.task = task_create();
    peer_run(call.diloco->peer, begin_task, &call);
    return call.task;
}

apiary_task *apiary_diloco_start(apiary_diloco *diloco)
{
    return run_call((struct diloco_call){diloco, start});
}

static bool step(apiary_diloco *diloco)
{
    bool may_touch_model = diloco->may_touch_model;
    diloco->may_touch_model = true;
    if (!may_touch_model)
        diloco_count_steps(diloco->inner, 1);
    return may_touch_model && diloco_advance(diloco->inner, 1, on_done, diloco);
}

apiary_task *apiary_diloco_step(apiary_diloco *diloco)
{
    return run_call((struct diloco_call){diloco, step});
}

static bool finish_sync(apiary_diloco *diloco)
{
    return diloco_finish_sync(diloco->inner, on_done, diloco);
}

apiary_task *apiary_diloco_finish_sync(apiary_diloco *diloco)
{
    return run_call((struct diloco_call){diloco, finish_sync});
}

static bool save(apiary_diloco *diloco)
{
    diloco_save(diloco->inner, &diloco->checkpoint, on_done, diloco);
    return true;
}

apiary_task *apiary_diloco_save(apiary_diloco *diloco, const apiary_diloco_arrays *arrays)
{
    return run_call((struct diloco_call){diloco, save, {.arrays = {arrays->weights, arrays->momenta, arrays->errors}}});
}

static bool load(apiary_diloco *diloco)
{
    diloco_load(diloco->inner, &diloco->checkpoint, on_done, diloco);
    return true;
}

apiary_task *apiary_diloco_load(apiary_diloco *diloco, const apiary_diloco_progress *progress,
                                const apiary_diloco_arrays *arrays)
{
    if (!arrays->weights || progress->digest == 0 || progress->revision >= ROUND_MAX ||
        !(progress->priority >= (double)progress->revision && progress->priority <= (double)progress->revision + 1) ||
        progress->steps_since_sync > progress->own_steps || (unsigned)progress->pending > APIARY_OUTCOME_MISSED)
        return task_invalid("the checkpoint has no weights, or its progress is not one that was saved");
    return run_call((struct diloco_call){
        diloco,
        load,
        {{progress->revision, progress->digest, progress->priority, progress->run_steps, progress->own_steps,
          progress->steps_since_sync, progress->steps_since_download, (enum diloco_outcome)progress->pending},
         {arrays->weights, arrays->momenta, arrays->errors}}});
}

static void check_due(void *context)
{
    struct diloco_call *call = context;
    call->is_due = call->diloco->may_touch_model = diloco_steps_until_due(call->diloco->inner) <= 1;
}

bool apiary_diloco_is_due(apiary_diloco *diloco)
{
    struct diloco_call call = {diloco};
    peer_run(diloco->peer, check_due, &call);
    return call.is_due;
}

static void cancel(void *context)
{
    diloco_cancel(((apiary_diloco *)context)->inner);
}

void apiary_diloco_cancel(apiary_diloco *diloco)
{
    peer_run(diloco->peer, cancel, diloco);
}

void apiary_diloco_describe(const apiary_task *task, apiary_diloco_info *info)
{
    apiary_diloco_info ours = task_has_ended(task) ? task->diloco : (apiary_diloco_info){0};
    ours.size = MIN(info->size, sizeof ours);
    memcpy(info, &ours, ours.size);
}

static void on_closed(void *context)
{
    apiary_diloco *diloco = context;
    diloco->is_closed = true;
    task_end(diloco->closing, APIARY_DONE, NULL);
}

static void begin_closing(void *context)
{
    const struct diloco_call *call = context;
    call->diloco->closing = call->task;
    diloco_close(call->diloco->inner, on_closed, call->diloco);
}

void apiary_diloco_close(apiary_diloco *diloco)
{
    if (!diloco)
        return;
    struct diloco_call call = {diloco, .task = task_create()};
    peer_run(diloco->peer, begin_closing, &call);
    apiary_wait(call.task, APIARY_FOREVER);
    apiary_release(call.task);
}
