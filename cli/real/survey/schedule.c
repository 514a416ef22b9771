#include "cli/real/survey/schedule.h"

#include <math.h>

#define CONNECTIONS_MIN 4
// This gives twice the connections with which averaging begins.
#define ROUND_TRIP_PER_CONNECTION_S 5e-3

enum route_test {
    TEST_ONE,
    TEST_MANY,
    TEST_CROWD,
    TEST_COUNT
};

static unsigned many_connections(const struct findings *findings, size_t a, size_t b)
{
    double wanted = findings_round_trip_s(findings, a, b) / ROUND_TRIP_PER_CONNECTION_S;
    return (unsigned)fmin(fmax(wanted, CONNECTIONS_MIN), SURVEY_CONNECTIONS_MAX);
}

// `machine` measures the flow, or else its partner if only that one can dial. One of them must be able to.
static void add_flow(const struct findings *findings, struct survey_step *step, size_t machine, size_t partner,
                     bool pulls, unsigned connections, double *total)
{
    bool dials = findings_can_dial(findings, machine, partner);
    struct rate_probe wanted = {dials ? machine : partner, .pulls = dials == pulls, .bits_per_s = NAN};
    wanted.total = total;
    struct rate_probe *probe = step->probes, *end = step->probes + step->probe_count;
    while (probe < end && !(probe->machine == wanted.machine && probe->pulls == wanted.pulls && probe->total == total))
        probe++;
    if (probe == end)
        step->probes[step->probe_count++] = wanted;
    probe->partners[probe->partner_count] = dials ? partner : machine;
    probe->connections[probe->partner_count++] = connections;
    probe->round_trip_s = fmax(probe->round_trip_s, findings_round_trip_s(findings, machine, partner));
}

// One partner may be slower than the machine itself, so several share the work.
static void plan_machine(struct findings *findings, size_t index, bool pulls, struct survey_step *step)
{
    struct surveyed_machine *machine = &findings->machines[index];
    bool is_taken[SURVEY_MACHINES_MAX] = {0};
    for (size_t count = 0; machine->is_present && count < SURVEY_PARTNERS_MAX; count++) {
        size_t nearest = index;
        double least_s = INFINITY;
        for (size_t i = 0; i < findings->machine_count; i++)
            if (findings->machines[i].is_present && !is_taken[i] &&
                findings_round_trip_s(findings, index, i) < least_s) {
                least_s = findings_round_trip_s(findings, index, i);
                nearest = i;
            }
        if (nearest == index)
            return;
        is_taken[nearest] = true;
        add_flow(findings, step, index, nearest, pulls, many_connections(findings, index, nearest),
                 pulls ? &machine->downlink_bits_per_s : &machine->uplink_bits_per_s);
    }
}

struct site_list {
    size_t machines[SURVEY_MACHINES_MAX], count;
};

static double host_limit(const struct findings *findings, size_t from, size_t to)
{
    return fmax(fmin(findings->machines[from].uplink_bits_per_s, findings->machines[to].downlink_bits_per_s), 0);
}

// The pair with the fastest links of its own shows the most of the path between them.
static bool choose_pair(const struct findings *findings, const struct site_list *senders,
                        const struct site_list *receivers, struct route *route)
{
    double best = -1;
    for (size_t i = 0; i < senders->count * receivers->count; i++) {
        size_t from = senders->machines[i / receivers->count], to = receivers->machines[i % receivers->count];
        if (!isnan(findings_round_trip_s(findings, from, to)) && host_limit(findings, from, to) > best) {
            best = host_limit(findings, from, to);
            route->from = from;
            route->to = to;
        }
    }
    return best >= 0;
}

static void plan_crowd(const struct findings *findings, const struct site_list *senders,
                       const struct site_list *receivers, struct route *route, struct survey_step *step)
{
    size_t count = MIN(MAX(senders->count, receivers->count), SURVEY_PARTNERS_MAX);
    double uplinks = 0, downlinks = 0, pairs = 0;
    for (size_t i = 0; count > 1 && i < count; i++) {
        size_t from = senders->machines[i % senders->count], to = receivers->machines[i % receivers->count];
        if (isnan(findings_round_trip_s(findings, from, to)))
            continue;
        add_flow(findings, step, from, to, false, many_connections(findings, from, to), &route->crowd_bits_per_s);
        uplinks += i < senders->count ? findings->machines[from].uplink_bits_per_s : 0;
        downlinks += i < receivers->count ? findings->machines[to].downlink_bits_per_s : 0;
        pairs += fmin(host_limit(findings, from, to), route->many_bits_per_s);
    }
    route->unshared_bits_per_s = fmin(fmin(uplinks, downlinks), pairs);
}

static void plan_route(struct findings *findings, size_t from_site, size_t to_site, enum route_test test,
                       struct survey_step *step)
{
    struct route *route = &findings->routes[from_site][to_site];
    struct site_list senders, receivers;
    senders.count = findings_list_site(findings, from_site, senders.machines);
    receivers.count = findings_list_site(findings, to_site, receivers.machines);
    if (senders.count == 0 || receivers.count == 0)
        return;
    if (test == TEST_CROWD) {
        if (from_site != to_site)
            plan_crowd(findings, &senders, &receivers, route, step);
    } else if (choose_pair(findings, &senders, &receivers, route)) {
        route->connections = many_connections(findings, route->from, route->to);
        add_flow(findings, step, route->from, route->to, false, test == TEST_ONE ? 1 : route->connections,
                 test == TEST_ONE ? &route->one_bits_per_s : &route->many_bits_per_s);
    }
}

size_t schedule_step_count(const struct findings *findings)
{
    return 2 * (findings->machine_count + TEST_COUNT * findings->site_count);
}

// In each round, the sites whose numbers add up to it meet. So every site has one partner, and every pair one round.
void schedule_plan_step(struct findings *findings, size_t index, struct survey_step *step)
{
    bool is_reverse = index % 2;
    step->probe_count = 0;
    if (index / 2 < findings->machine_count) {
        plan_machine(findings, index / 2, is_reverse, step);
        return;
    }
    size_t turn = index / 2 - findings->machine_count, round = turn / TEST_COUNT;
    for (size_t from = 0; from < findings->site_count; from++) {
        size_t to = (round + findings->site_count - from) % findings->site_count;
        if (is_reverse == (from > to))
            plan_route(findings, from, to, (enum route_test)(turn % TEST_COUNT), step);
    }
}

void schedule_record_step(const struct survey_step *step)
{
    for (size_t i = 0; i < step->probe_count; i++)
        *step->probes[i].total = 0;
    for (size_t i = 0; i < step->probe_count; i++)
        *step->probes[i].total += step->probes[i].bits_per_s;
}
