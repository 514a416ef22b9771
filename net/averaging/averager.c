// An averager, and its step: a check of its own values, matchmaking, and the all-reduce.
#include "net/averaging/internal.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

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

static void cut_into_parts(struct averager *averager, struct tensor *tensor)
{
    size_t count = tensor_count(tensor),
           capacity = part_capacity(averager->options.codec, averager->options.part_bytes);
    size_t part_count = MAX(divide_up(count, capacity), 1), probe_bytes = SHADOW_PROBES * sizeof(float);
    uint8_t *probes;
    tensor->data =
        averager->shadow ? payload_allocate(part_count * probe_bytes, &probes) : payload_retain(tensor->data);
    if (averager->shadow)
        memset(probes, 0, tensor->data->size);
    struct slice whole = tensor->data->slices[0];
    for (size_t i = 0; i < part_count; i++) {
        size_t size = MIN(capacity, count - i * capacity);
        struct slice bytes = averager->shadow ? (struct slice){whole.block, i * probe_bytes, probe_bytes}
                                              : (struct slice){whole.block, whole.offset + i * capacity * sizeof(float),
                                                               size * sizeof(float)};
        *ARRAY_APPEND(averager->parts) =
            (struct part){size,
                          bytes,
                          averager->shadow,
                          (size_t)(tensor - averager->tensors),
                          i * capacity,
                          averager->options.on_device && !averager->shadow ? &averager->device : NULL};
    }
}

struct averager *averager_create(struct dht *dht, const struct averager_options *options, const struct tensor *tensors,
                                 size_t count, bool shadow)
{
    struct averager *averager = NEW(struct averager);
    *averager = (struct averager){dht,
                                  dht_world(dht),
                                  *options,
                                  .random = world_random(dht_world(dht), options->prefix),
                                  .tensors = duplicate(tensors, count * sizeof *tensors),
                                  .first_parts = NEW_ARRAY(size_t, count + 1),
                                  .tensor_count = count,
                                  .shadow = shadow};
    averager->options.prefix = arena_print(&averager->arena, "%s", options->prefix);
    averager->join_name = arena_print(&averager->arena, "%s::%s.rpc_join_group", options->prefix, options->class_name);
    averager->reduce_name =
        arena_print(&averager->arena, "%s::%s.rpc_aggregate_part", options->prefix, options->class_name);
    averager->download_name =
        arena_print(&averager->arena, "%s::%s.rpc_download_state", options->prefix, options->class_name);
    snprintf(averager->bits, sizeof averager->bits, "%s", options->initial_group_bits);
    schema_hash(averager->schema, tensors, count, options->requires_grad);
    list_init(&averager->early_inlets);
    list_init(&averager->waiting_donations);
    for (size_t i = 0; i < count; i++) {
        cut_into_parts(averager, &averager->tensors[i]);
        averager->first_parts[i + 1] = averager->parts.count;
    }
    if (options->mode != MODE_CLIENT) {
        world_serve(averager->world, averager->join_name, HANDLER_STREAM, handle_join, averager);
        world_serve(averager->world, averager->reduce_name, HANDLER_STREAM, handle_reduce, averager);
    }
    return averager;
}

void averager_free(struct averager *averager)
{
    if (!averager)
        return;
    for (size_t i = 0; i < averager->tensor_count; i++)
        payload_release(averager->tensors[i].data);
    free(averager->tensors);
    free(averager->first_parts);
    free(averager->parts.items);
    arena_free(&averager->arena);
    free(averager);
}

static void finish(struct averager *averager, struct step_report report)
{
    struct step *step = averager->step;
    int64_t now_ns = world_now_ns(averager->world);
    struct error device_failure;
    // What a failed device has changed is not known.
    if (atomic_exchange(&averager->device.has_failed, false)) {
        report.status = step->group ? STEP_PARTIAL : STEP_FAILED;
        device_failure = averager->device.failure;
        report.cause = device_failure.message;
    }
    report.matchmaking_ns = (step->group ? step->formed_ns : now_ns) - step->started_ns;
    report.allreduce_ns = step->group ? now_ns - step->formed_ns : 0;
    report.members = step->group ? step->group->members : NULL;
    report.member_count = step->group ? step->group->count : 0;
    if (step->is_cancelled && report.status != STEP_FULL)
        report.cause = "it was cancelled";
    averager->round += step->group != NULL;
    averager->doubts_round &= !step->group;
    averager->step = NULL;
    inlets_settle_early(averager);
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

static void on_reduced(struct averager *averager, struct step_report report)
{
    const struct group *group = averager->step->group;
    struct buffer cause = {0};
    for (size_t i = 0; i < group->count; i++)
        if (group->members[i].loss && cause.size < 4 * KIB)
            buffer_print(&cause, "%s%s was lost: %s", cause.size ? "; " : "",
                         peer_id_to_text(&group->members[i].peer).text, group->members[i].loss);
    report.cause = cause.size ? buffer_text(&cause) : NULL;
    averager_let_go(averager);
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
    allreduce_start(averager, step->group, step->ends, averager->options.mode == MODE_AUX ? 0 : step->request.weight,
                    on_reduced);
}

// NULL if the members agree on who reduces what.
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
    bool agrees =
        shares_divide(averager->parts.items, averager->parts.count, bandwidths, group->count, meets_stock, step->ends);
    free(bandwidths);
    return !has_reducer ? "no member can reduce: all are clients or have the bandwidth 0"
           : !agrees ? "this peer has left the group: with these bandwidths, a stock member's shares depend on where "
                       "its solver stops; state none, or closer ones"
                     : NULL;
}

static void on_found(struct averager *averager, struct group *group, const char *story)
{
    struct step *step = averager->step;
    step->group = group;
    step->formed_ns = world_now_ns(averager->world);
    if (group)
        group_bits_advance(averager->bits, group->id, group->own, group->count, averager->options.target_group_size);
    const char *obstacle = group ? divide_work(averager, step) : story;
    if (obstacle)
        fail(averager, obstacle);
    else
        averager_hold(averager, reduce, averager);
}

static void check_values(struct job *job, struct device_queue *queue)
{
    struct step *step = CONTAINER_OF(job, struct step, check);
    step->is_finite = parts_are_finite(step->averager->parts.items, step->averager->parts.count, queue);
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
        search_start(step->averager, buffer_span(&step->gather), &step->request, on_found);
}

void averager_step(struct averager *averager, const struct step_request *request)
{
    struct step *step = averager->step = NEW(struct step);
    *step = (struct step){
        {check_values, on_checked, "check"}, averager, *request, .started_ns = world_now_ns(averager->world)};
    for (size_t i = 0; i < averager->parts.count; i++)
        step->check.bytes += (double)(averager->parts.items[i].count * sizeof(float));
    // A model that trains on a device comes here for the step, and goes back.
    step->check.staged_bytes = 2 * step->check.bytes;
    gather_write(&step->gather, &averager->options, request->user_data);
    donor_note_step(averager);
    averager_compute(averager, &step->check);
}

void averager_cancel(struct averager *averager)
{
    if (averager->step)
        averager->step->is_cancelled = true;
    if (averager->search)
        search_cancel(averager->search);
    if (averager->allreduce)
        allreduce_cancel(averager->allreduce);
    if (averager->download)
        download_cancel(averager->download);
}

const struct part *averager_parts(const struct averager *averager, size_t *count)
{
    *count = averager->parts.count;
    return averager->parts.items;
}

uint64_t averager_round(const struct averager *averager)
{
    return averager->round;
}

void averager_skip_round(struct averager *averager)
{
    averager->round++;
}
