// A DiLoCo peer's schedule, and its owner's operations. sync.c runs what goes on in the background.
#include "net/marks.h"
#include "net/training/internal.h"

#include <inttypes.h>
#include <stdlib.h>

#define TIMEOUT_MIN_S 60.0
#define TIMEOUT_MAX_S 86400.0
// A peer a third as fast as this one is still waited for.
#define TIMEOUT_ROUNDS 2
#define SYNC_EVERY_MAX 1000000000

struct diloco_options diloco_default_options(const char *prefix)
{
    return (struct diloco_options){
        averager_default_options(prefix), .sync_every = 500,   .fragment_count = 1, .outer_rate = 0.7F,
        .outer_momentum = 0.9F,           .error_decay = 0.95F};
}

bool diloco_check_options(const struct diloco_options *options, struct error *error)
{
    if (options->sync_every < 1 || options->sync_every > SYNC_EVERY_MAX)
        return FAIL(error, "sync_every must be from 1 to %d", SYNC_EVERY_MAX);
    if (options->fragment_count < 1 || options->fragment_count > MIN(options->sync_every, FRAGMENTS_MAX))
        return FAIL(error, "there can be from 1 to %" PRIu64 " fragments, since each needs a local step of its own",
                    MIN(options->sync_every, FRAGMENTS_MAX));
    if (options->delay_steps > options->sync_every / options->fragment_count)
        return FAIL(error,
                    "delay_steps can be %" PRIu64 " at most, which is sync_every over the fragments: one fragment "
                    "travels at a time",
                    options->sync_every / options->fragment_count);
    if (!(options->outer_rate > 0 && options->outer_rate <= 1e3))
        return FAIL(error, "outer_lr must be above 0 and at most 1000, and is %g", options->outer_rate);
    if (!(options->outer_momentum >= 0 && options->outer_momentum < 1))
        return FAIL(error, "outer_momentum must be from 0 to below 1, and is %g", options->outer_momentum);
    if (!(options->mixing >= 0 && options->mixing < 1))
        return FAIL(error, "mixing must be from 0 to below 1, and is %g", options->mixing);
    if (!(options->error_decay >= 0 && options->error_decay <= 1))
        return FAIL(error, "error_decay must be from 0 to 1, and is %g", options->error_decay);
    return options->top_k <= CHUNK_VALUES || FAIL(error, "top_k can be %d at most, a whole chunk", CHUNK_VALUES);
}

// The local step after which the sync that leads to that revision begins.
static uint64_t step_of(const struct diloco *diloco, uint64_t revision)
{
    uint64_t period = diloco->options.sync_every, count = diloco->options.fragment_count;
    return revision ? period * (1 + (revision - 1) / count) + (revision - 1) % count * period / count : 0;
}

static bool is_sync_open(const struct diloco *diloco)
{
    return diloco->sync.is_running || diloco->progress.pending;
}

// Syncs keep to the owner's own count of steps, whatever has come between them.
static uint64_t steps_until_sync(const struct diloco *diloco)
{
    const struct diloco_progress *progress = &diloco->progress;
    uint64_t period = diloco->options.sync_every, count = diloco->options.fragment_count;
    uint64_t last = progress->own_steps - progress->steps_since_sync, within = last % period;
    uint64_t due = last - within + divide_up((within + 1) * count, period) * period / count;
    if (progress->revision == 0)
        due = MAX(due, period);
    if (diloco->is_catching_up && averager_status(diloco->averager).is_awaited)
        return progress->steps_since_download == 0;
    return due - MIN(due, progress->own_steps);
}

static bool is_download_due(const struct diloco *diloco)
{
    return !diloco->has_tried_download && averager_status(diloco->averager).is_behind;
}

uint64_t diloco_steps_until_due(const struct diloco *diloco)
{
    uint64_t delay = diloco->options.delay_steps;
    if (diloco->failure.message[0])
        return 0;
    if (is_sync_open(diloco))
        return delay - MIN(delay, diloco->progress.steps_since_sync);
    return is_download_due(diloco) ? 0 : steps_until_sync(diloco);
}

static void on_retiring(void *context)
{
    struct diloco *diloco = context;
    averager_retire(diloco->averager);
    outer_state_release_memory(&diloco->state);
    diloco->closed(diloco->closer);
}

static void close_if_idle(struct diloco *diloco)
{
    if (!diloco->is_closing || diloco->operation || diloco->sync.is_running)
        return;
    diloco->is_closing = false;
    averager_lock(diloco->averager, on_retiring, diloco);
}

static void end_operation(struct diloco *diloco)
{
    struct diloco_report report = diloco->report;
    report.cause = diloco->cause.size ? buffer_text(&diloco->cause) : NULL;
    report.plan = diloco->plan.size ? buffer_text(&diloco->plan) : NULL;
    if (diloco->failure.message[0])
        report = (struct diloco_report){DILOCO_BROKEN, diloco->failure.message};
    diloco->operation = OPERATION_NONE;
    diloco->resumed_ns = world_now_ns(diloco->world);
    diloco->done(diloco->context, &report);
    close_if_idle(diloco);
}

static void begin_sync(struct diloco *diloco)
{
    double round_s =
        ratio_of(to_seconds(diloco->trained_ns), (double)diloco->timed_steps) * (double)diloco->options.sync_every;
    int64_t timeout_ns = to_ns(MIN(MAX(TIMEOUT_ROUNDS * round_s, TIMEOUT_MIN_S), TIMEOUT_MAX_S));
    diloco->progress.steps_since_sync = diloco->timed_steps = 0;
    diloco->trained_ns = 0;
    diloco->is_catching_up = diloco->has_tried_download = false;
    sync_start(diloco, diloco->pass.weight, diloco->options.timeout_ns ? diloco->options.timeout_ns : timeout_ns);
}

static void take_checkpoint(struct diloco *diloco)
{
    diloco->progress = diloco->checkpoint->progress;
    diloco->sync.report = (struct diloco_report){
        .fragment = fragment_of(diloco, diloco->progress.revision - (diloco->progress.pending == DILOCO_SYNCED))};
    diloco->sync.has_captured = true;
    diloco->is_catching_up = false;
    averager_set_revision(diloco->averager, diloco->progress.revision);
    sync_publish(diloco);
}

static void on_passed(void *owner, uint64_t digest, const char *error)
{
    struct diloco *diloco = owner;
    enum pass_kind kind = diloco->pass.kind;
    diloco->is_passing = false;
    if (error) {
        error_set(&diloco->failure, "%s", error);
        averager_allow_sharing(diloco->averager, false);
    } else if (kind == PASS_READ_MODEL) {
        lineage_begin(&diloco->progress, digest, &diloco->settings, world_unix_time_s(diloco->world));
        sync_publish(diloco);
        averager_allow_sharing(diloco->averager, true);
    } else if (kind == PASS_SAVE) {
        diloco->checkpoint->progress = diloco->progress;
    } else if (kind == PASS_LOAD) {
        take_checkpoint(diloco);
    }
    averager_unlock(diloco->averager);
    if (kind == PASS_CAPTURE && !diloco->failure.message[0])
        begin_sync(diloco);
    else if (diloco->operation == OPERATION_START && !diloco->report.outcome && !diloco->failure.message[0])
        sync_download(diloco);
    diloco_proceed(diloco);
}

static void on_locked(void *context)
{
    struct diloco *diloco = context;
    outer_state_pass(&diloco->state, &diloco->pass);
}

static void start_pass(struct diloco *diloco, enum pass_kind kind, unsigned fragment)
{
    // A peer that has come late has trained less than the others.
    uint64_t period = diloco->options.sync_every, trained = MAX(diloco->progress.steps_since_download, 1);
    double weight = (double)MIN(trained, period) / (double)period;
    diloco->pass =
        (struct pass){kind, fragment, diloco->progress.revision, weight, diloco->checkpoint, on_passed, diloco};
    diloco->is_passing = true;
    averager_lock(diloco->averager, on_locked, diloco);
}

static void keep_report(struct diloco *diloco, enum diloco_outcome outcome)
{
    diloco->report = diloco->sync.report;
    diloco->report.outcome = outcome;
    diloco->cause.size = diloco->plan.size = 0;
    buffer_append(&diloco->cause, buffer_span(&diloco->sync.cause));
    buffer_append(&diloco->plan, buffer_span(&diloco->sync.plan));
}

// Works the outcome of a sync or a download into the model.
static void settle(struct diloco *diloco)
{
    struct diloco_progress *progress = &diloco->progress;
    enum diloco_outcome outcome = progress->pending;
    progress->pending = DILOCO_NOTHING;
    keep_report(diloco, outcome);
    if (outcome == DILOCO_DOWNLOADED) {
        progress->steps_since_download = 0;
        progress->run_steps = step_of(diloco, progress->revision);
        diloco->is_catching_up = progress->revision > 0;
        diloco->has_tried_download = false;
        start_pass(diloco, PASS_WRITE_MODEL, 0);
    } else if (outcome == DILOCO_SYNCED) {
        progress->run_steps =
            MAX(progress->run_steps, step_of(diloco, progress->revision) + progress->steps_since_sync);
        start_pass(diloco, PASS_MERGE, diloco->report.fragment);
    } else if (outcome == DILOCO_MISSED && diloco->sync.has_captured) {
        start_pass(diloco, PASS_WITHDRAW, diloco->report.fragment);
    } else {
        if (outcome == DILOCO_BROKEN)
            error_set(&diloco->failure, "%s", buffer_text(&diloco->cause));
        diloco_proceed(diloco);
    }
}

// Whether the operation must see the open sync or download to its end.
static bool awaits_sync(const struct diloco *diloco)
{
    return diloco->operation != OPERATION_ADVANCE || !diloco->sync.has_captured || diloco_steps_until_due(diloco) == 0;
}

static void begin_what_is_due(struct diloco *diloco)
{
    diloco->has_begun = true;
    if (diloco->operation == OPERATION_SAVE || diloco->operation == OPERATION_LOAD) {
        start_pass(diloco, diloco->operation == OPERATION_SAVE ? PASS_SAVE : PASS_LOAD, 0);
    } else if (diloco->operation == OPERATION_START) {
        start_pass(diloco, diloco->progress.revision ? PASS_WRITE_MODEL : PASS_READ_MODEL, 0);
    } else if (is_download_due(diloco)) {
        diloco->has_tried_download = true;
        sync_download(diloco);
    } else {
        mark_if(diloco->is_catching_up && averager_status(diloco->averager).is_awaited, MARK_JOINER_HURRIED);
        start_pass(diloco, PASS_CAPTURE, fragment_of(diloco, diloco->progress.revision));
    }
}

void diloco_proceed(struct diloco *diloco)
{
    if (!diloco->operation)
        close_if_idle(diloco);
    if (!diloco->operation || diloco->is_passing)
        return;
    bool is_copy = diloco->operation == OPERATION_SAVE || diloco->operation == OPERATION_LOAD;
    if (diloco->sync.is_running) {
        if (!awaits_sync(diloco))
            end_operation(diloco);
    } else if (diloco->failure.message[0]) {
        end_operation(diloco);
    } else if (diloco->progress.pending && (!is_copy || diloco->progress.pending == DILOCO_BROKEN) &&
               awaits_sync(diloco)) {
        settle(diloco);
    } else if (!diloco->has_begun && diloco->operation != OPERATION_FINISH &&
               (diloco->operation != OPERATION_ADVANCE || diloco_steps_until_due(diloco) == 0)) {
        begin_what_is_due(diloco);
    } else {
        end_operation(diloco);
    }
}

static void on_operation_begun(void *context, enum failure failure)
{
    struct diloco *diloco = context;
    diloco->is_passing = false;
    if (failure)
        error_set(&diloco->failure, "%s", outcome_of(failure).detail);
    diloco_proceed(diloco);
}

// The timer keeps the callback out of the owner's call.
static void begin_operation(struct diloco *diloco, int operation, diloco_done_fn *done, void *context)
{
    if (operation != OPERATION_START)
        diloco->trained_ns += world_now_ns(diloco->world) - diloco->resumed_ns;
    diloco->operation = operation;
    diloco->done = done;
    diloco->context = context;
    diloco->has_begun = false;
    diloco->is_passing = true;
    diloco->report = (struct diloco_report){0};
    diloco->cause.size = diloco->plan.size = 0;
    world_after(diloco->world, 0, on_operation_begun, diloco);
}

void diloco_start(struct diloco *diloco, diloco_done_fn *done, void *context)
{
    begin_operation(diloco, OPERATION_START, done, context);
}

void diloco_count_steps(struct diloco *diloco, uint64_t steps)
{
    diloco->progress.run_steps += steps;
    diloco->progress.own_steps += steps;
    diloco->progress.steps_since_sync += steps;
    diloco->progress.steps_since_download += steps;
    diloco->timed_steps += steps;
}

bool diloco_advance(struct diloco *diloco, uint64_t steps, diloco_done_fn *done, void *context)
{
    diloco_count_steps(diloco, steps);
    bool is_due = diloco_steps_until_due(diloco) == 0;
    if (is_due)
        begin_operation(diloco, OPERATION_ADVANCE, done, context);
    return is_due;
}

bool diloco_finish_sync(struct diloco *diloco, diloco_done_fn *done, void *context)
{
    bool is_open = is_sync_open(diloco);
    if (is_open)
        begin_operation(diloco, OPERATION_FINISH, done, context);
    return is_open;
}

void diloco_save(struct diloco *diloco, struct diloco_checkpoint *checkpoint, diloco_done_fn *done, void *context)
{
    diloco->checkpoint = checkpoint;
    begin_operation(diloco, OPERATION_SAVE, done, context);
}

void diloco_load(struct diloco *diloco, struct diloco_checkpoint *checkpoint, diloco_done_fn *done, void *context)
{
    diloco->checkpoint = checkpoint;
    diloco_cancel(diloco);
    begin_operation(diloco, OPERATION_LOAD, done, context);
}

void diloco_cancel(struct diloco *diloco)
{
    diloco->sync.is_cancelled = true;
    averager_cancel(diloco->averager);
}

void diloco_close(struct diloco *diloco, void (*closed)(void *context), void *context)
{
    error_set(&diloco->failure, "it has been closed");
    diloco->closed = closed;
    diloco->closer = context;
    diloco->is_closing = true;
    diloco_cancel(diloco);
    close_if_idle(diloco);
}

struct diloco_status diloco_status(const struct diloco *diloco)
{
    const struct outer_state *state = &diloco->state;
    struct diloco_status status = {diloco->progress, state->value_count, .is_syncing = diloco->sync.is_running};
    for (unsigned i = 0; i < diloco->options.fragment_count; i++)
        status.message_bytes += (double)state->fragments[i].set.encoded_bytes;
    for (size_t i = 0; i < state->entry_count; i++)
        for (enum outer_array array = 0; array < OUTER_ARRAY_COUNT; array++)
            status.has_array[array] |= outer_entry_array(&state->entries[i], array) != NULL;
    return status;
}

const struct part *diloco_state_parts(const struct diloco *diloco, size_t *count)
{
    return averager_parts(diloco->averager, count);
}

struct diloco *diloco_create(struct dht *dht, const struct diloco_options *options, const struct model_tensor *tensors,
                             size_t count, struct error *error)
{
    struct diloco *diloco = NEW(struct diloco);
    *diloco = (struct diloco){dht_world(dht), *options};
    if (options->top_k)
        diloco->options.outer_momentum = 0;
    diloco->settings = lineage_describe_settings(&diloco->options, tensors, count);
    if (!outer_state_init(&diloco->state, diloco->world, &diloco->options, tensors, count, error)) {
        diloco_free(diloco);
        return NULL;
    }
    struct averager_options own = options->averager;
    own.class_name = "DiLoCo";
    own.target_group_size = 0;
    own.initial_group_bits = "";
    own.keeps_one_group = true;
    own.atomic = ATOMIC_REQUIRED;
    own.planning = options->top_k ? PLANNING_FLAT : own.planning; // messages do not shrink on their way along a tree
    own.state_codec = CODEC_NONE;
    own.shares_state = false; // until it has read the model
    own.on_device = options->device != NULL;
    diloco->averager = averager_create(dht, &own, diloco->state.shared.items, diloco->state.shared.count);
    return diloco;
}

void diloco_free(struct diloco *diloco)
{
    if (!diloco)
        return;
    averager_free(diloco->averager);
    outer_state_free(&diloco->state);
    buffer_free(&diloco->sync.cause);
    buffer_free(&diloco->sync.plan);
    buffer_free(&diloco->cause);
    buffer_free(&diloco->plan);
    free(diloco);
}
