#include "net/averaging/state/download.h"

#include "net/averaging/state/adoption.h"
#include "net/averaging/state/capture.h"
#include "net/averaging/state/fetch.h"
#include "net/averaging/state/stock_fetch.h"
#include "net/averaging/state/survey.h"
#include "net/marks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

// Each pass of a joiner that can keep up ends earlier in the swarm's round than the one before.
#define PASSES_MAX 8
#define SURVEYS_MAX 1000
// A released donor refuses a fifth download, and is asked again after this pause.
#define BUSY_PAUSE_NS NS_PER_S
// So many deaths may have taken all replicas of the donors' records.
#define DEATHS_OF_A_RECORD 5
#define BLANK_PAUSE_NS (2 * NS_PER_S)
// A shorter transfer is mostly round trips, and says little of the link.
#define MEASURABLE_NS (2 * NS_PER_S)

struct exclusion {
    struct peer_id peer;
    bool is_for_good; // else it is asked again in the next survey
};

struct download {
    struct download_services services;
    struct download_request request;
    uint64_t least_revision;
    bool takes_any_state, is_cancelled;
    unsigned survey_count;
    int64_t began_ns, surveyed_ns;

    // At most one of these three runs, beside the survey.
    struct fetch *fetch;
    handle stock_stream, pause;
    struct survey *survey;
    ARRAY(struct offer) offers;
    struct offer best;
    ARRAY(struct exclusion) excluded;
    ARRAY(struct peer_id) suppliers; // of the state that is being fetched
    struct error last_failure;

    struct snapshot *earlier; // what an unfinished or outdated pass has fetched
    struct fetch_result pass; // the latest complete one
    bool has_round, has_revision;
    bool has_had_offer, has_outwaited_step;
    double bytes_per_s; // as last measured, or 0

    struct download_report report;
    ARRAY(struct download_source) sources;
    struct local_state state;
};

static struct averaging_context *context_of(const struct download *download)
{
    return download->services.context;
}

static struct snapshot_cache *cache_of(const struct download *download)
{
    return &download->services.donor->cache;
}

static void end_survey(struct download *download)
{
    survey_end(download->survey);
    download->survey = NULL;
    download->offers.count = 0;
}

// It has succeeded if any pass has written a state, and `error` then does not count.
static void finish(struct download *download, const char *error)
{
    struct download_report *report = &download->report;
    end_survey(download);
    report->error = report->passes ? NULL : error;
    report->rounds_behind = download->pass.newest_revision - MIN(download->pass.newest_revision, report->revision);
    report->sources = download->sources.items;
    report->source_count = download->sources.count;
    report->metadata = buffer_span(&download->state.metadata);
    report->tensors = download->state.tensors.items;
    report->tensor_count = download->state.tensors.count;
    download->services.donor->is_downloading = false;
    download->request.done(download->request.context, report);
    snapshot_release(download->earlier);
    local_state_clear(&download->state);
    free(download->offers.items);
    free(download->excluded.items);
    free(download->suppliers.items);
    free(download->sources.items);
    free(download);
}

static bool is_cut_off(const struct download *download)
{
    struct dht_status status = dht_status(context_of(download)->dht);
    return status.nodes == 0 && status.silent_peers > 0;
}

static void fail_for_lack_of_donors(struct download *download)
{
    struct error error = download->last_failure;
    if (download->excluded.count)
        error_prefix(&error, "none of %zu donors gave its state", download->excluded.count);
    else if (is_cut_off(download))
        error_set(&error, "no donor can be found, since all peers that this one knew have stopped answering");
    else
        error_set(&error, "no peer under the prefix %s shares its state", context_of(download)->options.prefix);
    if (download->least_revision > download->services.donor->keys->revision)
        error_prefix(&error, "no newer state was found, so this peer goes on from its last committed one");
    download->report.is_newest = (download->least_revision > 0 || download->request.wants) && !download->has_had_offer;
    finish(download, error.message);
}

static struct exclusion *exclusion_of(const struct download *download, const struct peer_id *peer)
{
    for (size_t i = 0; i < download->excluded.count; i++)
        if (peer_id_equal(&download->excluded.items[i].peer, peer))
            return &download->excluded.items[i];
    return NULL;
}

static bool is_wanted(void *owner, const struct peer_id *peer)
{
    const struct exclusion *exclusion = exclusion_of(owner, peer);
    return !exclusion || !exclusion->is_for_good;
}

static void note_failure(struct download *download, const struct peer_id *peer, const char *cause, bool is_for_good)
{
    if (!is_wanted(download, peer))
        return;
    struct exclusion *exclusion = exclusion_of(download, peer);
    *(exclusion ? exclusion : ARRAY_APPEND(download->excluded)) = (struct exclusion){*peer, is_for_good};
    error_set(&download->last_failure, "the last was %s: %s", peer_id_to_text(peer).text, cause);
}

static void exclude(struct download *download, const struct peer_id *peer, const char *cause)
{
    note_failure(download, peer, cause, true);
}

static void credit(struct download *download, const struct peer_id *peer, size_t bytes)
{
    size_t place = 0;
    while (place < download->sources.count && !peer_id_equal(&download->sources.items[place].peer, peer))
        place++;
    if (place == download->sources.count)
        *ARRAY_APPEND(download->sources) = (struct download_source){*peer};
    download->sources.items[place].bytes += bytes;
}

static void start_survey(struct download *download);

static void keep_as_earlier(struct download *download, struct snapshot *snapshot)
{
    snapshot_release(download->earlier);
    download->earlier = snapshot ? snapshot_retain(snapshot) : NULL;
}

static void note_too_slow(struct download *download, size_t changed_bytes)
{
    mark_reached(MARK_CANNOT_KEEP_UP);
    download->report.bytes_per_s = download->bytes_per_s;
    download->report.needed_bytes_per_s = (double)changed_bytes / to_seconds(download->pass.period_ns);
}

static bool should_catch_up(struct download *download)
{
    const struct fetch_result *pass = &download->pass;
    // A step that is under way would leave this peer behind at once. But a swarm may always be in one.
    bool awaits_step = pass->is_reducing && !download->has_outwaited_step;
    download->has_outwaited_step |= awaits_step;
    if (download->is_cancelled || download->request.allows_older || download->report.passes == PASSES_MAX ||
        !download->has_revision || (pass->newest_revision <= pass->revision && !awaits_step))
        return false;
    if (download->report.passes == 1 || pass->period_ns == 0 || pass->duration_ns < pass->period_ns)
        return true;
    if (pass->duration_ns >= MEASURABLE_NS &&
        download->bytes_per_s * to_seconds(pass->period_ns) > (double)pass->wanted_bytes)
        return true; // its link has become faster
    download->bytes_per_s = (double)pass->wanted_bytes / to_seconds(pass->duration_ns);
    note_too_slow(download, pass->wanted_bytes);
    return false;
}

// What has not gone into the owner's own tensors is served from the snapshot, until the owner has had its turn.
static void take_state(struct download *download, struct local_state *state)
{
    struct snapshot_cache *cache = cache_of(download);
    const struct fetch_result *pass = &download->pass;
    struct download_report *report = &download->report;
    report->passes++;
    report->has_revision = download->has_revision;
    report->revision = pass->revision;
    report->written_count = adoption_target_count(context_of(download), &cache->state, pass->snapshot);
    report->reused_bytes += pass->held_bytes;
    local_state_clear(&download->state);
    download->state = *state;
    *state = (struct local_state){0};
    bool is_all_written = report->written_count == pass->snapshot->tensor_count &&
                          report->written_count == cache->state.tensors.count && !cache->ask_owner;
    if (is_all_written && download->services.donor->has_own_state) {
        cache->state.metadata.size = 0;
        buffer_append(&cache->state.metadata, pass->snapshot->metadata);
    }
    download->services.adopted(download->services.owner, download->has_revision ? &pass->revision : NULL,
                               download->has_round ? &pass->round : NULL);
    bool has_more = !download->best.is_stock && pass->snapshot->metadata.size != cache->state.metadata.size;
    cache_adopt(cache, pass->entry, !is_all_written || has_more);
    tensor_unlock_write(download->services.lock);
}

static void on_adopted(void *owner, enum adoption_outcome outcome, struct local_state *state, const char *error)
{
    struct download *download = owner;
    if (outcome == ADOPTION_DONE)
        take_state(download, state);
    else
        cache_let_go(cache_of(download), download->pass.entry);
    for (size_t i = 0; outcome == ADOPTION_REFUSED && i < download->suppliers.count; i++)
        exclude(download, &download->suppliers.items[i], error);
    if (outcome == ADOPTION_BROKEN || outcome == ADOPTION_STOPPED) {
        download->report.passes = outcome == ADOPTION_BROKEN ? 0 : download->report.passes;
        finish(download, error);
    } else if (outcome == ADOPTION_REFUSED) {
        start_survey(download);
    } else if (should_catch_up(download)) {
        mark_reached(MARK_CATCH_UP_PASS);
        download->least_revision = download->pass.revision + (download->pass.newest_revision > download->pass.revision);
        start_survey(download);
    } else {
        finish(download, NULL);
    }
}

static void adopt(struct download *download)
{
    keep_as_earlier(download, download->pass.snapshot);
    adoption_start(context_of(download), download->services.lock, &cache_of(download)->state, download->pass.snapshot,
                   on_adopted, download);
}

static bool accepts(void *owner, const struct snapshot *snapshot, struct error *error)
{
    const struct download *download = owner;
    const struct averaging_context *context = context_of(download);
    // Only an owner that knows the layout can tell the averaged tensors among those that another's has given.
    if (download->takes_any_state && snapshot->averaged_count == 0)
        return true;
    size_t count = snapshot->averaged_count ? snapshot->averaged_count : snapshot->tensor_count;
    return adoption_fits(context, snapshot->tensors, count, error) &&
           (count == context->tensors.tensor_count || adoption_fits_tensor(context, count - 1, NULL, error));
}

// A source that had sent pieces before it failed may be tried again, since that cannot go on for ever. So may a
// fellow, which has promised nothing.
static void on_source_ended(void *owner, const struct peer_id *peer, size_t bytes, bool is_chosen, bool is_fellow,
                            const char *failure)
{
    struct download *download = owner;
    if (failure)
        note_failure(download, peer, failure, bytes == 0 && !is_fellow);
    if (is_chosen && (bytes > 0 || !failure)) {
        *ARRAY_APPEND(download->suppliers) = *peer;
        credit(download, peer, bytes);
    }
}

static void on_fetched(void *owner, const struct fetch_result *result)
{
    struct download *download = owner;
    uint64_t newest_revision = MAX(download->pass.newest_revision, result->newest_revision);
    download->fetch = NULL;
    end_survey(download);
    if (result->outcome == FETCH_COMPLETE) {
        download->pass = *result;
        download->has_round = download->has_revision = true;
        download->bytes_per_s = result->duration_ns >= MEASURABLE_NS ? result->bytes_per_s : download->bytes_per_s;
    }
    download->pass.newest_revision = newest_revision;
    if (result->outcome == FETCH_TOO_LARGE)
        note_too_slow(download, result->wanted_bytes);
    if (result->outcome == FETCH_COMPLETE) {
        adopt(download);
    } else if (result->outcome == FETCH_FAILED) {
        mark_reached(MARK_NEXT_DONOR);
        if (result->snapshot)
            keep_as_earlier(download, result->snapshot);
        start_survey(download);
    } else {
        finish(download, result->error);
    }
}

static void on_stock_state_cut(void *owner, struct snapshot *snapshot, const char *error)
{
    struct download *download = owner;
    if (!snapshot) {
        exclude(download, &download->best.peer, error);
        start_survey(download);
        return;
    }
    download->pass.snapshot = snapshot;
    download->pass.entry = cache_hold(cache_of(download), snapshot);
    size_t bytes = 0;
    for (size_t i = 0; i < snapshot->piece_count; i++)
        bytes += snapshot->pieces[i].size;
    on_source_ended(download, &download->best.peer, bytes, true, false, NULL);
    adopt(download);
}

static void on_paused(void *owner, enum failure failure)
{
    struct download *download = owner;
    download->is_cancelled |= failure != FAILURE_NONE;
    start_survey(download);
}

static void on_stock_fetched(void *owner, const struct stock_fetch_result *result)
{
    struct download *download = owner;
    if (!result->outcome.failure) {
        download->pass = (struct fetch_result){.revision = result->revision, .round = result->round};
        download->has_round = result->has_round;
        download->has_revision = result->has_revision;
        capture_state(context_of(download), &result->state, CODEC_NONE, on_stock_state_cut, download);
    } else if (result->outcome.failure == FAILURE_REFUSED &&
               strstr(result->outcome.detail, "busy with other downloads")) {
        download->pause = world_after(context_of(download)->world, BUSY_PAUSE_NS, on_paused, download);
    } else if (result->outcome.failure == FAILURE_STOPPED) {
        finish(download, result->outcome.detail);
    } else {
        mark_reached(MARK_NEXT_DONOR);
        exclude(download, &download->best.peer, result->outcome.detail);
        start_survey(download);
    }
}

static bool on_offered(void *owner, const struct offer *offer)
{
    struct download *download = owner;
    if (offer->is_stock && download->report.passes)
        return false;
    if (download->request.wants && !download->request.wants(download->request.context, offer->priority))
        return false;
    if (!offer->is_stock && offer->revision < download->least_revision) {
        struct error cause;
        error_set(&cause,
                  "its state is no newer than this peer's: it has the revision %" PRIu64 ", and this peer %" PRIu64,
                  offer->revision, download->services.donor->keys->revision);
        note_failure(download, &offer->peer, cause.message, false);
        return false;
    }
    download->pass.newest_revision = MAX(download->pass.newest_revision, offer->revision);
    if (!download->fetch)
        *ARRAY_APPEND(download->offers) = *offer;
    else if (!offer->is_stock && offer_compare(offer, &download->best) >= 0)
        fetch_add_donor(download->fetch, &offer->peer);
    return true;
}

static void on_unanswered(void *owner, const struct peer_id *peer, struct outcome outcome)
{
    exclude(owner, peer, outcome.detail);
}

// A stock donor's record is 0 unless its owner sets a priority, so it may well be trained where an Apiary one is not.
static const struct offer *best_offer(const struct download *download)
{
    const struct offer *own = NULL, *stock = NULL;
    for (size_t i = 0; i < download->offers.count; i++) {
        const struct offer *offer = &download->offers.items[i];
        if (offer->is_stock && (!stock || offer->published > stock->published))
            stock = offer;
        else if (!offer->is_stock && (!own || offer_compare(offer, own) > 0))
            own = offer;
    }
    return !own || (stock &&
                    (stock->published > own->published || (stock->published == own->published && !own->has_state)))
               ? stock
               : own;
}

static void shuffle_offers(struct download *download)
{
    struct offer *offers = download->offers.items;
    for (size_t i = 1; i < download->offers.count; i++) {
        size_t place = random_below(&context_of(download)->random, i + 1);
        struct offer moved = offers[place];
        offers[place] = offers[i];
        offers[i] = moved;
    }
}

static bool on_offered_meanwhile(void *owner, const struct offer *offer)
{
    struct download *download = owner;
    download->pass.newest_revision = MAX(download->pass.newest_revision, offer->revision);
    return true;
}

static void on_fetch_ticked(void *owner)
{
    static const struct survey_events EVENTS = {is_wanted, on_offered_meanwhile};
    struct download *download = owner;
    int64_t now_ns = world_now_ns(context_of(download)->world);
    if (now_ns - download->surveyed_ns < RESURVEY_NS || download->request.allows_older)
        return;
    download->surveyed_ns = now_ns;
    end_survey(download);
    download->survey = survey_start(context_of(download), download->pass.newest_revision + 1, &EVENTS, download);
}

static void start_fetch(struct download *download)
{
    static const struct fetch_events EVENTS = {accepts, on_source_ended, on_fetch_ticked, on_fetched};
    bool has_limit = download->report.passes && download->bytes_per_s > 0 && download->pass.period_ns > 0;
    struct fetch_plan plan = {cache_of(download), download->earlier, donor_is_sharing(download->services.donor),
                              download->best.revision,
                              has_limit ? download->bytes_per_s * to_seconds(download->pass.period_ns) : INFINITY};
    plan.awaits_step = download->report.passes > 0;
    download->surveyed_ns = world_now_ns(context_of(download)->world);
    download->fetch = fetch_start(context_of(download), &plan, &EVENTS, download);
    keep_as_earlier(download, NULL);
    for (const struct offer *offer = download->offers.items; offer < download->offers.items + download->offers.count;
         offer++)
        if (!offer->is_stock && offer_compare(offer, &download->best) == 0)
            fetch_add_donor(download->fetch, &offer->peer);
}

// A newcomer must not start from nothing, or from another newcomer, while a donor's lost record may yet come back.
static bool awaits_records(const struct download *download)
{
    const struct averaging_context *context = context_of(download);
    return !download->services.donor->has_state &&
           (dht_status(context->dht).silent_peers >= DEATHS_OF_A_RECORD || is_cut_off(download)) &&
           world_now_ns(context->world) - download->began_ns < DONOR_RENEWAL_NS + context->options.request_timeout_ns;
}

static void on_surveyed(void *owner, bool is_blank)
{
    struct download *download = owner;
    if (is_blank && awaits_records(download)) {
        end_survey(download);
        download->pause = world_after(context_of(download)->world, BLANK_PAUSE_NS, on_paused, download);
        return;
    }
    shuffle_offers(download);
    const struct offer *best = best_offer(download);
    if (!best) {
        fail_for_lack_of_donors(download);
        return;
    }
    download->best = *best;
    download->has_had_offer = true;
    download->suppliers.count = 0;
    if (!best->is_stock) {
        start_fetch(download);
        return;
    }
    end_survey(download);
    download->stock_stream = stock_fetch_start(context_of(download), &download->best.peer, download->least_revision,
                                               download->takes_any_state, on_stock_fetched, download);
}

static void start_survey(struct download *download)
{
    static const struct survey_events EVENTS = {is_wanted, on_offered, on_unanswered, on_surveyed};
    end_survey(download);
    if (download->is_cancelled)
        finish(download, "it was cancelled");
    else if (download->survey_count++ == SURVEYS_MAX)
        finish(download, "its donors kept failing, or were always busy");
    else
        download->survey = survey_start(context_of(download), 0, &EVENTS, download);
}

struct download *download_start(const struct download_services *services, const struct download_request *request,
                                uint64_t least_revision)
{
    struct download *download = NEW(struct download);
    *download =
        (struct download){*services, *request, least_revision, .began_ns = world_now_ns(services->context->world)};
    download->takes_any_state =
        request->takes_any_state || services->donor->has_own_state || cache_of(download)->ask_owner;
    services->donor->is_downloading = true;
    // A joiner serves the pieces that it has, and so must be known before it has a state.
    donor_start(services->donor);
    start_survey(download);
    return download;
}

void download_cancel(struct download *download)
{
    struct world *world = context_of(download)->world;
    if (download->is_cancelled)
        return;
    download->is_cancelled = true;
    world_cancel(world, download->stock_stream);
    world_cancel(world, download->pause);
    if (download->fetch) {
        fetch_cancel(download->fetch);
    } else if (download->survey) {
        end_survey(download);
        world_after(world, 0, on_paused, download);
    }
}
