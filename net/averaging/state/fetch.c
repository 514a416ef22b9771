// A fetch as a whole: which snapshot it takes, who its sources are, and when it is over.
#include "net/averaging/state/capture.h"
#include "net/averaging/state/donor.h"
#include "net/averaging/state/source.h"

#include <stdlib.h>

// Each donor that is asked makes a snapshot, so a small state is asked of only a few.
#define DONORS_MIN 4
#define DONORS_MAX 64
#define BYTES_PER_DONOR (512 * KIB)
#define SOURCES_MAX 80
#define CHOICE_GRACE_MIN_NS (10 * NS_PER_MS)

static struct world *world_of(const struct fetch *fetch)
{
    return fetch->context->world;
}

void fetch_release(struct fetch *fetch)
{
    if (--fetch->references > 0)
        return;
    fetch->result.error = fetch->error.message;
    fetch->events->done(fetch->owner, &fetch->result);
    picker_free(&fetch->picker);
    snapshot_release(fetch->result.snapshot);
    snapshot_release(fetch->plan.earlier);
    free(fetch);
}

static void measure_rate(struct fetch *fetch)
{
    struct fetch_result *result = &fetch->result;
    int64_t now_ns = world_now_ns(world_of(fetch));
    result->duration_ns = now_ns - fetch->began_ns;
    result->bytes_per_s = (double)result->wanted_bytes / to_seconds(MAX(result->duration_ns, 1));
    if (fetch->last_quarter_ns && now_ns > fetch->last_quarter_ns)
        result->bytes_per_s =
            MAX(result->bytes_per_s, (double)fetch->last_quarter_bytes / to_seconds(now_ns - fetch->last_quarter_ns));
}

static void end(struct fetch *fetch, int outcome, const char *error)
{
    struct fetch_result *result = &fetch->result;
    if (fetch->state == ENDING)
        return;
    fetch->state = ENDING;
    result->outcome = outcome;
    error_set(&fetch->error, "%s", error);
    if (result->entry)
        result->entry->fellow_came = NULL;
    if (outcome == FETCH_COMPLETE) {
        measure_rate(fetch);
    } else if (result->entry) {
        cache_let_go(fetch->plan.cache, result->entry);
        result->entry = NULL;
    }
    LIST_EACH (source, &fetch->sources, struct source, link) {
        result->is_reducing |= source->is_reducing && source->is_chosen;
        source_drop(source, NULL);
    }
    world_cancel(world_of(fetch), fetch->ticker);
    world_cancel(world_of(fetch), fetch->choice_timer);
    world_cancel(world_of(fetch), fetch->wake_timer);
}

void fetch_cancel(struct fetch *fetch)
{
    end(fetch, FETCH_ENDED, "it was cancelled");
}

static handle start_timer(struct fetch *fetch, int64_t delay_ns, timer_fn *done)
{
    fetch->references++;
    return world_after(world_of(fetch), delay_ns, done, fetch);
}

static void request_everywhere(struct fetch *fetch)
{
    LIST_EACH (source, &fetch->sources, struct source, link)
        source_request(source);
}

static void on_woken(void *context, enum failure failure)
{
    struct fetch *fetch = context;
    if (!failure) {
        fetch->wake_ns = NEVER_NS;
        request_everywhere(fetch);
    }
    fetch_release(fetch);
}

void fetch_wake_at(struct fetch *fetch, int64_t time_ns)
{
    if (time_ns >= fetch->wake_ns || fetch->state != FETCHING)
        return;
    fetch->wake_ns = time_ns;
    world_cancel(world_of(fetch), fetch->wake_timer);
    fetch->wake_timer = start_timer(fetch, MAX(time_ns - world_now_ns(world_of(fetch)), 0), on_woken);
}

void fetch_take_piece(struct fetch *fetch, uint32_t piece, struct payload *data)
{
    struct snapshot *snapshot = fetch->result.snapshot;
    if (snapshot->data[piece]) {
        payload_release(data);
        return;
    }
    snapshot_put(snapshot, piece, data);
    if (fetch->state != FETCHING)
        return;
    cache_note_piece(fetch->result.entry);
    if (!fetch->last_quarter_ns && snapshot->missing_bytes <= fetch->result.wanted_bytes / 4) {
        fetch->last_quarter_ns = world_now_ns(world_of(fetch));
        fetch->last_quarter_bytes = snapshot->missing_bytes;
    }
    if (snapshot_is_complete(snapshot))
        end(fetch, FETCH_COMPLETE, "");
}

static bool has_source(const struct fetch *fetch, const struct peer_id *peer)
{
    LIST_EACH (source, &fetch->sources, struct source, link)
        if (peer_id_equal(&source->peer, peer))
            return true;
    return peer_id_equal(peer, &world_of(fetch)->self);
}

void fetch_add_fellow(void *context, const struct peer_id *peer)
{
    struct fetch *fetch = context;
    if (!fetch->context->options.acts_as_stock && fetch->state == FETCHING && fetch->source_count < SOURCES_MAX &&
        !has_source(fetch, peer))
        source_start(fetch, peer, true);
}

void fetch_add_donor(struct fetch *fetch, const struct peer_id *peer)
{
    size_t bytes =
        fetch->state == FETCHING ? fetch->result.snapshot->missing_bytes : tensor_set_bytes(&fetch->context->tensors);
    size_t most = fetch->context->options.acts_as_stock ? 1 : MIN(MAX(bytes / BYTES_PER_DONOR, DONORS_MIN), DONORS_MAX);
    if (fetch->state != ENDING && fetch->source_count < most && !has_source(fetch, peer))
        source_start(fetch, peer, false);
}

static void on_matched(void *owner, struct snapshot *snapshot, const char *error)
{
    struct fetch *fetch = owner;
    struct fetch_result *result = &fetch->result;
    result->wanted_bytes = result->snapshot->missing_bytes;
    for (size_t i = 0; i < result->snapshot->held_count; i++)
        result->held_bytes += result->snapshot->pieces[result->snapshot->held[i]].size;
    if (!snapshot)
        end(fetch, FETCH_ENDED, error);
    else if ((double)snapshot->missing_bytes > fetch->plan.most_bytes)
        end(fetch, FETCH_TOO_LARGE, "");
    if (fetch->state == MATCHING) {
        fetch->state = FETCHING;
        fetch->began_ns = world_now_ns(world_of(fetch));
        picker_init(&fetch->picker, result->snapshot, &fetch->context->random);
        result->entry = cache_hold(fetch->plan.cache, result->snapshot);
        result->entry->fellow_came = fetch_add_fellow;
        result->entry->context = fetch;
        if (snapshot_is_complete(result->snapshot))
            end(fetch, FETCH_COMPLETE, "");
        LIST_EACH (source, &fetch->sources, struct source, link)
            if (source->is_chosen)
                source_activate(source);
        fetch_reconsider(fetch);
    }
    fetch_release(fetch);
}

// Donors whose bits differ from the chosen ones are never mixed in.
static void sort_in(struct fetch *fetch, struct source *source)
{
    source->is_chosen = checksum_equal(&source->digest, &fetch->result.snapshot->digest);
    payload_release(source->manifest);
    source->manifest = NULL;
    if (!source->is_chosen)
        source_drop(source, NULL);
    else if (fetch->state == FETCHING)
        source_activate(source);
}

static size_t count_alike(const struct fetch *fetch, const struct source *source)
{
    size_t count = 0;
    LIST_EACH (other, &fetch->sources, struct source, link)
        count += other->manifest && checksum_equal(&other->digest, &source->digest);
    return count;
}

// The donors were added in random order, so downloads spread over those that tie.
static struct source *best_source(const struct fetch *fetch)
{
    struct source *best = NULL;
    LIST_EACH (source, &fetch->sources, struct source, link)
        if (source->manifest &&
            (!best || source->revision > best->revision ||
             (source->revision == best->revision && count_alike(fetch, source) > count_alike(fetch, best))))
            best = source;
    return best;
}

static void choose(struct fetch *fetch)
{
    struct fetch_result *result = &fetch->result;
    for (struct source *best; !result->snapshot && (best = best_source(fetch));) {
        struct error error = {"it sent a malformed manifest"};
        struct snapshot *snapshot = snapshot_read(best->manifest);
        if (snapshot && fetch->events->accepts(fetch->owner, snapshot, &error)) {
            result->snapshot = snapshot;
            result->revision = best->revision;
            result->round = best->round;
        } else {
            snapshot_release(snapshot);
            source_drop(best, error.message);
        }
    }
    if (!result->snapshot)
        return;
    fetch->state = MATCHING;
    LIST_EACH (source, &fetch->sources, struct source, link)
        if (source->manifest)
            sort_in(fetch, source);
    if (fetch->plan.earlier)
        snapshot_reuse(result->snapshot, fetch->plan.earlier);
    snapshot_release(fetch->plan.earlier);
    fetch->plan.earlier = NULL;
    fetch->references++;
    capture_matching(fetch->context, &fetch->plan.cache->state, result->snapshot, on_matched, fetch);
}

static void on_choice_due(void *context, enum failure failure)
{
    struct fetch *fetch = context;
    fetch->choice_timer = 0;
    if (!failure && fetch->state == CHOOSING)
        choose(fetch);
    fetch_release(fetch);
}

void fetch_take_manifest(struct fetch *fetch, struct source *source)
{
    int64_t elapsed_ns = world_now_ns(world_of(fetch)) - fetch->began_ns;
    // The first manifest may have waited out a long step, which says nothing of how far apart the donors are.
    int64_t grace_ns = MIN(elapsed_ns, elapsed_ns / 8 + 2 * world_typical_round_trip_ns(world_of(fetch)));
    if (source->revision < fetch->plan.least_revision)
        source_drop(source, "its state is older than it had offered");
    else if (fetch->state != CHOOSING)
        sort_in(fetch, source);
    else if (!fetch->choice_timer)
        fetch->choice_timer = start_timer(fetch, MAX(MIN(grace_ns, NS_PER_S), CHOICE_GRACE_MIN_NS), on_choice_due);
    if (fetch->state == CHOOSING)
        fetch_reconsider(fetch);
}

void fetch_reconsider(struct fetch *fetch)
{
    bool awaits_manifest = false;
    LIST_EACH (source, &fetch->sources, struct source, link)
        awaits_manifest |= !source->manifest;
    if (fetch->state == CHOOSING && !awaits_manifest)
        choose(fetch);
    if (fetch->state != MATCHING && fetch->source_count == 0)
        end(fetch, FETCH_FAILED, "");
    fetch_wake_at(fetch, world_now_ns(world_of(fetch)));
}

// Fellows that have lost their donors too will never have the rest.
static bool is_stuck(const struct fetch *fetch)
{
    LIST_EACH (source, &fetch->sources, struct source, link)
        if (source->has_all || !source->is_chosen)
            return false;
    return fetch->state == FETCHING && fetch->request_count == 0;
}

static void tick(void *context, enum failure failure)
{
    struct fetch *fetch = context;
    int64_t silence_ns = fetch->context->options.silence_ns;
    if (failure)
        end(fetch, FETCH_ENDED, outcome_of(failure).detail);
    LIST_EACH (source, &fetch->sources, struct source, link)
        if (peer_watch_is_silent(&source->watch, world_of(fetch), &source->peer,
                                 source->has_all ? silence_ns : DONOR_SILENCE_FACTOR * silence_ns, EVIDENCE_BULK))
            source_drop(source, "it fell silent");
    if (is_stuck(fetch))
        end(fetch, FETCH_FAILED, "");
    if (fetch->state != ENDING) {
        fetch->ticker = start_timer(fetch, silence_ns / CHECKS_PER_TIMEOUT, tick);
        fetch->events->ticked(fetch->owner);
    }
    fetch_release(fetch);
}

struct fetch *fetch_start(struct averaging_context *context, const struct fetch_plan *plan,
                          const struct fetch_events *events, void *owner)
{
    struct fetch *fetch = NEW(struct fetch);
    *fetch =
        (struct fetch){context, *plan, events, owner, .began_ns = world_now_ns(context->world), .wake_ns = NEVER_NS};
    if (plan->earlier)
        snapshot_retain(plan->earlier);
    list_init(&fetch->sources);
    fetch->ticker = start_timer(fetch, context->options.silence_ns / CHECKS_PER_TIMEOUT, tick);
    return fetch;
}
