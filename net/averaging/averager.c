// An averager owns the parts of this folder, and runs one step or download at a time.
#include "net/averaging/averager.h"

#include "net/averaging/state/donor.h"
#include "net/averaging/state/download.h"
#include "net/averaging/step.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

struct averager {
    struct averaging_context context;
    struct key_manager keys;
    struct tensor_lock lock;
    struct step_services services;
    struct donor *donor;
    bool may_be_behind; // its last step said must_download

    struct step *step;         // NULL unless one is running
    struct download *download; // likewise
    void (*stepped)(void *context, const struct step_report *report);
    void (*downloaded)(void *context, const char *error);
    void *callback_context;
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
    averager->services = (struct step_services){&averager->context, &averager->keys, &averager->lock};
    averager->services.matchmaker = matchmaker_create(&averager->context, &averager->keys);
    averager->services.allreduce = allreduce_service_create(&averager->context);
    averager->services.agreement = agreement_service_create(&averager->context);
    averager->donor = donor_create(&averager->context, &averager->keys, &averager->lock);
    return averager;
}

void averager_free(struct averager *averager)
{
    if (!averager)
        return;
    matchmaker_free(averager->services.matchmaker);
    allreduce_service_free(averager->services.allreduce);
    agreement_service_free(averager->services.agreement);
    donor_free(averager->donor);
    averaging_context_free(&averager->context);
    free(averager);
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct averager *averager = context;
    averager->step = NULL;
    if (report->member_count)
        averager->may_be_behind = report->must_download;
    averager->stepped(averager->callback_context, report);
}

void averager_step(struct averager *averager, const struct step_request *request)
{
    struct step_request own = *request;
    averager->stepped = request->done;
    averager->callback_context = request->context;
    own.done = on_stepped;
    own.context = averager;
    donor_note_step(averager->donor);
    averager->step = step_start(&averager->services, &own);
}

static void on_downloaded(void *owner, const struct download_result *result)
{
    struct averager *averager = owner;
    if (!result->error) {
        if (result->has_round) {
            averager->keys.revision = result->revision;
            matchmaker_set_round(averager->services.matchmaker, result->round);
        }
        averager->may_be_behind = false;
        donor_note_step(averager->donor);
        tensor_unlock_write(&averager->lock);
    }
    averager->download = NULL;
    averager->downloaded(averager->callback_context, result->error);
}

void averager_download(struct averager *averager, void (*done)(void *context, const char *error), void *context)
{
    averager->downloaded = done;
    averager->callback_context = context;
    averager->download =
        download_start(&averager->context, &averager->lock, averager->may_be_behind ? averager->keys.revision + 1 : 0,
                       on_downloaded, averager);
}

void averager_share_state(struct averager *averager)
{
    donor_start(averager->donor);
}

void averager_cancel(struct averager *averager)
{
    if (averager->step)
        step_cancel(averager->step);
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
    matchmaker_retire(averager->services.matchmaker);
    allreduce_service_retire(averager->services.allreduce);
    agreement_service_retire(averager->services.agreement);
    donor_retire(averager->donor);
}

struct averager_status averager_status(const struct averager *averager)
{
    return (struct averager_status){averager->lock.writer_is_busy, averager->keys.revision,
                                    donor_upload_count(averager->donor)};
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
    averager->keys.has_sat_out = true;
    averager->keys.revision++; // its owner knows, so the state does not count as old
    matchmaker_set_round(averager->services.matchmaker, averager->keys.round + 1);
}
