#include "net/averaging/planning/survey.h"

#include "net/averaging/averager.h"

#include <math.h>
#include <stdlib.h>

// A probe's phases: dialing, slow start, measuring, and a margin for members that began later.
#define DIAL_ROUND_TRIPS 2
#define HANDSHAKES_S 0.08
#define SKEW_S 0.03
#define WARM_ROUND_TRIPS 6
#define MEASURED_ROUND_TRIPS 3
#define SPARE_ROUND_TRIPS 1
// Slow start and the measuring each take at least this long, which evens out bursts and the scheduler.
#define PHASE_MIN_S 0.2
#define TYPICAL_ROUND_COUNT 3
#define PING_ROUND_TRIPS 7
// An all-reduce this short is mostly round trips, so no rate beyond what it needs is looked for. That bounds a probe's
// traffic on a fast network.
#define QUICK_ROUND_TRIPS 8
#define QUICK_MIN_S 0.1
#define HUBS_HEADROOM 4
#define PLAN_HEADROOM 1.25
// A flow has at least this much to send while it is measured.
#define MEASURED_MIN_BYTES (128.0 * KIB)
// Flows get a connection for each such window, as far as a member's connections stay within the second figure.
#define CONNECTION_WINDOW_BYTES (768.0 * KIB)
#define CONNECTIONS_IN_ALL 128
#define NEAR_S 0.005
#define OPTIMISM 4
// A link that has never held a flow back is planned with this much more than it has carried. The meter corrects that.
#define LINK_OPTIMISM 2
// A further probe must promise this factor, and the last one must have gained it.
#define GAIN_MIN 1.06
#define LEAST_SHARE 0.002

bool survey_calls(const struct member_roles *roles, size_t member, size_t other)
{
    return member != other && roles->may_reduce[other] &&
           (!roles->may_reduce[member] || (member < other) == ((member + other) % 2 == 0));
}

static struct probe_schedule timed_schedule(double round_trip_s)
{
    struct probe_schedule schedule = {.request_s = DIAL_ROUND_TRIPS * round_trip_s + HANDSHAKES_S};
    schedule.send_s = schedule.request_s + round_trip_s + SKEW_S;
    schedule.warm_s = schedule.send_s + MAX(WARM_ROUND_TRIPS * round_trip_s, PHASE_MIN_S);
    double measuring_s = MAX(MEASURED_ROUND_TRIPS * round_trip_s, PHASE_MIN_S);
    schedule.measured_s = schedule.warm_s + measuring_s;
    schedule.end_s = schedule.measured_s + SPARE_ROUND_TRIPS * round_trip_s + measuring_s / 4;
    return schedule;
}

double survey_duration_s(double round_trip_s)
{
    return PING_ROUND_TRIPS * round_trip_s +
           TYPICAL_ROUND_COUNT * (timed_schedule(round_trip_s).end_s + 2 * round_trip_s);
}

static double quick_s(const struct network_map *map)
{
    return MAX(QUICK_ROUND_TRIPS * map_longest_round_trip_s(map), QUICK_MIN_S);
}

static size_t reducer_count(const struct member_roles *roles, size_t end)
{
    size_t count = 0;
    for (size_t i = 0; i < end; i++)
        count += roles->may_reduce[i];
    return count;
}

// In a group of three, two hubs would be all sending to all.
static size_t hub_round_count(const struct network_map *map, const struct member_roles *roles)
{
    return MIN(reducer_count(roles, map->member_count), map->member_count == 3 ? 3 : 2);
}

static bool is_hub(const struct network_map *map, const struct member_roles *roles, size_t member)
{
    return roles->may_reduce[member] && reducer_count(roles, member) % hub_round_count(map, roles) == map->round_count;
}

static struct tree_packing pack_optimistically(const struct network_map *map, const struct member_roles *roles)
{
    struct network_map hoped = *map;
    for (size_t i = 0; i < map_resource_count(map); i++)
        if (!map_is_full(map, i))
            map_set_rate(&hoped, i, OPTIMISM * map_rate(map, i), false);
    return trees_pack(&hoped, roles, LEAST_SHARE);
}

static void follow_plan(struct probe_schedule *schedule, const struct network_map *map,
                        const struct member_roles *roles, size_t own, double total_bytes)
{
    struct tree_packing packing = pack_optimistically(map, roles);
    double bytes_per_s = PLAN_HEADROOM / MAX(packing.s_per_byte, quick_s(map) / total_bytes);
    for (const struct tree *tree = packing.trees.items; tree < packing.trees.items + packing.trees.count; tree++)
        for (size_t i = 0; i < map->member_count; i++)
            if (tree->parents[own] == i || tree->parents[i] == own)
                schedule->bytes_per_s[i] += tree->share * bytes_per_s;
    free(packing.trees.items);
}

struct probe_schedule survey_schedule(const struct network_map *map, const struct member_roles *roles, size_t own,
                                      double total_bytes)
{
    double longest_s = map_longest_round_trip_s(map);
    struct probe_schedule schedule = timed_schedule(longest_s);
    if (map->next_probe == PROBE_PLAN)
        follow_plan(&schedule, map, roles, own, total_bytes);
    for (size_t i = 0; map->next_probe == PROBE_HUBS && i < map->member_count; i++)
        if (is_hub(map, roles, own) || is_hub(map, roles, i))
            schedule.bytes_per_s[i] =
                HUBS_HEADROOM * total_bytes / (double)reducer_count(roles, map->member_count) / quick_s(map);
    double partners = 0;
    for (size_t i = 0; i < map->member_count; i++)
        partners += map->next_probe == PROBE_HUBS ? i != own : schedule.bytes_per_s[i] > 0;
    for (size_t i = 0; i < map->member_count; i++) {
        if (schedule.bytes_per_s[i] == 0 || !survey_calls(roles, own, i))
            continue;
        // A plan's small flows stay small, or they would crowd out its large ones.
        double least_bytes = map->next_probe == PROBE_HUBS ? MEASURED_MIN_BYTES : 0;
        schedule.bytes_per_s[i] = MAX(schedule.bytes_per_s[i], least_bytes / (schedule.measured_s - schedule.warm_s));
        schedule.callee_delays_s[i] =
            schedule.send_s - schedule.request_s - map_link_between(map, own, i)->round_trip_s / 2;
        // Near and far flows get the same count, so that they share a bottleneck equally.
        double wanted = longest_s < NEAR_S ? 1 : schedule.bytes_per_s[i] * longest_s / CONNECTION_WINDOW_BYTES;
        schedule.connections[i] = (unsigned)MAX(MIN(MIN(wanted, CONNECTIONS_IN_ALL / partners), CONNECTIONS_MAX), 1);
    }
    return schedule;
}

static double packing_time_s(struct tree_packing packing, double total_bytes)
{
    free(packing.trees.items);
    return packing.s_per_byte * total_bytes;
}

void survey_advance(struct network_map *map, const struct survey_data *data, double total_bytes)
{
    const struct member_roles *roles = data->roles;
    double before_s =
        map->next_probe == PROBE_PLAN ? packing_time_s(trees_pack(map, roles, LEAST_SHARE), total_bytes) : INFINITY;
    infer_map(map, data);
    map->round_count = (unsigned)data->round_count;
    if (map->round_count < hub_round_count(map, roles)) {
        map->next_probe = PROBE_HUBS;
        return;
    }
    double sure_s = packing_time_s(trees_pack(map, roles, LEAST_SHARE), total_bytes);
    bool goes_on = map->round_count < MAP_ROUNDS_MAX && GAIN_MIN * sure_s < before_s && sure_s > quick_s(map) &&
                   GAIN_MIN * packing_time_s(pack_optimistically(map, roles), total_bytes) < sure_s;
    map->next_probe = goes_on ? PROBE_PLAN : PROBE_NONE;
    for (size_t i = map->member_count; !goes_on && i < map_resource_count(map); i++)
        if (!map_is_full(map, i))
            map_set_rate(map, i, LINK_OPTIMISM * map_rate(map, i), false);
}
