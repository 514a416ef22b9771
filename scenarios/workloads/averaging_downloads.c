#include "scenarios/workloads/averaging_downloads.h"

#include "net/averaging/state/donor.h"
#include "net/core/channel.h"
#include "scenarios/runner/ledger.h"

#include <stdlib.h>

#define CHECKS_PER_STALL 4
// More than the keepalives between two checks come to.
#define MOVED_BYTES_MIN (16 * KIB)

static uint64_t received_on_open_streams(struct world *world)
{
    uint64_t bytes = 0;
    LIST_EACH (operation, &peer_of(world)->operations, struct operation, link) {
        if (operation->kind != OPERATION_CHANNEL)
            continue;
        const struct channel *channel = CONTAINER_OF(operation, struct channel, operation);
        if (strstr(channel->name, "apiary_pieces") || strstr(channel->name, "rpc_download_state"))
            bytes += world_link_stats(world, &channel->remote).received_bytes;
    }
    return bytes;
}

static void check_later(struct download_watch *watch)
{
    struct run *run = watch->stats->run;
    if (watch->download_count && !run->finished && !task_is_scheduled(&watch->check))
        scheduler_after(&run->env->thread_context->scheduler, &watch->check,
                        to_ns(run->scenario->stall_timeout_s / CHECKS_PER_STALL));
}

// A download that moves keeps the run from counting as stalled.
static void check(struct task *task)
{
    struct download_watch *watch = CONTAINER_OF(task, struct download_watch, check);
    struct run *run = watch->stats->run;
    for (uint32_t number = 0; number < run->scenario->peer_count; number++) {
        struct watched_peer *peer = &watch->peers[number];
        if (!peer->is_downloading || !run_peer_is_up(run, number))
            continue;
        uint64_t bytes = received_on_open_streams(run->peers[number].world);
        if (bytes < peer->received_bytes || bytes >= peer->received_bytes + MOVED_BYTES_MIN)
            run_advance(run, 0);
        peer->received_bytes = bytes;
    }
    check_later(watch);
}

void download_watch_init(struct download_watch *watch, struct averaging_stats *stats)
{
    *watch = (struct download_watch){stats, NEW_ARRAY(struct watched_peer, stats->run->scenario->peer_count),
                                     .check.run = check};
}

void download_watch_free(struct download_watch *watch)
{
    struct run *run = watch->stats->run;
    scheduler_cancel(&run->env->thread_context->scheduler, &watch->check);
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        revision_log_free(&watch->peers[peer].revisions);
    free(watch->peers);
}

void download_watch_note_revision(struct download_watch *watch, uint32_t peer, uint64_t revision)
{
    revision_log_add(&watch->peers[peer].revisions, watch->stats->run, revision);
    watch->newest = peer;
}

void download_watch_begin(struct download_watch *watch, uint32_t peer)
{
    watch->peers[peer].is_downloading = true;
    watch->peers[peer].began_ns = run_now_ns(watch->stats->run);
    watch->peers[peer].received_bytes = 0;
    watch->download_count++;
    check_later(watch);
}

static bool is_stale(const struct download_watch *watch, uint32_t joiner, uint64_t revision)
{
    const struct run *run = watch->stats->run;
    int64_t began_ns = watch->peers[joiner].began_ns;
    for (uint32_t donor = 0; donor < run->scenario->peer_count; donor++)
        if (donor != joiner &&
            revision_log_least_since(&watch->peers[donor].revisions, began_ns - PUBLISH_PAUSE_NS) > revision &&
            have_been_in_touch(run, donor, joiner, began_ns))
            return true;
    return false;
}

static void warn_of_rates(struct download_watch *watch, uint32_t peer, double bytes_per_s, double needed_bytes_per_s,
                          const char *more)
{
    if (!watch->has_warned)
        run_warn(watch->stats->run, "peer %u cannot keep up: it downloads %s, and training changes the state at %s%s",
                 peer, unit_format(UNIT_BITS_PER_S, 8 * bytes_per_s).text,
                 unit_format(UNIT_BITS_PER_S, 8 * needed_bytes_per_s).text, more);
    watch->has_warned = true;
}

// This workload's values settle, so a later pass finds pieces unchanged that training would have changed.
static void judge_link(struct download_watch *watch, uint32_t peer, const struct download_report *report,
                       double duration_s)
{
    double state_bytes = sizeof(float) * (double)model_value_count(watch->stats->run->scenario->params), bytes = 0;
    double period_s = revision_log_period_s(&watch->peers[watch->newest].revisions);
    for (size_t i = 0; i < report->source_count; i++)
        bytes += (double)report->sources[i].bytes;
    if (report->needed_bytes_per_s > 0)
        warn_of_rates(watch, peer, report->bytes_per_s, report->needed_bytes_per_s, "");
    else if (report->passes > 1 && report->reused_bytes > 0 && period_s > 0 && bytes >= state_bytes &&
             bytes / duration_s < state_bytes / period_s)
        warn_of_rates(watch, peer, bytes / duration_s, state_bytes / period_s,
                      "; it got level here only because this workload's values have settled");
}

// A donor in another process is not known by its number.
static void add_traffic(struct run *run, uint32_t joiner, const struct download_source *source)
{
    uint32_t donor = 0, count = run->scenario->peer_count;
    while (donor < count && !(run->peers[donor].world && peer_id_equal(&run->peers[donor].world->self, &source->peer)))
        donor++;
    ledger_add_known_traffic(run->ledger, donor < count ? donor : UNKNOWN_PEER, joiner, source->bytes);
}

void download_watch_end(struct download_watch *watch, uint32_t peer, const struct download_report *report)
{
    struct averaging_stats *stats = watch->stats;
    double duration_s = to_seconds(run_now_ns(stats->run) - watch->peers[peer].began_ns);
    watch->peers[peer].is_downloading = false;
    watch->download_count--;
    if (report->error && !report->is_newest && stats->failed_downloads++ == 0)
        run_warn(stats->run, "peer %u goes on with the values that it has: %s", peer, report->error);
    if (report->error)
        return;
    for (size_t i = 0; i < report->source_count; i++)
        add_traffic(stats->run, peer, &report->sources[i]);
    stats->downloads++;
    stats->download_s += duration_s;
    stats->longest_download_s = MAX(stats->longest_download_s, duration_s);
    stats->stale_downloads += is_stale(watch, peer, report->revision);
    judge_link(watch, peer, report, duration_s);
}

void download_watch_forget(struct download_watch *watch, uint32_t peer)
{
    watch->download_count -= watch->peers[peer].is_downloading;
    watch->peers[peer].is_downloading = false;
    revision_log_free(&watch->peers[peer].revisions);
}
