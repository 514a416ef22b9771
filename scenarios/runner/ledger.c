#include "scenarios/runner/ledger.h"

#include <stdlib.h>

#define SECONDS_PER_HOUR 3600
#define BYTES_PER_GB 1e9

struct group_account {
    double activity_s[ACTIVITY_COUNT];
    double working_s, compute_s, useful_s;
    double absent_s; // of its machines, which are not paid for then; known on rank 0 only
    uint64_t workers, steps_lost, bytes_sent, bytes_received;
};

struct peer_account {
    int64_t working_since_ns, accounted_ns, absent_since_ns;
    struct task *computing; // NULL unless it computes
    int64_t computing_since_ns, computing_until_ns;
    double slowdown;   // 0 until it has been slowed
    double unshared_s; // the worth of what it has computed since its last average
    uint32_t absences;
    bool is_working, has_worked;
};

struct ledger {
    struct run *run;
    const struct topology *topology;
    struct group_account *groups;
    struct peer_account *peers;
    uint64_t *region_bytes; // by source region, then by destination
    double duration_s;
};

struct ledger *ledger_create(struct run *run)
{
    const struct topology *topology = &run->scenario->topology;
    struct ledger *ledger = NEW(struct ledger);
    *ledger = (struct ledger){run, topology, NEW_ARRAY(struct group_account, topology->groups.count),
                              NEW_ARRAY(struct peer_account, run->scenario->peer_count),
                              NEW_ARRAY(uint64_t, topology->regions.count * topology->regions.count)};
    return ledger;
}

void ledger_free(struct ledger *ledger)
{
    free(ledger->groups);
    free(ledger->peers);
    free(ledger->region_bytes);
    free(ledger);
}

static struct group_account *group_of(struct ledger *ledger, uint32_t peer)
{
    return &ledger->groups[topology_group_of(ledger->topology, peer) - ledger->topology->groups.items];
}

void ledger_set_working(struct ledger *ledger, uint32_t peer, bool is_working)
{
    struct peer_account *account = &ledger->peers[peer];
    int64_t now_ns = run_now_ns(ledger->run);
    if (is_working == account->is_working || (is_working && ledger->run->finished))
        return;
    if (!is_working)
        group_of(ledger, peer)->working_s += to_seconds(now_ns - account->working_since_ns);
    group_of(ledger, peer)->workers += !account->has_worked;
    account->has_worked = true;
    account->is_working = is_working;
    account->working_since_ns = account->accounted_ns = now_ns;
    account->computing = NULL;
}

void ledger_add_activity(struct ledger *ledger, uint32_t peer, enum peer_activity activity, int64_t end_ns)
{
    struct peer_account *account = &ledger->peers[peer];
    if (!account->is_working || end_ns <= account->accounted_ns)
        return;
    group_of(ledger, peer)->activity_s[activity] += to_seconds(end_ns - account->accounted_ns);
    account->accounted_ns = end_ns;
}

static void compute_for(struct ledger *ledger, struct peer_account *account, double duration_s)
{
    account->computing_until_ns = time_after(run_now_ns(ledger->run), to_ns(duration_s));
    run_after_pause(ledger->run, account->computing, duration_s);
}

void ledger_begin_compute(struct ledger *ledger, uint32_t peer, struct task *task, double duration_s)
{
    struct peer_account *account = &ledger->peers[peer];
    account->computing = task;
    account->computing_since_ns = run_now_ns(ledger->run);
    compute_for(ledger, account, duration_s * MAX(account->slowdown, 1));
}

double ledger_end_compute(struct ledger *ledger, uint32_t peer, double worth_s)
{
    struct peer_account *account = &ledger->peers[peer];
    if (!account->computing)
        return 0;
    double duration_s = to_seconds(account->computing_until_ns - account->computing_since_ns);
    account->computing = NULL;
    account->unshared_s += worth_s;
    group_of(ledger, peer)->compute_s += duration_s;
    return duration_s;
}

void ledger_set_slowdown(struct ledger *ledger, uint32_t peer, double slowdown)
{
    struct peer_account *account = &ledger->peers[peer];
    double left_s = to_seconds(account->computing_until_ns - run_now_ns(ledger->run));
    if (account->computing && left_s > 0)
        compute_for(ledger, account, left_s * slowdown / MAX(account->slowdown, 1));
    account->slowdown = slowdown;
}

double ledger_settle_compute(struct ledger *ledger, uint32_t peer, bool was_useful)
{
    double worth_s = was_useful ? ledger->peers[peer].unshared_s : 0;
    group_of(ledger, peer)->useful_s += worth_s;
    ledger->peers[peer].unshared_s = 0;
    return worth_s;
}

void ledger_disown_step(struct ledger *ledger, uint32_t peer, double worth_s)
{
    group_of(ledger, peer)->useful_s -= worth_s;
    ledger_lose_step(ledger, peer);
}

double ledger_reference_compute_s(const struct scenario *scenario, double workload_compute_s)
{
    double shortest_s = INFINITY;
    for (size_t i = 0; i < scenario->topology.groups.count; i++)
        if (scenario->topology.groups.items[i].compute_time_s > 0)
            shortest_s = MIN(shortest_s, scenario->topology.groups.items[i].compute_time_s);
    return workload_compute_s > 0 || isinf(shortest_s) ? workload_compute_s : shortest_s;
}

void ledger_lose_step(struct ledger *ledger, uint32_t peer)
{
    group_of(ledger, peer)->steps_lost++;
}

void ledger_add_group_traffic(struct ledger *ledger, size_t group, uint64_t bytes_sent, uint64_t bytes_received)
{
    ledger->groups[group].bytes_sent += bytes_sent;
    ledger->groups[group].bytes_received += bytes_received;
}

void ledger_add_region_traffic(struct ledger *ledger, uint32_t from, uint32_t to, uint64_t bytes)
{
    ledger->region_bytes[from * ledger->topology->regions.count + to] += bytes;
}

void ledger_add_known_traffic(struct ledger *ledger, uint32_t from, uint32_t to, uint64_t bytes)
{
    if (ledger->run->env->models_network)
        return;
    if (from != UNKNOWN_PEER)
        group_of(ledger, from)->bytes_sent += bytes;
    if (to != UNKNOWN_PEER)
        group_of(ledger, to)->bytes_received += bytes;
    if (from != UNKNOWN_PEER && to != UNKNOWN_PEER)
        ledger_add_region_traffic(ledger, topology_group_of(ledger->topology, from)->region,
                                  topology_group_of(ledger->topology, to)->region, bytes);
}

void ledger_set_rented(struct ledger *ledger, uint32_t peer, bool is_rented)
{
    struct peer_account *account = &ledger->peers[peer];
    if (!is_rented && account->absences++ == 0)
        account->absent_since_ns = run_now_ns(ledger->run);
    else if (is_rented && account->absences > 0 && --account->absences == 0)
        group_of(ledger, peer)->absent_s += to_seconds(run_now_ns(ledger->run) - account->absent_since_ns);
}

// Work that is not lost yet counts as useful, or a short run would look worse than a long one.
void ledger_close(struct ledger *ledger)
{
    ledger->duration_s = to_seconds(run_now_ns(ledger->run) - ledger->run->env->opened_ns);
    for (uint32_t peer = 0; peer < ledger->run->scenario->peer_count; peer++) {
        struct peer_account *account = &ledger->peers[peer];
        if (account->has_worked) {
            ledger_set_working(ledger, peer, false);
            ledger_settle_compute(ledger, peer, true);
        }
        while (account->absences > 0)
            ledger_set_rented(ledger, peer, true);
    }
}

void ledger_merge(struct ledger *ledger, struct stats_merge *merge)
{
    for (size_t i = 0; i < ledger->topology->groups.count; i++) {
        struct group_account *group = &ledger->groups[i];
        uint64_t *counts[] = {&group->workers, &group->steps_lost, &group->bytes_sent, &group->bytes_received};
        double *sums[] = {&group->working_s, &group->compute_s, &group->useful_s};
        for (size_t j = 0; j < COUNT_OF(counts); j++)
            merge_count(merge, counts[j]);
        for (size_t j = 0; j < COUNT_OF(sums); j++)
            merge_sum(merge, sums[j]);
        for (size_t j = 0; j < ACTIVITY_COUNT; j++)
            merge_sum(merge, &group->activity_s[j]);
    }
    for (size_t i = 0; i < ledger->topology->regions.count * ledger->topology->regions.count; i++)
        merge_count(merge, &ledger->region_bytes[i]);
}

static void report_group(struct ledger *ledger, size_t index, struct arena *names)
{
    const struct group_account *group = &ledger->groups[index];
    const char *label = topology_group_label(ledger->topology, index, names);
    const struct {
        const char *name;
        double value;
        bool is_known;
    } FIGURES[] = {
        {"utilization", ratio_of(group->compute_s, group->working_s), group->workers > 0},
        {"waiting_s", ratio_of(MAX(group->working_s - group->compute_s, 0), (double)group->workers),
         group->workers > 0},
        {"steps_lost", (double)group->steps_lost, group->workers > 0},
        {"bytes_sent", (double)group->bytes_sent, group->bytes_sent > 0},
        {"bytes_received", (double)group->bytes_received, group->bytes_received > 0},
    };
    for (size_t i = 0; i < COUNT_OF(FIGURES); i++)
        if (FIGURES[i].is_known)
            run_set_metric(ledger->run, arena_print(names, "group_%s_%s", label, FIGURES[i].name), FIGURES[i].value);
}

// Returns what the traffic costs, or NAN if no traffic has a price.
static double report_regions(struct ledger *ledger, struct arena *names)
{
    const struct topology *topology = ledger->topology;
    size_t count = topology->regions.count;
    double cost = NAN;
    for (size_t i = 0; i < count * count; i++) {
        uint32_t from = (uint32_t)(i / count), to = (uint32_t)(i % count);
        if (!ledger->region_bytes[i])
            continue;
        double price = topology_price_per_gb(topology, from, to);
        if (!isnan(price))
            cost = fmax(cost, 0) + price * (double)ledger->region_bytes[i] / BYTES_PER_GB;
        if (count > 1)
            run_set_metric(
                ledger->run,
                arena_print(names, "bytes_from_%s_to_%s", topology->regions.items[from], topology->regions.items[to]),
                (double)ledger->region_bytes[i]);
    }
    return cost;
}

static void report_costs(struct ledger *ledger, double traffic_cost, double useful_s)
{
    double compute_cost = NAN;
    for (size_t i = 0; i < ledger->topology->groups.count; i++) {
        const struct host_group *group = &ledger->topology->groups.items[i];
        double rented_s = (double)group->count * ledger->duration_s - ledger->groups[i].absent_s;
        if (!isnan(group->price_per_hour))
            compute_cost = fmax(compute_cost, 0) + group->price_per_hour * rented_s / SECONDS_PER_HOUR;
    }
    if (isnan(compute_cost) && isnan(traffic_cost))
        return;
    double cost = fmax(compute_cost, 0) + fmax(traffic_cost, 0);
    run_set_metric(ledger->run, "cost", cost);
    run_set_metric(ledger->run, "compute_cost", fmax(compute_cost, 0));
    run_set_metric(ledger->run, "traffic_cost", fmax(traffic_cost, 0));
    if (useful_s > 0)
        run_set_metric(ledger->run, "cost_per_useful_hour", cost * SECONDS_PER_HOUR / useful_s);
}

static void report_time(struct run *run, const struct group_account *total)
{
    const double *spent_s = total->activity_s;
    double allreduce_s = spent_s[ACTIVITY_ALLREDUCE] + spent_s[ACTIVITY_PARTIAL];
    run_set_metric(run, "matchmaking_share", spent_s[ACTIVITY_MATCHMAKING] / total->working_s);
    run_set_metric(run, "allreduce_share", allreduce_s / total->working_s);
    run_set_metric(run, "download_share", spent_s[ACTIVITY_DOWNLOAD] / total->working_s);
    run_set_metric(run, "lost_share", spent_s[ACTIVITY_FAILED] / total->working_s);
    run_set_metric(run, "useful_compute_s", total->useful_s);
    // No link can be full while the peers only compute, so that time says nothing about what holds an exchange back.
    const json_t *share = json_object_get(run->metrics, "bottleneck_share");
    double exchanging_s = total->working_s - spent_s[ACTIVITY_COMPUTE];
    if (share && total->compute_s > 0 && exchanging_s > 0)
        run_set_metric(run, "bottleneck_share", MIN(json_number_value(share) * total->working_s / exchanging_s, 1));
}

void ledger_report(struct ledger *ledger)
{
    struct arena names = {0};
    struct group_account total = {0};
    size_t group_count = ledger->topology->groups.count;
    for (size_t i = 0; i < group_count; i++) {
        const struct group_account *group = &ledger->groups[i];
        total.working_s += group->working_s;
        total.compute_s += group->compute_s;
        total.useful_s += group->useful_s;
        for (size_t j = 0; j < ACTIVITY_COUNT; j++)
            total.activity_s[j] += group->activity_s[j];
        bool holds_root_alone = ledger->run->scenario->workload->root_is_last && i + 1 == group_count &&
                                ledger->topology->groups.items[i].count == 1;
        if (group_count > 1 && !holds_root_alone)
            report_group(ledger, i, &names);
    }
    if (total.working_s > 0)
        report_time(ledger->run, &total);
    report_costs(ledger, report_regions(ledger, &names), total.useful_s);
    arena_free(&names);
}
