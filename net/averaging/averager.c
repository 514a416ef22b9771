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
    struct donor donor;
    bool may_be_behind; // its last step said must_download

    struct step *step;         // NULL unless one is running
    struct download *download; // likewise
    void (*stepped)(void *context, const struct step_report *report);
    void (*downloaded)(void *context, const struct download_report *report);
    bool (*wants_state)(void *context, double priority);
    void *callback_context;

    // The owner's lock for reading.
    struct read_lock_request reading;
    void (*may_read)(void *context);
    void *reader;
    bool is_read;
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
    averager->services.prober = prober_create(&averager->context);
    donor_init(&averager->donor, &averager->context, &averager->keys, &averager->lock);
    return averager;
}

void averager_free(struct averager *averager)
{
    if (!averager)
        return;
    matchmaker_free(averager->services.matchmaker);
    allreduce_service_free(averager->services.allreduce);
    agreement_service_free(averager->services.agreement);
    prober_free(averager->services.prober);
    donor_free(&averager->donor);
    averaging_context_free(&averager->context);
    free(averager);
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct averager *averager = context;
    averager->step = NULL;
    donor_note_step_end(&averager->donor);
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
    cache_drop_kept(&averager->donor.cache);
    donor_note_state(&averager->donor);
    averager->step = step_start(&averager->services, &own, request->context);
}

void averager_trigger(struct averager *averager, double weight)
{
    if (averager->step)
        step_trigger(averager->step, weight);
}

void averager_ask_to_wait(struct averager *averager, bool asks)
{
    averager->keys.asks_to_wait = asks;
}

void averager_set_revision(struct averager *averager, uint64_t revision)
{
    averager->keys.revision = revision;
    averager->keys.newest_revision = averager->keys.awaited_revision = 0;
    averager->may_be_behind = false;
}

void averager_set_group_bits(struct averager *averager, const char *bits)
{
    matchmaker_set_bits(averager->services.matchmaker, bits);
}

static void on_adopted(void *owner, const uint64_t *revision, const uint64_t *round)
{
    struct averager *averager = owner;
    if (revision)
        averager->keys.revision = *revision;
    if (round)
        matchmaker_set_round(averager->services.matchmaker, *round);
    averager->may_be_behind = false;
    averager->keys.newest_revision = 0;
    donor_note_state(&averager->donor);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    struct averager *averager = context;
    averager->download = NULL;
    averager->downloaded(averager->callback_context, report);
}

static bool wants_state(void *context, double priority)
{
    const struct averager *averager = context;
    return averager->wants_state(averager->callback_context, priority);
}

void averager_download(struct averager *averager, const struct download_request *request)
{
    struct download_services services = {&averager->context, &averager->donor, &averager->lock, on_adopted, averager};
    struct download_request own = *request;
    averager->downloaded = request->done;
    averager->callback_context = request->context;
    own.done = on_downloaded;
    own.context = averager;
    averager->wants_state = request->wants;
    own.wants = request->wants ? wants_state : NULL;
    averager->keys.newest_revision = 0;
    bool takes_any_revision = request->allows_older || request->wants;
    averager->download =
        download_start(&services, &own, takes_any_revision ? 0 : averager->keys.revision + averager->may_be_behind);
}

void averager_allow_sharing(struct averager *averager, bool is_allowed)
{
    donor_allow(&averager->donor, is_allowed);
}

void averager_set_priority(struct averager *averager, double priority)
{
    donor_set_priority(&averager->donor, priority);
}

void averager_set_state(struct averager *averager, struct span metadata, const struct tensor *tensors, size_t count)
{
    struct snapshot_cache *cache = &averager->donor.cache;
    local_state_clear(&cache->state);
    local_state_add_averaged(&cache->state, &averager->context);
    local_state_add(&cache->state, tensors, count);
    buffer_append(&cache->state.metadata, metadata);
    averager->donor.has_own_state = metadata.size > 0 || count > 0;
    cache_invalidate(cache);
}

void averager_ask_for_state(struct averager *averager, void (*ask)(void *context), void *context)
{
    averager->donor.cache.ask_owner = ask;
    averager->donor.cache.owner = context;
}

void averager_give_state(struct averager *averager, struct span metadata, const struct tensor *tensors, size_t count)
{
    struct local_state state = {0};
    local_state_add(&state, tensors, count);
    buffer_append(&state.metadata, metadata);
    cache_take_answer(&averager->donor.cache, &state, NULL);
    local_state_clear(&state);
}

void averager_withhold_state(struct averager *averager, const char *reason)
{
    cache_take_answer(&averager->donor.cache, NULL, reason);
}

void averager_share_state(struct averager *averager)
{
    donor_start(&averager->donor);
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
    cache_drop_kept(&averager->donor.cache);
    tensor_lock_write(&averager->lock, locked, context);
}

void averager_unlock(struct averager *averager)
{
    tensor_unlock_write(&averager->lock);
}

static void on_reading_granted(struct read_lock_request *request)
{
    struct averager *averager = CONTAINER_OF(request, struct averager, reading);
    averager->is_read = true;
    averager->may_read(averager->reader);
}

void averager_lock_reading(struct averager *averager, void (*locked)(void *context), void *context)
{
    averager->may_read = locked;
    averager->reader = context;
    averager->reading.granted = on_reading_granted;
    tensor_lock_read(&averager->lock, &averager->reading);
}

void averager_unlock_reading(struct averager *averager)
{
    bool was_read = averager->is_read;
    averager->is_read = false;
    list_remove(&averager->reading.link);
    if (was_read)
        tensor_unlock_read(&averager->lock);
}

void averager_retire(struct averager *averager)
{
    matchmaker_retire(averager->services.matchmaker);
    allreduce_service_retire(averager->services.allreduce);
    agreement_service_retire(averager->services.agreement);
    prober_retire(averager->services.prober);
    donor_retire(&averager->donor);
}

struct averager_status averager_status(const struct averager *averager)
{
    const struct key_manager *keys = &averager->keys;
    return (struct averager_status){.is_reducing = averager->lock.writer_is_busy,
                                    .revision = keys->revision,
                                    .upload_count = averager->donor.upload_count,
                                    .encoded_bytes = (double)averager->context.exchanged->encoded_bytes,
                                    .has_group = keys->has_group,
                                    .is_awaited = keys->has_group
                                                      ? allreduce_holds_streams(averager->services.allreduce)
                                                      : keys->awaited_revision == keys->revision + 1,
                                    .is_behind = keys->newest_revision > keys->revision};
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

const char *averager_group_bits(const struct averager *averager)
{
    return averager->keys.bits;
}

void averager_skip_round(struct averager *averager)
{
    averager->keys.has_sat_out = true;
    averager->keys.revision++; // its owner knows, so the state does not count as old
    matchmaker_set_round(averager->services.matchmaker, averager->keys.round + 1);
}
