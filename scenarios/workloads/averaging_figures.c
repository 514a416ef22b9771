#include "scenarios/workloads/averaging_figures.h"

#include <stdio.h>
#include <stdlib.h>

#define SPREAD_ROUNDS_MAX 1024
#define TIMELINE_POINTS_MAX 192
#define STEP_WARNINGS_MAX 3

void figures_add_activity(struct averaging_figures *figures, uint32_t peer, enum peer_activity activity, int64_t ago_ns)
{
    struct run *run = figures->run;
    if (peer >= TIMELINE_PEERS_MAX)
        return;
    char name[32];
    snprintf(name, sizeof name, TIMELINE_SERIES, peer);
    if (!json_object_get(run->rates, name))
        json_object_set_new(run->rates, name, json_array());
    json_t *points = json_object_get(run->rates, name), *last = json_array_get(points, json_array_size(points) - 1);
    double time_s = to_seconds(run_now_ns(run) - ago_ns - run->env->opened_ns);
    if (json_array_size(points) < TIMELINE_POINTS_MAX && (!last || time_s > json_number_value(json_array_get(last, 0))))
        json_array_append_new(points, json_pack("[f, i]", time_s, activity));
}

static uint64_t *region_bytes_of(struct averaging_figures *figures)
{
    size_t regions = figures->run->scenario->topology.regions.count;
    if (!figures->region_bytes)
        figures->region_bytes = NEW_ARRAY(uint64_t, regions * regions);
    return figures->region_bytes;
}

static void add_region_bytes(struct averaging_figures *figures, uint32_t peer, const struct step_report *report)
{
    const struct scenario *scenario = figures->run->scenario;
    size_t regions = scenario->topology.regions.count;
    uint64_t *row = region_bytes_of(figures) + regions * topology_group_of(&scenario->topology, peer)->region;
    for (size_t i = 0; i < report->member_count; i++) {
        struct value_sample member;
        figures->bytes_sent += report->members[i].bytes_sent;
        if (value_sample_read(&member, report->members[i].user_data) && member.peer < scenario->peer_count)
            row[topology_group_of(&scenario->topology, member.peer)->region] += report->members[i].bytes_sent;
    }
}

void figures_add_step(struct averaging_figures *figures, uint32_t peer, const struct step_report *report)
{
    bool has_group = report->member_count > 0;
    double step_s = to_seconds(report->matchmaking_ns + report->allreduce_ns);
    if (report->status != STEP_FULL &&
        figures->partial + figures->without_group + figures->all_lost < STEP_WARNINGS_MAX)
        run_warn(figures->run, "a step of peer %u %s: %s", peer,
                 report->status == STEP_PARTIAL ? "is partial" : "failed", report->cause);
    figures->full += report->status == STEP_FULL;
    figures->partial += report->status == STEP_PARTIAL;
    figures->all_lost += report->status == STEP_FAILED && has_group;
    figures->without_group += !has_group;
    figures->members += report->member_count;
    figures->most_connections = MAX(figures->most_connections, report->most_connections);
    figures->step_s += step_s;
    figures->matchmaking_s += to_seconds(report->matchmaking_ns);
    figures->allreduce_s += to_seconds(report->allreduce_ns);
    figures->total_s = to_seconds(run_now_ns(figures->run) - figures->run->phase_started_ns);
    samples_add(&figures->steps_s, step_s);
    add_region_bytes(figures, peer, report);
    figures_add_activity(figures, peer, has_group ? ACTIVITY_MATCHMAKING : ACTIVITY_FAILED, report->allreduce_ns);
    if (!has_group)
        return;
    samples_add(&figures->allreduces_s, to_seconds(report->allreduce_ns));
    figures_add_activity(figures, peer,
                         report->status == STEP_FULL      ? ACTIVITY_ALLREDUCE
                         : report->status == STEP_PARTIAL ? ACTIVITY_PARTIAL
                                                          : ACTIVITY_FAILED,
                         0);
}

// By the distances from the means (Chan, Golub and LeVeque), since the variance is soon far below the rounding of
// the values' squares.
static void add_spread(struct averaging_figures *figures, size_t round, const struct spread *more)
{
    while (figures->spreads.count <= round)
        *ARRAY_APPEND(figures->spreads) = (struct spread){0};
    struct spread *spread = &figures->spreads.items[round];
    double share = ratio_of(more->count, spread->count + more->count);
    for (size_t i = 0; i < SAMPLED_INDICES; i++) {
        double distance = more->means[i] - spread->means[i];
        spread->means[i] += distance * share;
        spread->squares[i] += more->squares[i] + distance * distance * spread->count * share;
    }
    spread->count += more->count;
}

void figures_add_values(struct averaging_figures *figures, const struct value_sample *values, uint64_t first,
                        uint64_t end)
{
    for (uint64_t round = first; round < MIN(end, SPREAD_ROUNDS_MAX); round++) {
        struct spread one = {.count = 1};
        for (size_t i = 0; i < SAMPLED_INDICES; i++)
            one.means[i] = values->values[i];
        add_spread(figures, round, &one);
    }
}

// Those of all rounds travel as one list of numbers.
static void pool_spreads(struct averaging_figures *figures, struct pool_of_figures *pool)
{
    size_t numbers_each = sizeof(struct spread) / sizeof(double);
    struct samples numbers = {0};
    bool gives = !run_is_lead(figures->run);
    for (size_t round = 0; gives && round < figures->spreads.count; round++) {
        double flat[sizeof(struct spread) / sizeof(double)];
        memcpy(flat, &figures->spreads.items[round], sizeof flat);
        for (size_t i = 0; i < numbers_each; i++)
            samples_add(&numbers, flat[i]);
    }
    pool_samples(pool, &numbers);
    for (size_t round = 0; !gives && round < numbers.values.count / numbers_each; round++) {
        struct spread other;
        memcpy(&other, numbers.values.items + round * numbers_each, sizeof other);
        add_spread(figures, round, &other);
    }
    samples_free(&numbers);
}

void figures_pool(struct averaging_figures *figures, struct pool_of_figures *pool)
{
    uint64_t *counts[] = {&figures->full,    &figures->partial,    &figures->without_group, &figures->all_lost,
                          &figures->members, &figures->bytes_sent, &figures->downloads,     &figures->failed_downloads};
    double *sums[] = {&figures->step_s,     &figures->matchmaking_s, &figures->allreduce_s,
                      &figures->download_s, &figures->compute_s,     &figures->working_s};
    size_t regions = figures->run->scenario->topology.regions.count;
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        pool_count(pool, counts[i]);
    for (size_t i = 0; i < COUNT_OF(sums); i++)
        pool_sum(pool, sums[i]);
    for (size_t i = 0; i < regions * regions; i++)
        pool_count(pool, &region_bytes_of(figures)[i]);
    pool_max(pool, &figures->most_connections);
    pool_max(pool, &figures->total_s);
    pool_samples(pool, &figures->steps_s);
    pool_samples(pool, &figures->allreduces_s);
    pool_spreads(figures, pool);
}

static void report_rounds_to(const struct averaging_figures *figures, const char *name, double variance)
{
    for (size_t round = 0; round < figures->spreads.count; round++) {
        const struct spread *spread = &figures->spreads.items[round];
        double squares = 0;
        for (size_t i = 0; i < SAMPLED_INDICES; i++)
            squares += spread->squares[i];
        if (spread->count > 1 && squares / SAMPLED_INDICES / spread->count <= variance) {
            run_set_metric(figures->run, name, (double)round + 1);
            return;
        }
    }
}

static void report_region_bytes(const struct averaging_figures *figures)
{
    const struct topology *topology = &figures->run->scenario->topology;
    size_t regions = topology->regions.count;
    struct arena names = {0};
    for (size_t i = 0; figures->region_bytes && regions > 1 && i < regions * regions; i++)
        if (figures->region_bytes[i])
            run_set_metric(figures->run,
                           arena_print(&names, "bytes_from_%s_to_%s", topology->regions.items[i / regions],
                                       topology->regions.items[i % regions]),
                           (double)figures->region_bytes[i]);
    arena_free(&names);
}

void figures_report(struct averaging_figures *figures)
{
    struct run *run = figures->run;
    double grouped = (double)(figures->full + figures->partial + figures->all_lost),
           steps = grouped + (double)figures->without_group;
    run_set_metric(run, "steps", steps);
    run_set_metric(run, "step_success_rate", ratio_of((double)figures->full, steps));
    run_set_metric(run, "partial_steps", (double)figures->partial);
    run_set_metric(run, "failed_steps_no_group", (double)figures->without_group);
    run_set_metric(run, "failed_steps_all_lost", (double)figures->all_lost);
    run_set_metric(run, "total_time_s", figures->total_s);
    run_set_metric(run, "mean_step_time_s", ratio_of(figures->step_s, steps));
    run_set_metric(run, "mean_matchmaking_time_s", ratio_of(figures->matchmaking_s, steps));
    run_set_metric(run, "mean_allreduce_time_s", ratio_of(figures->allreduce_s, grouped));
    run_set_latencies(run, "step", &figures->steps_s);
    run_set_latencies(run, "allreduce", &figures->allreduces_s);
    run_set_metric(run, "mean_group_size", ratio_of((double)figures->members, grouped));
    run_set_metric(run, "most_connections", figures->most_connections);
    run_set_metric(run, "bytes_per_peer_per_step", ratio_of((double)figures->bytes_sent, grouped));
    report_rounds_to(figures, "rounds_to_1e-4", 1e-4);
    report_rounds_to(figures, "rounds_to_1e-9", 1e-9);
    run_set_metric(run, "utilization", ratio_of(figures->compute_s, figures->working_s));
    run_set_metric(run, "state_downloads", (double)figures->downloads);
    run_set_metric(run, "failed_downloads", (double)figures->failed_downloads);
    if (figures->downloads)
        run_set_metric(run, "state_download_s", figures->download_s / (double)figures->downloads);
    report_region_bytes(figures);
}

void figures_free(struct averaging_figures *figures)
{
    samples_free(&figures->steps_s);
    samples_free(&figures->allreduces_s);
    free(figures->region_bytes);
    free(figures->spreads.items);
}
