// An averager owns its matchmaker, all-reduce service, donor and download, and leads a step through them: a check of
// its own values, matchmaking, and the all-reduce.
#include "net/averaging/averager.h"

#include "net/averaging/allreduce/allreduce.h"
#include "net/averaging/matchmaking/matchmaking.h"
#include "net/averaging/state/donor.h"
#include "net/averaging/state/download.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

struct averager {
    struct averaging_context context;
    struct key_manager keys;
    struct tensor_lock lock;
    struct matchmaker *matchmaker;
    struct allreduce_service *allreduce;
    struct donor *donor;

    struct step *step;         // NULL unless one is running
    struct download *download; // likewise
    void (*downloaded)(void *context, const char *error);
    void *download_context;
};

struct step {
    struct job check;
    struct averager *averager;
    struct step_request request;
    struct buffer gather;
    bool is_finite, is_cancelled;
    struct group *group;
    size_t *ends;
    int64_t started_ns, formed_ns;
};

struct averager_options averager_default_options(const char *prefix)
{
    return (struct averager_options){
        .prefix = prefix,
        .class_name = "DecentralizedAverager",
        .min_group_size = 2,
        .initial_group_bits = "",
        .bandwidth = NAN,
        .part_bytes = 512 * KIB,
        .alpha = 1,
        .shares_state = true,
        .matchmaking_ns = 5 * NS_PER_S,
        .request_timeout_ns = 3 * NS_PER_S,
        .silence_ns = 10 * NS_PER_S,
    };
}

bool averager_parse_connections(const char *text, unsigned *connections, struct error *error)
{
    double count = 0;
    if (strcasecmp(text, "auto") != 0 &&
        !(unit_parse(UNIT_COUNT, text, &count, error) && count >= 1 && count <= CONNECTIONS_MAX))
        return FAIL(error, "\"%s\" is neither auto nor a number from 1 to %d", text, CONNECTIONS_MAX);
    *connections = (unsigned)count;
    return true;
}

struct averager *averager_create(struct dht *dht, const struct averager_options *options, const struct tensor *tensors,
                                 size_t count)
{
    struct averager *averager = NEW(struct averager);
    averaging_context_init(&averager->context, dht, options, tensors, count);
    key_manager_init(&averager->keys, &averager->context);
    tensor_lock_init(&averager->lock);
    averager->matchmaker = matchmaker_create(&averager->context, &averager->keys);
    averager->allreduce = allreduce_service_create(&averager->context);
    averager->donor = donor_create(&averager->context, &averager->keys, &averager->lock);
    return averager;
}

void averager_free(struct averager *averager)
{
    if (!averager)
        return;
    matchmaker_free(averager->matchmaker);
    allreduce_service_free(averager->allreduce);
    donor_free(averager->donor);
    averaging_context_free(&averager->context);
    free(averager);
}

static void finish(struct averager *averager, struct step_report report)
{
    struct step *step = averager->step;
    int64_t now_ns = world_now_ns(averager->context.world);
    struct error device_failure;
    // Nobody knows which values a failed device has changed, so the step cannot claim that none has.
    if (atomic_exchange(&averager->context.tensors.device.has_failed, false)) {
        report.status = step->group ? STEP_PARTIAL : STEP_FAILED;
        device_failure = averager->context.tensors.device.failure;
        report.cause = device_failure.message;
    }
    report.matchmaking_ns = (step->group ? step->formed_ns : now_ns) - step->started_ns;
    report.allreduce_ns = step->group ? now_ns - step->formed_ns : 0;
    report.members = step->group ? step->group->members : NULL;
    report.member_count = step->group ? step->group->count : 0;
    if (step->is_cancelled && report.status != STEP_FULL)
        report.cause = "it was cancelled";
    averager->keys.round += step->group != NULL;
    averager->keys.may_be_behind &= !step->group;
    averager->step = NULL;
    allreduce_expect(averager->allreduce, false);
    step->request.done(step->request.context, &report);
    group_free(step->group);
    buffer_free(&step->gather);
    free(step->ends);
    free(step);
}

static void fail(struct averager *averager, const char *cause)
{
    finish(averager, (struct step_report){STEP_FAILED, cause});
}

static void on_reduced(void *owner, struct step_report report)
{
    struct averager *averager = owner;
    const struct group *group = averager->step->group;
    struct buffer cause = {0};
    for (size_t i = 0; i < group->count; i++)
        if (group->members[i].loss && cause.size < 4 * KIB)
            buffer_print(&cause, "%s%s was lost: %s", cause.size ? "; " : "",
                         peer_id_to_text(&group->members[i].peer).text, group->members[i].loss);
    report.cause = cause.size ? buffer_text(&cause) : NULL;
    averager_unlock(averager);
    finish(averager, report);
    buffer_free(&cause);
}

static void reduce(void *context)
{
    struct averager *averager = context;
    struct step *step = averager->step;
    if (step->is_cancelled) {
        on_reduced(averager, (struct step_report){STEP_FAILED});
        return;
    }
    averager->lock.writer_is_busy = true;
    allreduce_start(averager->allreduce, step->group, step->ends,
                    averager->context.options.mode == MODE_AUX ? 0 : step->request.weight, on_reduced, averager);
}

// Shares out the parts. Returns NULL, or the reason why the members cannot agree on that.
static const char *divide_work(const struct averager *averager, struct step *step)
{
    const struct group *group = step->group;
    double *bandwidths = NEW_ARRAY(double, group->count);
    bool meets_stock = false, has_reducer = false;
    for (size_t i = 0; i < group->count; i++) {
        bandwidths[i] = group->members[i].bandwidth;
        meets_stock |= !group->members[i].is_apiary;
        has_reducer |= bandwidths[i] != 0;
    }
    step->ends = NEW_ARRAY(size_t, group->count);
    bool agrees = shares_divide(averager->context.tensors.parts.items, averager->context.tensors.parts.count,
                                bandwidths, group->count, meets_stock, step->ends);
    free(bandwidths);
    return !has_reducer ? "no member can reduce: all are clients or have the bandwidth 0"
           : !agrees ? "this peer has left the group: with these bandwidths, a stock member's shares depend on where "
                       "its solver stops; state none, or closer ones"
                     : NULL;
}

static void on_found(void *owner, struct group *group, const char *failure)
{
    struct averager *averager = owner;
    struct step *step = averager->step;
    step->group = group;
    step->formed_ns = world_now_ns(averager->context.world);
    if (group)
        key_manager_advance_bits(&averager->keys, group);
    const char *obstacle = group ? divide_work(averager, step) : failure;
    if (obstacle)
        fail(averager, obstacle);
    else
        averager_lock(averager, reduce, averager);
}

static void check_values(struct job *job, struct device_queue *queue)
{
    struct step *step = CONTAINER_OF(job, struct step, check);
    step->is_finite = parts_are_finite(step->averager->context.tensors.parts.items,
                                       step->averager->context.tensors.parts.count, queue);
}

static void on_checked(struct job *job, enum failure failure)
{
    struct step *step = CONTAINER_OF(job, struct step, check);
    if (failure || step->is_cancelled)
        fail(step->averager, outcome_of(failure).detail);
    else if (!step->is_finite)
        fail(step->averager, "this peer's own tensors hold a NaN or an infinity");
    else if (!(step->request.weight >= 0 && isfinite(step->request.weight)))
        fail(step->averager, "the weight is negative or not finite");
    else
        matchmaker_search(step->averager->matchmaker, buffer_span(&step->gather), &step->request, on_found,
                          step->averager);
}

void averager_step(struct averager *averager, const struct step_request *request)
{
    struct step *step = averager->step = NEW(struct step);
    *step = (struct step){
        {check_values, on_checked, "check"}, averager, *request, .started_ns = world_now_ns(averager->context.world)};
    step->check.bytes = (double)tensor_set_bytes(&averager->context.tensors);
    // A simulated host with a device pays for copying its model to the host for the step, and back.
    step->check.staged_bytes = 2 * step->check.bytes;
    gather_write(&step->gather, &averager->context.options, request->user_data);
    allreduce_expect(averager->allreduce, true);
    donor_note_step(averager->donor);
    averaging_compute(&averager->context, &step->check);
}

static void on_downloaded(void *owner, const struct download_result *result)
{
    struct averager *averager = owner;
    if (!result->error) {
        averager->keys.round = result->has_round ? result->round : averager->keys.round;
        donor_note_step(averager->donor);
    }
    averager->download = NULL;
    averager->downloaded(averager->download_context, result->error);
}

void averager_download(struct averager *averager, void (*done)(void *context, const char *error), void *context)
{
    averager->downloaded = done;
    averager->download_context = context;
    averager->download = download_start(&averager->context, &averager->lock, on_downloaded, averager);
}

void averager_share_state(struct averager *averager)
{
    donor_start(averager->donor);
}

void averager_cancel(struct averager *averager)
{
    if (averager->step)
        averager->step->is_cancelled = true;
    matchmaker_cancel(averager->matchmaker);
    allreduce_cancel(averager->allreduce);
    if (averager->download)
        download_cancel(averager->download);
}

void averager_lock(struct averager *averager, void (*locked)(void *context), void *context)
{
    tensor_lock_write(&averager->lock, locked, context);
}

void averager_unlock(struct averager *averager)
{
    tensor_unlock_write(&averager->lock);
}

void averager_retire(struct averager *averager)
{
    matchmaker_retire(averager->matchmaker);
    allreduce_service_retire(averager->allreduce);
    donor_retire(averager->donor);
}

struct averager_status averager_status(const struct averager *averager)
{
    return (struct averager_status){averager->lock.writer_is_busy, donor_upload_count(averager->donor)};
}

const struct part *averager_parts(const struct averager *averager, size_t *count)
{
    *count = averager->context.tensors.parts.count;
    return averager->context.tensors.parts.items;
}

uint64_t averager_round(const struct averager *averager)
{
    return averager->keys.round;
}

void averager_skip_round(struct averager *averager)
{
    averager->keys.round++;
}
