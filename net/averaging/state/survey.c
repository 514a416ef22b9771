#include "net/averaging/state/survey.h"

#include "net/averaging/group.h"
#include "net/averaging/state/donor.h"
#include "net/wire/pack.h"
#include "net/wire/proto.h"
#include "net/wire/state.pb-c.h"

#include <math.h>
#include <stdlib.h>

// No more are asked while this many are being asked or have answered.
#define ASKED_MAX 40
#define GRACE_MIN_NS (20 * NS_PER_MS)
#define QUERY_ROUND_TRIPS 8

struct listed_donor {
    struct survey *survey;
    struct peer_id peer;
    double published;
    uint64_t draw; // breaks ties at random
    handle query;
};

struct survey {
    struct averaging_context *context;
    const struct survey_events *events; // NULL after survey_end
    void *owner;
    ARRAY(struct listed_donor) donors; // in the order of asking
    size_t asked, pending, useful;
    double best_published; // of the useful answers
    int64_t began_ns;
    handle grace_timer;
    bool is_grace_over, is_ready;
    unsigned references; // the owner's, and one for each pending operation
};

static void release(struct survey *survey)
{
    if (--survey->references > 0)
        return;
    free(survey->donors.items);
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

static void report_if_ready(struct survey *survey)
{
    bool is_ready = survey->pending == 0 || survey->is_grace_over;
    for (size_t i = 0; i < survey->donors.count; i++)
        is_ready &= (i < survey->asked && !survey->donors.items[i].query) ||
                    survey->donors.items[i].published <= survey->best_published;
    if (!survey->events || survey->is_ready || !is_ready)
        return;
    survey->is_ready = true;
    survey->events->ready(survey->owner);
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
    if (!survey->events->offered(survey->owner, offer))
        return;
    survey->best_published = fmax(survey->best_published, offer->published);
    if (survey->useful++ > 0)
        return;
    survey->references++;
    survey->grace_timer =
        world_after(world, MAX(world_now_ns(world) - survey->began_ns, GRACE_MIN_NS), on_grace_over, survey);
}

static void ask_more(struct survey *survey);

static void on_answered(void *context, struct outcome outcome, struct payload *reply)
{
    struct listed_donor *donor = context;
    struct survey *survey = donor->survey;
    struct arena arena = {0};
    const Pb__StateOffer *offer = reply ? proto_unpack_payload(&pb__state_offer__descriptor, reply, &arena) : NULL;
    donor->query = 0;
    survey->pending--;
    if (survey->events && outcome.failure == FAILURE_UNSUPPORTED)
        take_offer(survey, &(struct offer){donor->peer, donor->published, .is_stock = true});
    else if (survey->events && offer && offer->revision < ROUND_MAX && !isnan(offer->priority) &&
             !isnan(offer->published))
        take_offer(survey, &(struct offer){donor->peer, offer->published, false, offer->revision, offer->priority,
                                           offer->has_state, offer->is_downloading});
    else if (survey->events)
        survey->events->failed(survey->owner, &donor->peer, reply ? outcome_of(FAILURE_MALFORMED) : outcome);
    arena_free(&arena);
    ask_more(survey);
    release(survey);
}

static void ask_more(struct survey *survey)
{
    const struct averaging_context *context = survey->context;
    while (survey->events && survey->asked < survey->donors.count) {
        struct listed_donor *donor = &survey->donors.items[survey->asked];
        size_t answered = donor->published > survey->best_published ? 0 : survey->useful;
        if (survey->pending + answered >= ASKED_MAX)
            break;
        survey->asked++;
        survey->pending++;
        survey->references++;
        donor->query = world_call(context->world, &(struct call){.to = &donor->peer,
                                                                 .name = context->offer_handler,
                                                                 .request = payload_copy_of((struct span){0}),
                                                                 .timeout_ns = context->options.silence_ns,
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
    for (size_t i = 0; survey->events && i < values->entries.count; i++) {
        struct dht_record record = dht_value_at(values, i);
        struct listed_donor donor = {survey, .published = NAN, .draw = random_next(&survey->context->random)};
        msgpack_unpacked value;
        if (unpack_value(&value, record.value)) {
            unpack_number(&value.data, &donor.published);
            msgpack_unpacked_destroy(&value);
        }
        if (!isnan(donor.published) && read_peer_subkey(record.subkey, &donor.peer) &&
            !peer_id_equal(&donor.peer, &survey->context->world->self) &&
            survey->events->is_wanted(survey->owner, &donor.peer))
            *ARRAY_APPEND(survey->donors) = donor;
    }
    if (survey->donors.count)
        qsort(survey->donors.items, survey->donors.count, sizeof *survey->donors.items, by_falling_value);
    survey->began_ns = world_now_ns(survey->context->world);
    ask_more(survey);
    release(survey);
}

struct survey *survey_start(struct averaging_context *context, const struct survey_events *events, void *owner)
{
    struct survey *survey = NEW(struct survey);
    *survey = (struct survey){context, events, owner, .best_published = -INFINITY, .references = 2};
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
        world_cancel(survey->context->world, survey->donors.items[i].query);
    release(survey);
}
