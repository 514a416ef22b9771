#include "net/averaging/state/donor.h"

#include "net/wire/pack.h"
#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <math.h>

#define RECORD_LIFETIME_S 30.0
#define UNKNOWN_REVISION_PRIORITY 0.5

static const char NOT_SHARING[] = "it does not share its state";

bool donor_is_sharing(const struct donor *donor)
{
    return donor->is_started && donor->is_allowed && !donor->is_retired;
}

double donor_record_value(uint64_t revision, bool has_state)
{
    return fmax((double)revision, has_state ? UNKNOWN_REVISION_PRIORITY : 0);
}

static double value_to_publish(const struct donor *donor)
{
    if (!donor_is_sharing(donor))
        return NAN;
    if (!isnan(donor->priority))
        return donor->priority;
    return donor_record_value(donor->keys->revision, donor->has_state);
}

static void publish(void *argument, enum failure failure)
{
    struct donor *donor = argument;
    struct world *world = donor->context->world;
    if (failure)
        return;
    donor->published = value_to_publish(donor);
    donor->has_published_priority = !isnan(donor->priority);
    donor->published_ns = world_now_ns(world);
    // Only a later expiration replaces a record.
    donor->published_until_s =
        fmax(world_unix_time_s(world) + RECORD_LIFETIME_S, nextafter(donor->published_until_s, INFINITY));
    struct buffer subkey = {0}, value = {0};
    msgpack_packer packer = pack_into(&value);
    if (isnan(donor->published))
        msgpack_pack_nil(&packer);
    else if (donor->has_published_priority)
        msgpack_pack_double(&packer, donor->published);
    else if (donor->keys->revision)
        msgpack_pack_uint64(&packer, donor->keys->revision);
    else
        msgpack_pack_float(&packer, (float)donor->published);
    pack_own_subkey(donor->context, &subkey);
    averaging_store(donor->context,
                    (struct dht_record){averaging_key(donor->context, DONORS_KEY_NAME), buffer_span(&subkey),
                                        buffer_span(&value), donor->published_until_s});
    world_cancel(world, donor->renewal_timer);
    if (!isnan(donor->published))
        donor->renewal_timer = world_after(world, DONOR_RENEWAL_NS, publish, donor);
    buffer_free(&subkey);
    buffer_free(&value);
}

static void publish_if_changed(struct donor *donor, int64_t pause_ns)
{
    struct world *world = donor->context->world;
    double value = value_to_publish(donor);
    int64_t delay_ns = donor->published_ns + pause_ns - world_now_ns(world);
    if ((value == donor->published && donor->has_published_priority == !isnan(donor->priority)) ||
        (isnan(value) && isnan(donor->published)))
        return;
    if (delay_ns <= 0) {
        publish(donor, FAILURE_NONE);
        return;
    }
    world_cancel(world, donor->renewal_timer);
    donor->renewal_timer = world_after(world, delay_ns, publish, donor);
}

static void handle_offer(void *context, const struct request *request)
{
    const struct donor *donor = context;
    Pb__StateOffer offer = PB__STATE_OFFER__INIT;
    offer.revision = donor->keys->revision;
    offer.priority = isnan(donor->priority) ? 0 : donor->priority;
    offer.published = value_to_publish(donor);
    offer.has_state = donor->has_state;
    offer.is_downloading = donor->is_downloading;
    if (donor_is_sharing(donor))
        world_reply(donor->context->world, request->id, proto_pack(&offer.base));
    else
        world_refuse(donor->context->world, request->id, NOT_SHARING);
}

static void serve(struct donor *donor, bool is_on)
{
    const struct averaging_context *context = donor->context;
    world_serve(context->world, context->offer_handler, HANDLER_CALL, is_on ? handle_offer : NULL, donor);
    world_serve(context->world, context->pieces_handler, HANDLER_STREAM, is_on ? piece_server_handle : NULL, donor);
    world_serve(context->world, context->download_handler, HANDLER_STREAM, is_on ? stock_upload_handle : NULL, donor);
}

void donor_start(struct donor *donor)
{
    if (donor->is_started || donor->is_retired || !donor->is_allowed || donor->context->options.mode != MODE_NODE)
        return;
    donor->is_started = true;
    serve(donor, true);
    publish_if_changed(donor, 0);
}

void donor_allow(struct donor *donor, bool is_allowed)
{
    donor->is_allowed = is_allowed;
    donor_start(donor);
    publish_if_changed(donor, 0);
    if (!is_allowed)
        cache_refuse_waiting(&donor->cache, NOT_SHARING);
}

// An owner whose priority is its epoch has a new state whenever that changes.
void donor_set_priority(struct donor *donor, double priority)
{
    if (priority != donor->priority && !(isnan(priority) && isnan(donor->priority)))
        cache_invalidate(&donor->cache);
    donor->priority = priority;
    publish_if_changed(donor, 0);
}

void donor_note_state(struct donor *donor)
{
    donor->has_revised &= donor->keys->revision == donor->noted_revision;
    donor->noted_revision = donor->keys->revision;
    donor->has_state = true;
    donor_start(donor);
    publish_if_changed(donor, donor->has_revised ? PUBLISH_PAUSE_NS : 0);
}

void donor_note_step_end(struct donor *donor)
{
    int64_t now_ns = world_now_ns(donor->context->world);
    if (donor->keys->revision == donor->noted_revision)
        return;
    // The time up to a peer's first revision says nothing of the swarm's pace.
    donor->period_ns = donor->has_revised ? now_ns - donor->revised_ns : 0;
    donor->revised_ns = now_ns;
    donor->noted_revision = donor->keys->revision;
    publish_if_changed(donor, donor->has_revised ? PUBLISH_PAUSE_NS : 0);
    donor->has_revised = true;
}

void donor_retire(struct donor *donor)
{
    donor->is_retired = true;
    if (donor->is_started)
        serve(donor, false);
    cache_refuse_waiting(&donor->cache, NOT_SHARING);
    cache_drop_kept(&donor->cache);
    publish_if_changed(donor, 0);
    world_cancel(donor->context->world, donor->renewal_timer);
}

void donor_init(struct donor *donor, struct averaging_context *context, const struct key_manager *keys,
                struct tensor_lock *lock)
{
    *donor =
        (struct donor){context, keys, .priority = NAN, .is_allowed = context->options.shares_state, .published = NAN};
    cache_init(&donor->cache, context, keys, lock);
    list_init(&donor->piece_streams);
}

void donor_free(struct donor *donor)
{
    cache_free(&donor->cache);
}
