#include "net/averaging/state/survey.h"

#include "net/averaging/group.h"
#include "net/averaging/state/donor.h"
#include "net/marks.h"
#include "net/wire/pack.h"
#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <math.h>
#include <stdlib.h>

// No more are asked while this many are being asked or have answered.
#define ASKED_MAX 64
#define UNLISTED_MAX 64
#define GRACE_MIN_NS (20 * NS_PER_MS)
#define QUERY_ROUND_TRIPS 8

struct listed_donor {
    struct survey *survey;
    struct peer_id peer;
    double published;    // INFINITY for a peer of the routing table, which has no record
    bool hides_revision; // its record is a priority
    bool is_unlisted;
    uint64_t draw; // breaks ties at random
    handle query;
};

struct survey {
    struct averaging_context *context;
    const struct survey_events *events; // NULL after survey_end
    void *owner;
    uint64_t least_revision;
    struct listed_donor *donors; // in the order of asking, with room for the unlisted
    size_t count, asked, pending, useful;
    double best_published, best_revision; // of the useful answers; the second as a record would say it
    int64_t began_ns;
    handle grace_timer;
    bool is_state_listed, is_state_offered, has_asked_unlisted, is_grace_over, is_ready;
    unsigned references; // the owner's, and one for each pending operation
};

static void release(struct survey *survey)
{
    if (--survey->references > 0)
        return;
    free(survey->donors);
    free(survey);
}

static int compare_numbers(double a, double b)
{
    return (a > b) - (a < b);
}

int offer_compare(const struct offer *a, const struct offer *b)
{
    if (a->revision != b->revision)
        return a->revision > b->revision ? 1 : -1;
    if (a->priority != b->priority || a->revision > 0)
        return compare_numbers(a->priority, b->priority);
    return a->has_state != b->has_state ? a->has_state - b->has_state : b->is_downloading - a->is_downloading;
}

static bool is_wanted(const struct survey *survey, const struct peer_id *peer)
{
    return !peer_id_equal(peer, &survey->context->world->self) && survey->events->is_wanted(survey->owner, peer);
}

// They take the places of those that have not been asked.
static void add_unlisted(struct survey *survey)
{
    struct peer_id peers[UNLISTED_MAX];
    struct dht_id key = averaging_key(survey->context, DONORS_KEY_NAME);
    size_t count = dht_known_peers(survey->context->dht, &key, peers, UNLISTED_MAX);
    survey->has_asked_unlisted = true;
    survey->count = survey->asked;
    for (const struct peer_id *peer = peers; peer < peers + count; peer++) {
        bool is_new = is_wanted(survey, peer);
        for (size_t i = 0; is_new && i < survey->asked; i++)
            is_new = !peer_id_equal(&survey->donors[i].peer, peer);
        if (is_new)
            survey->donors[survey->count++] = (struct listed_donor){survey, *peer, INFINITY, .is_unlisted = true};
    }
}

// A priority is compared with the priorities that have answered, so that only the highest of many are asked.
static bool promises_more(const struct survey *survey, const struct listed_donor *donor)
{
    return donor->published > (donor->hides_revision ? survey->best_published : survey->best_revision);
}

static void ask_more(struct survey *survey);

static void report_if_ready(struct survey *survey)
{
    bool is_ready = survey->pending == 0 || survey->is_grace_over;
    for (size_t i = 0; i < survey->count; i++) {
        const struct listed_donor *donor = &survey->donors[i];
        is_ready &= !(donor->query && donor->hides_revision) &&
                    ((i < survey->asked && !donor->query) || !promises_more(survey, donor));
    }
    if (!survey->events || !survey->events->ready || survey->is_ready || !is_ready)
        return;
    if (!survey->is_state_offered && !survey->has_asked_unlisted) {
        add_unlisted(survey);
        ask_more(survey);
        return;
    }
    survey->is_ready = true;
    survey->events->ready(survey->owner, !survey->is_state_listed && !survey->is_state_offered);
}

static void on_grace_over(void *context, enum failure failure)
{
    (void)failure;
    struct survey *survey = context;
    survey->is_grace_over = true;
    report_if_ready(survey);
    release(survey);
}

static void take_offer(struct survey *survey, const struct offer *offer)
{
    struct world *world = survey->context->world;
    survey->is_state_offered |= offer->is_stock || offer->has_state || offer->published > 0;
    if (!survey->events->offered(survey->owner, offer))
        return;
    survey->best_published = fmax(survey->best_published, offer->published);
    if (!offer->is_stock)
        survey->best_revision = fmax(survey->best_revision, donor_record_value(offer->revision, offer->has_state));
    if (survey->useful++ > 0)
        return;
    survey->references++;
    survey->grace_timer =
        world_after(world, MAX(world_now_ns(world) - survey->began_ns, GRACE_MIN_NS), on_grace_over, survey);
}

static void on_answered(void *context, struct outcome outcome, struct payload *reply)
{
    struct listed_donor *donor = context;
    struct survey *survey = donor->survey;
    struct arena arena = {0};
    const Pb__StateOffer *offer = reply ? proto_unpack_payload(&pb__state_offer__descriptor, reply, &arena) : NULL;
    donor->query = 0;
    survey->pending--;
    mark_if(donor->is_unlisted && offer && offer->has_state, MARK_UNLISTED_DONOR);
    if (survey->events && !donor->is_unlisted && outcome.failure == FAILURE_UNSUPPORTED)
        take_offer(survey, &(struct offer){donor->peer, donor->published, .is_stock = true});
    else if (survey->events && offer && offer->revision < ROUND_MAX && !isnan(offer->priority) &&
             !isnan(offer->published))
        take_offer(survey, &(struct offer){donor->peer, offer->published, false, offer->revision, offer->priority,
                                           offer->has_state, offer->is_downloading});
    else if (survey->events && survey->events->failed && !donor->is_unlisted)
        survey->events->failed(survey->owner, &donor->peer, reply ? outcome_of(FAILURE_MALFORMED) : outcome);
    arena_free(&arena);
    ask_more(survey);
    release(survey);
}

static bool is_more_promised(const struct survey *survey)
{
    for (size_t i = survey->asked; i < survey->count; i++)
        if (promises_more(survey, &survey->donors[i]))
            return true;
    return false;
}

static void ask_more(struct survey *survey)
{
    const struct averaging_context *context = survey->context;
    while (survey->events && survey->asked < survey->count) {
        struct listed_donor *donor = &survey->donors[survey->asked];
        if (survey->pending + (is_more_promised(survey) ? 0 : survey->useful) >= ASKED_MAX)
            break;
        int64_t timeout_ns = donor->is_unlisted ? context->options.request_timeout_ns : context->options.silence_ns;
        survey->asked++;
        survey->pending++;
        survey->references++;
        donor->query = world_call(context->world, &(struct call){.to = &donor->peer,
                                                                 .name = context->offer_handler,
                                                                 .request = payload_copy_of((struct span){0}),
                                                                 .timeout_ns = timeout_ns,
                                                                 .done = on_answered,
                                                                 .context = donor,
                                                                 .round_trips = QUERY_ROUND_TRIPS});
    }
    report_if_ready(survey);
}

static int by_falling_value(const void *a, const void *b)
{
    const struct listed_donor *first = a, *second = b;
    return first->published != second->published ? compare_numbers(second->published, first->published)
                                                 : (first->draw > second->draw) - (first->draw < second->draw);
}

static void on_listed(void *context, const struct dht_value *values, size_t count)
{
    (void)count;
    struct survey *survey = context;
    survey->donors = NEW_ARRAY(struct listed_donor, values->entries.count + UNLISTED_MAX);
    for (size_t i = 0; survey->events && i < values->entries.count; i++) {
        struct dht_record record = dht_value_at(values, i);
        struct listed_donor donor = {survey, .published = NAN, .draw = random_next(&survey->context->random)};
        msgpack_unpacked value;
        if (unpack_value(&value, record.value)) {
            unpack_number(&value.data, &donor.published);
            donor.hides_revision = value.data.type == MSGPACK_OBJECT_FLOAT64;
            msgpack_unpacked_destroy(&value);
        }
        survey->is_state_listed |= donor.published > 0;
        bool is_too_old =
            !donor.hides_revision && survey->least_revision && donor.published < (double)survey->least_revision;
        if (!isnan(donor.published) && !is_too_old && read_peer_subkey(record.subkey, &donor.peer) &&
            is_wanted(survey, &donor.peer))
            survey->donors[survey->count++] = donor;
    }
    qsort(survey->donors, survey->count, sizeof *survey->donors, by_falling_value);
    survey->began_ns = world_now_ns(survey->context->world);
    ask_more(survey);
    release(survey);
}

struct survey *survey_start(struct averaging_context *context, uint64_t least_revision,
                            const struct survey_events *events, void *owner)
{
    struct survey *survey = NEW(struct survey);
    *survey = (struct survey){
        context,        events, owner, least_revision, .best_published = -INFINITY, .best_revision = -INFINITY,
        .references = 2};
    struct dht_id key = averaging_key(context, DONORS_KEY_NAME);
    dht_get(context->dht, &key, 1, true, on_listed, survey);
    return survey;
}

void survey_end(struct survey *survey)
{
    if (!survey)
        return;
    survey->events = NULL;
    world_cancel(survey->context->world, survey->grace_timer);
    for (size_t i = 0; i < survey->asked; i++)
        world_cancel(survey->context->world, survey->donors[i].query);
    release(survey);
}
