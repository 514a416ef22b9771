#include "scenarios/workloads/training_stats.h"

#include "results/timeline.h"
#include "scenarios/runner/activity.h"
#include "scenarios/runner/ledger.h"

#include <stdlib.h>

#define WARNINGS_MAX 3
#define LOSS_POINTS_MAX 256
#define STATES_MAX 250000

// Doubles hold these exactly, so that ranks can send them.
struct recorded_state {
    double revision, digest, weights_hash;
    double sync_id; // 0 for a state that was downloaded
    double peer, worth_s;
};

void training_stats_add(struct training_stats *stats, uint32_t peer, const struct diloco_report *report)
{
    stats->syncs += report->outcome == DILOCO_SYNCED;
    stats->downloads += report->outcome == DILOCO_DOWNLOADED;
    // A joiner's first download has tried no sync, and so has missed none.
    bool has_missed = report->outcome == DILOCO_MISSED || (report->outcome == DILOCO_DOWNLOADED && report->cause);
    if (has_missed && stats->missed++ < WARNINGS_MAX)
        run_warn(stats->run, "a sync of peer %u failed: %s", peer, report->cause ? report->cause : "it was cancelled");
    if (has_missed)
        ledger_lose_step(stats->run->ledger, peer);
    ledger_add_known_traffic(stats->run->ledger, peer, UNKNOWN_PEER, report->bytes_sent);
    stats->members += report->member_count;
    stats->bytes_sent += report->bytes_sent;
    stats->download_s += to_seconds(report->download_ns);
    if (report->outcome == DILOCO_SYNCED) {
        stats->matchmaking_s += to_seconds(report->matchmaking_ns);
        stats->allreduce_s += to_seconds(report->allreduce_ns);
    }
    if (report->outcome == DILOCO_SYNCED)
        run_add_activity(stats->run, peer, ACTIVITY_MATCHMAKING, report->allreduce_ns);
    run_add_activity(stats->run, peer,
                     report->outcome == DILOCO_DOWNLOADED ? ACTIVITY_DOWNLOAD
                     : report->outcome == DILOCO_MISSED   ? ACTIVITY_FAILED
                     : report->cause                      ? ACTIVITY_PARTIAL
                     : report->outcome == DILOCO_SYNCED   ? ACTIVITY_ALLREDUCE
                                                          : ACTIVITY_IDLE,
                     0);
}

void training_stats_add_state(struct training_stats *stats, uint32_t peer, const struct diloco_progress *progress,
                              uint64_t weights_hash, uint64_t sync_id)
{
    double worth_s = ledger_settle_compute(stats->run->ledger, peer, sync_id != 0);
    if (stats->states.values.count >= STATES_MAX * sizeof(struct recorded_state) / sizeof(double))
        return;
    samples_add(&stats->states, (double)progress->revision);
    samples_add(&stats->states, (double)(progress->digest >> 12));
    samples_add(&stats->states, (double)(weights_hash >> 12));
    samples_add(&stats->states, (double)(sync_id >> 12));
    samples_add(&stats->states, peer);
    samples_add(&stats->states, worth_s);
}

bool training_stats_wants_loss(const struct training_stats *stats, uint64_t run_steps)
{
    return !stats->steps_per_point || run_steps >= stats->drawn_steps + stats->steps_per_point;
}

// A full curve drops every second point.
void training_stats_add_loss(struct training_stats *stats, uint64_t run_steps, double loss)
{
    struct run *run = stats->run;
    if (!stats->steps_per_point) {
        stats->steps_per_point = ((const struct training_params *)run->scenario->params)->sync_every;
        json_object_set_new(run->rates, LOSS_SERIES, json_array());
    }
    json_t *points = json_object_get(run->rates, LOSS_SERIES);
    if (json_array_size(points) == LOSS_POINTS_MAX) {
        for (size_t i = 1; i < json_array_size(points); i++)
            json_array_remove(points, i);
        stats->steps_per_point *= 2;
    }
    stats->drawn_steps = run_steps;
    if (isfinite(loss))
        json_array_append_new(points, json_pack("[f, f]", to_seconds(run_now_ns(run) - run->env->opened_ns), loss));
}

void training_stats_merge(struct training_stats *stats, struct stats_merge *merge)
{
    uint64_t *counts[] = {&stats->steps,     &stats->syncs,   &stats->missed,
                          &stats->downloads, &stats->members, &stats->bytes_sent};
    double *sums[] = {&stats->matchmaking_s, &stats->allreduce_s, &stats->download_s, &stats->compute_s,
                      &stats->working_s};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        merge_count(merge, counts[i]);
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        merge_sum(merge, sums[i]);
    merge_max(merge, &stats->total_s);
    merge_max(merge, &stats->message_bytes);
    merge_samples(merge, &stats->final_losses);
    merge_samples(merge, &stats->states);
}

static int by_state(const void *a, const void *b)
{
    const double *first = a, *second = b;
    for (size_t i = 0; i < sizeof(struct recorded_state) / sizeof(double); i++)
        if (first[i] != second[i])
            return first[i] < second[i] ? -1 : 1;
    return 0;
}

static int by_sync(const void *a, const void *b)
{
    const struct recorded_state *first = a, *second = b;
    return first->sync_id != second->sync_id ? (first->sync_id < second->sync_id ? -1 : 1) : by_state(a, b);
}

// Of the states of one revision, returns the digest that most peers have come to hold. A tie goes to the first peer's.
static double find_main_digest(const struct recorded_state *states, size_t count)
{
    double main_digest = 0, main_peer = 0;
    for (size_t first = 0, end = 0, most = 0; first < count; first = end) {
        double peer = INFINITY;
        for (; end < count && states[end].digest == states[first].digest; end++)
            peer = MIN(peer, states[end].peer);
        if (end - first > most || (end - first == most && peer < main_peer)) {
            most = end - first;
            main_digest = states[first].digest;
            main_peer = peer;
        }
    }
    return main_digest;
}

// Takes the syncs that gave another state than their revision's main one out of the ledger, and counts them. The
// states are sorted by_state.
static size_t disown_split_off(struct run *run, const struct recorded_state *states, size_t count)
{
    size_t split_off = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        for (end++; end < count && states[end].revision == states[first].revision;)
            end++;
        double main_digest = find_main_digest(states + first, end - first);
        for (const struct recorded_state *each = states + first; each < states + end; each++) {
            if (each->sync_id == 0 || each->digest == main_digest)
                continue;
            split_off++;
            if (each->peer >= 0 && each->peer < run->scenario->peer_count) // it may come from another process
                ledger_disown_step(run->ledger, (uint32_t)each->peer, each->worth_s);
        }
    }
    return split_off;
}

// Returns how many syncs were those of a part that had split off.
static size_t report_states(struct training_stats *stats)
{
    struct recorded_state *states = (struct recorded_state *)stats->states.values.items;
    size_t count = stats->states.values.count * sizeof(double) / sizeof *states, forked = 0, diverged = 0;
    if (count)
        qsort(states, count, sizeof *states, by_state);
    for (size_t i = 1; i < count; i++) {
        bool has_same_digest = states[i].digest == states[i - 1].digest;
        forked += states[i].revision == states[i - 1].revision && !has_same_digest;
        if (has_same_digest && states[i].weights_hash != states[i - 1].weights_hash && diverged++ == 0)
            run_fail(stats->run, "peers hold different outer weights as the same state of revision %.0f",
                     states[i].revision);
    }
    size_t split_off = disown_split_off(stats->run, states, count);
    if (split_off)
        run_warn(
            stats->run,
            "the swarm has split: several groups took the same outer step; the %zu syncs of the smaller ones count "
            "as lost",
            split_off);
    if (count)
        qsort(states, count, sizeof *states, by_sync);
    for (size_t i = 1; i < count; i++)
        if (states[i].sync_id != 0 && states[i].sync_id == states[i - 1].sync_id &&
            states[i].weights_hash != states[i - 1].weights_hash && diverged++ == 0)
            run_fail(stats->run, "the members of one sync hold different outer weights after it, at revision %.0f",
                     states[i].revision);
    run_set_metric(stats->run, "forked_syncs", (double)forked);
    run_set_metric(stats->run, "diverged_steps", (double)diverged);
    return split_off;
}

void training_stats_report(struct training_stats *stats)
{
    struct run *run = stats->run;
    double syncs = (double)stats->syncs, bytes_per_step = ratio_of((double)stats->bytes_sent, (double)stats->steps);
    run_set_metric(run, "initial_loss", stats->initial_loss);
    if (stats->final_losses.values.count)
        run_set_metric(run, "final_loss", samples_quantile(&stats->final_losses, 0.5));
    run_set_metric(run, "total_time_s", stats->total_s);
    run_set_metric(run, "utilization", ratio_of(stats->compute_s, stats->working_s));
    run_set_metric(run, "steps", (double)stats->steps);
    run_set_metric(run, "syncs", syncs);
    run_set_metric(run, "sync_success_rate",
                   ratio_of(syncs - (double)report_states(stats), syncs + (double)stats->missed));
    run_set_metric(run, "mean_group_size", ratio_of((double)stats->members, syncs));
    run_set_metric(run, "mean_matchmaking_time_s", ratio_of(stats->matchmaking_s, syncs));
    run_set_metric(run, "mean_allreduce_time_s", ratio_of(stats->allreduce_s, syncs));
    run_set_metric(run, "message_bytes", stats->message_bytes);
    run_set_metric(run, "bytes_per_peer_per_step", bytes_per_step);
    run_set_metric(run, "bytes_per_peer_per_round",
                   bytes_per_step * (double)((const struct training_params *)run->scenario->params)->sync_every);
    run_set_metric(run, "state_downloads", (double)stats->downloads);
    if (stats->downloads)
        run_set_metric(run, "state_download_s", stats->download_s / (double)stats->downloads);
}

void training_stats_free(struct training_stats *stats)
{
    samples_free(&stats->final_losses);
    samples_free(&stats->states);
}
