#include "scenarios/workloads/averaging_stats.h"

#include "scenarios/runner/ledger.h"

#include <stdlib.h>

#define SPREAD_ROUNDS_MAX 1024
#define STEP_WARNINGS_MAX 3
#define PLAN_NOTES_MAX 4

static void add_bytes(struct averaging_stats *stats, uint32_t peer, const struct step_report *report)
{
    for (size_t i = 0; i < report->member_count; i++) {
        struct value_sample member;
        stats->bytes_sent += report->members[i].bytes_sent;
        if (value_sample_read(&member, report->members[i].user_data) && member.peer < stats->run->scenario->peer_count)
            ledger_add_known_traffic(stats->run->ledger, peer, member.peer, report->members[i].bytes_sent);
    }
}

// The group's first member does it for all.
static void add_bound(struct averaging_stats *stats, uint32_t peer, const struct step_report *report,
                      double encoded_bytes)
{
    struct run_env *env = stats->run->env;
    struct value_sample member;
    if (!env->ops->allreduce_bound_s || report->status != STEP_FULL ||
        !value_sample_read(&member, report->members[0].user_data) || member.peer != peer)
        return;
    uint32_t *peers = NEW_ARRAY(uint32_t, report->member_count);
    for (size_t i = 0; i < report->member_count; i++)
        peers[i] = value_sample_read(&member, report->members[i].user_data) ? member.peer : 0;
    samples_add(&stats->bounds_s, env->ops->allreduce_bound_s(env, peers, report->member_count, encoded_bytes));
    free(peers);
}

void stats_add_traffic(struct averaging_stats *stats, uint32_t peer, const struct step_report *report,
                       double encoded_bytes)
{
    add_bytes(stats, peer, report);
    add_bound(stats, peer, report, encoded_bytes);
}

// The line names members by their ids, and a scenario knows them by their numbers.
static void note_plan(struct averaging_stats *stats, const struct step_report *report)
{
    struct buffer line = {0};
    for (const char *rest = report->plan; *rest;) {
        struct value_sample member = {0};
        size_t length = 0;
        for (size_t i = 0; !length && rest > report->plan && rest[-1] == ' ' && i < report->member_count; i++) {
            struct peer_id_text id = peer_id_to_text(&report->members[i].peer);
            if (strncmp(rest, id.text, strlen(id.text)) == 0 &&
                value_sample_read(&member, report->members[i].user_data))
                length = strlen(id.text);
        }
        if (length)
            buffer_print(&line, "peer %u", member.peer);
        else
            buffer_append_byte(&line, (uint8_t)*rest);
        rest += MAX(length, 1);
    }
    if (!span_equal(buffer_span(&line), buffer_span(&stats->last_plan))) {
        run_note(stats->run, "the plan of peer %u: %s", stats->planning_peer - 1, buffer_text(&line));
        stats->noted_plans++;
    }
    buffer_free(&stats->last_plan);
    stats->last_plan = line;
}

void stats_add_step(struct averaging_stats *stats, uint32_t peer, const struct step_report *report,
                    uint64_t rounds_done, bool is_first)
{
    bool has_group = report->member_count > 0;
    double step_s = to_seconds(report->matchmaking_ns + report->allreduce_ns);
    if (report->status != STEP_FULL && stats->partial + stats->without_group + stats->all_lost < STEP_WARNINGS_MAX)
        run_warn(stats->run, "a step of peer %u %s: %s", peer, report->status == STEP_PARTIAL ? "is partial" : "failed",
                 report->cause);
    if (report->status == STEP_FAILED)
        ledger_lose_step(stats->run->ledger, peer);
    else
        splits_add_step(&stats->splits, peer, rounds_done, report,
                        ledger_settle_compute(stats->run->ledger, peer, true));
    stats->full += report->status == STEP_FULL;
    stats->partial += report->status == STEP_PARTIAL;
    stats->all_lost += report->status == STEP_FAILED && has_group;
    stats->without_group += !has_group;
    stats->retried += report->retries > 0;
    stats->members += report->member_count;
    stats->most_connections = MAX(stats->most_connections, report->most_connections);
    stats->step_s += step_s;
    stats->matchmaking_s += to_seconds(report->matchmaking_ns);
    stats->allreduce_s += to_seconds(report->allreduce_ns);
    stats->total_s = to_seconds(run_now_ns(stats->run) - stats->run->phase_started_ns);
    samples_add(&stats->steps_s, step_s);
    run_add_activity(stats->run, peer, has_group ? ACTIVITY_MATCHMAKING : ACTIVITY_FAILED, report->allreduce_ns);
    if (!has_group)
        return;
    samples_add(&stats->allreduces_s, to_seconds(report->allreduce_ns));
    if (!is_first)
        samples_add(&stats->steady_allreduces_s, to_seconds(report->allreduce_ns));
    stats->survey_s += to_seconds(report->survey_ns);
    stats->planning_peer = stats->planning_peer ? stats->planning_peer : peer + 1;
    if (report->plan && stats->planning_peer == peer + 1 && stats->noted_plans < PLAN_NOTES_MAX &&
        run_is_rank_zero(stats->run))
        note_plan(stats, report);
    run_add_activity(stats->run, peer,
                     report->status == STEP_FULL      ? ACTIVITY_ALLREDUCE
                     : report->status == STEP_PARTIAL ? ACTIVITY_PARTIAL
                                                      : ACTIVITY_FAILED,
                     0);
}

// Merges variances by the method of Chan, Golub and LeVeque. Plain sums of squares would not do, because the variance
// soon falls far below their rounding error.
static void add_spread(struct averaging_stats *stats, size_t round, const struct spread *more)
{
    while (stats->spreads.count <= round)
        *ARRAY_APPEND(stats->spreads) = (struct spread){0};
    struct spread *spread = &stats->spreads.items[round];
    double share = ratio_of(more->count, spread->count + more->count);
    for (size_t i = 0; i < SAMPLED_INDICES; i++) {
        double distance = more->means[i] - spread->means[i];
        spread->means[i] += distance * share;
        spread->squares[i] += more->squares[i] + distance * distance * spread->count * share;
    }
    spread->count += more->count;
}

void stats_add_values(struct averaging_stats *stats, const struct value_sample *values, uint64_t first, uint64_t end)
{
    for (uint64_t round = first; round < MIN(end, SPREAD_ROUNDS_MAX); round++) {
        struct spread one = {.count = 1};
        for (size_t i = 0; i < SAMPLED_INDICES; i++)
            one.means[i] = values->values[i];
        add_spread(stats, round, &one);
    }
}

// The spreads of all rounds are sent as one flat list of numbers.
static void merge_spreads(struct averaging_stats *stats, struct stats_merge *merge)
{
    size_t numbers_each = sizeof(struct spread) / sizeof(double);
    struct samples numbers = {0};
    bool gives = !run_is_rank_zero(stats->run);
    for (size_t round = 0; gives && round < stats->spreads.count; round++) {
        double flat[sizeof(struct spread) / sizeof(double)];
        memcpy(flat, &stats->spreads.items[round], sizeof flat);
        for (size_t i = 0; i < numbers_each; i++)
            samples_add(&numbers, flat[i]);
    }
    merge_samples(merge, &numbers);
    for (size_t round = 0; !gives && round < numbers.values.count / numbers_each; round++) {
        struct spread other;
        memcpy(&other, numbers.values.items + round * numbers_each, sizeof other);
        add_spread(stats, round, &other);
    }
    samples_free(&numbers);
}

void stats_merge_ranks(struct averaging_stats *stats, struct stats_merge *merge)
{
    uint64_t *counts[] = {&stats->full,       &stats->partial,   &stats->without_group,
                          &stats->all_lost,   &stats->retried,   &stats->members,
                          &stats->bytes_sent, &stats->downloads, &stats->failed_downloads};
    double *sums[] = {&stats->step_s,    &stats->matchmaking_s, &stats->allreduce_s, &stats->download_s,
                      &stats->compute_s, &stats->working_s,     &stats->survey_s};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        merge_count(merge, counts[i]);
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        merge_sum(merge, sums[i]);
    merge_max(merge, &stats->most_connections);
    merge_max(merge, &stats->longest_download_s);
    merge_max(merge, &stats->total_s);
    merge_samples(merge, &stats->steps_s);
    merge_samples(merge, &stats->allreduces_s);
    merge_samples(merge, &stats->steady_allreduces_s);
    outcomes_merge(&stats->outcomes, merge);
    merge_samples(merge, &stats->splits.numbers);
    merge_spreads(stats, merge);
}

static void report_rounds_to(const struct averaging_stats *stats, const char *name, double variance)
{
    for (size_t round = 0; round < stats->spreads.count; round++) {
        const struct spread *spread = &stats->spreads.items[round];
        double squares = 0;
        for (size_t i = 0; i < SAMPLED_INDICES; i++)
            squares += spread->squares[i];
        if (spread->count > 1 && squares / SAMPLED_INDICES / spread->count <= variance) {
            run_set_metric(stats->run, name, (double)round + 1);
            return;
        }
    }
}

static struct split_summary report_splits(struct averaging_stats *stats)
{
    const struct averaging_params *params = stats->run->scenario->params;
    struct split_summary split =
        splits_summarize(&stats->splits, stats->run->ledger, params->num_peers, params->target_group_size);
    run_set_metric(stats->run, "split_steps", (double)split.steps);
    if (split.steps)
        run_warn(
            stats->run,
            "the swarm has split: from round %lu on, peer %u and %u more averaged only among themselves, apart from "
            "the rest; their steps count as lost",
            (unsigned long)split.first_round, split.first_peer, split.first_size - 1);
    return split;
}

void stats_report(struct averaging_stats *stats)
{
    struct run *run = stats->run;
    double grouped = (double)(stats->full + stats->partial + stats->all_lost),
           steps = grouped + (double)stats->without_group;
    run_set_metric(run, "steps", steps);
    run_set_metric(run, "step_success_rate", ratio_of((double)(stats->full - report_splits(stats).full_steps), steps));
    run_set_metric(run, "partial_steps", (double)stats->partial);
    run_set_metric(run, "failed_steps_no_group", (double)stats->without_group);
    run_set_metric(run, "failed_steps_all_lost", (double)stats->all_lost);
    run_set_metric(run, "retried_steps", (double)stats->retried);
    run_set_metric(run, "diverged_steps", (double)outcomes_count_diverged(&stats->outcomes));
    run_set_metric(run, "total_time_s", stats->total_s);
    run_set_metric(run, "mean_step_time_s", ratio_of(stats->step_s, steps));
    run_set_metric(run, "mean_matchmaking_time_s", ratio_of(stats->matchmaking_s, steps));
    run_set_metric(run, "mean_allreduce_time_s", ratio_of(stats->allreduce_s, grouped));
    run_set_latencies(run, "step", &stats->steps_s);
    run_set_latencies(run, "allreduce", &stats->allreduces_s);
    if (stats->steady_allreduces_s.values.count)
        run_set_metric(run, "steady_allreduce_s", samples_quantile(&stats->steady_allreduces_s, 0.5));
    if (stats->bounds_s.values.count)
        run_set_metric(run, "allreduce_bound_s", samples_quantile(&stats->bounds_s, 0.5));
    run_set_metric(run, "survey_time_s",
                   stats->survey_s / (double)((const struct averaging_params *)run->scenario->params)->num_peers);
    run_set_metric(run, "mean_group_size", ratio_of((double)stats->members, grouped));
    run_set_metric(run, "most_connections", stats->most_connections);
    run_set_metric(run, "bytes_per_peer_per_step", ratio_of((double)stats->bytes_sent, grouped));
    report_rounds_to(stats, "rounds_to_1e-4", 1e-4);
    report_rounds_to(stats, "rounds_to_1e-9", 1e-9);
    run_set_metric(run, "utilization", ratio_of(stats->compute_s, stats->working_s));
    run_set_metric(run, "state_downloads", (double)stats->downloads);
    run_set_metric(run, "failed_downloads", (double)stats->failed_downloads);
    // A process knows only its own peers' revisions.
    if (!run_env_is_spread(run->env))
        run_set_metric(run, "stale_downloads", (double)stats->stale_downloads);
    if (stats->downloads) {
        run_set_metric(run, "state_download_s", stats->download_s / (double)stats->downloads);
        run_set_metric(run, "state_download_max_s", stats->longest_download_s);
    }
}

void stats_free(struct averaging_stats *stats)
{
    samples_free(&stats->steps_s);
    samples_free(&stats->allreduces_s);
    samples_free(&stats->steady_allreduces_s);
    samples_free(&stats->bounds_s);
    buffer_free(&stats->last_plan);
    outcomes_free(&stats->outcomes);
    samples_free(&stats->splits.numbers);
    free(stats->spreads.items);
}
