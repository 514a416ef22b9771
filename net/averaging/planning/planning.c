#include "net/averaging/planning/planning.h"

#include "net/marks.h"
#include "net/wire/proto.h"

#include <stdlib.h>

// No plan gains much on an all-reduce that is shorter than this.
#define WORTHWHILE_ROUND_TRIPS 8
#define WORTHWHILE_MIN_S 0.2
// Before a first step, a group that stays together assumes a slow network, since one survey serves all of its steps.
// Any other assumes a fast one.
#define SLOW_GUESS_BYTES_PER_S (5e6 / 8)
#define FAST_GUESS_BYTES_PER_S (1e9 / 8)
// Surveys take one part in this many of the time, at most.
#define SURVEY_BUDGET_DIVISOR 30
// Only a survey shows that something has become faster. One is due after this many steps, and this many times its
// own duration in all-reduces.
#define REFRESH_STEPS 8
#define REFRESH_DURATIONS 100
// A member that limits a plan is named as the slowest if it is this much slower than half of the others.
#define SLOW_FACTOR 2

void planning_add_info(struct member_info *info, const struct averaging_context *context)
{
    const struct network_memory *memory = &context->network;
    info->planner_version = context->options.planning == PLANNING_FLAT ? 0 : PLANNER_VERSION;
    info->insists_on_trees = context->options.planning == PLANNING_TREES;
    info->has_no_values = context->options.has_no_values;
    info->allreduce_ns = memory->allreduce_ns;
    info->survey_pause_ns = MAX(memory->next_survey_ns - world_now_ns(context->world), 0);
}

// A pair moves the same bytes under every plan, and a single reducer leaves no choice.
static bool can_plan(const struct group *group)
{
    size_t reducers = 0, holders = 0;
    for (const struct group_member *member = group->members; member < group->members + group->count; member++) {
        if (member->info.planner_version != PLANNER_VERSION || member->info.atomic == ATOMIC_OFF)
            return false;
        reducers += member->bandwidth != 0;
        holders += !member->info.has_no_values;
    }
    return group->count >= 3 && group->count <= MAP_MEMBERS_MAX && reducers >= 2 && holders >= 2;
}

static bool insists_on_trees(const struct group *group)
{
    bool does = false;
    for (size_t i = 0; i < group->count; i++)
        does |= group->members[i].info.insists_on_trees;
    return does;
}

static bool survey_pays(const struct averaging_context *context, const struct group *group)
{
    int64_t allreduce_ns = 0, pause_ns = 0, round_trip_ns = world_typical_round_trip_ns(context->world);
    bool is_on_one_machine = true;
    for (size_t i = 0; i < group->count; i++) {
        allreduce_ns = MAX(allreduce_ns, group->members[i].info.allreduce_ns);
        pause_ns = MAX(pause_ns, group->members[i].info.survey_pause_ns);
        is_on_one_machine = is_on_one_machine &&
                            (i == group->own || world_link_stats(context->world, &group->members[i].peer).is_loopback);
    }
    // Under group bits, the next step has other members. On one machine, all flows share the same cores.
    bool serves_many_steps = !context->has_group_bits && !is_on_one_machine;
    double round_trip_s = to_seconds(round_trip_ns), expected_s = to_seconds(allreduce_ns);
    // In the flat scheme a member moves about two copies, and whoever reduces a part gets it from all the others.
    size_t bytes = context->exchanged->encoded_bytes;
    if (allreduce_ns == 0)
        expected_s = (double)MAX(2 * bytes, (group->count - 1) * MIN(bytes, context->options.part_bytes)) /
                     (serves_many_steps ? SLOW_GUESS_BYTES_PER_S : FAST_GUESS_BYTES_PER_S);
    if (!serves_many_steps)
        return expected_s >= SURVEY_BUDGET_DIVISOR * survey_duration_s(round_trip_s);
    return expected_s >= MAX(WORTHWHILE_ROUND_TRIPS * round_trip_s, WORTHWHILE_MIN_S) &&
           to_seconds(pause_ns) <= expected_s;
}

// Returns how many of the members are on the remembered map.
static size_t recall(struct network_map *map, const struct network_memory *memory, const struct group *group)
{
    size_t indices[MAP_MEMBERS_MAX], known = 0;
    if (!memory->map)
        return 0;
    for (size_t i = 0; i < group->count; i++)
        for (indices[i] = 0; indices[i] < memory->map->member_count; indices[i]++)
            if (peer_id_equal(&memory->peers[indices[i]], &group->members[i].peer))
                break;
    *map = map_select(memory->map, indices, group->count);
    for (size_t i = 0; i < group->count; i++)
        known += map_rate(map, i) > 0;
    return known;
}

void planning_open(struct buffer *bytes, const struct averaging_context *context, const struct group *group)
{
    if (!can_plan(group))
        return;
    struct network_map map;
    size_t known = recall(&map, &context->network, group);
    // Members that are not on the map reduce nothing, so it is of use only while they are few.
    bool is_usable = 4 * known >= 3 * group->count;
    bool is_due = known < group->count || map.is_doubted ||
                  (map.age_steps >= REFRESH_STEPS && map.age_s >= REFRESH_DURATIONS * map.survey_s);
    if (is_due && ((!is_usable && insists_on_trees(group)) || survey_pays(context, group)))
        map = map_unsurveyed(group->count);
    else if (!is_usable)
        return;
    map_write(bytes, &map);
}

void planning_remember(struct averaging_context *context, const struct network_map *map, const struct group *group,
                       int64_t allreduce_ns, int64_t survey_ns)
{
    struct network_memory *memory = &context->network;
    memory->allreduce_ns = allreduce_ns;
    if (survey_ns)
        memory->next_survey_ns = world_now_ns(context->world) + SURVEY_BUDGET_DIVISOR * survey_ns;
    if (!map || map->next_probe != PROBE_NONE)
        return;
    free(memory->map);
    free(memory->peers);
    memory->map = duplicate(map, sizeof *map);
    memory->peers = NEW_ARRAY(struct peer_id, group->count);
    for (size_t i = 0; i < group->count; i++)
        memory->peers[i] = group->members[i].peer;
}

bool planning_keep_survivors(struct network_map *map, const struct group *group, const struct group *survivors)
{
    size_t indices[MAP_MEMBERS_MAX];
    if (!can_plan(survivors))
        return false;
    for (size_t i = 0; i < survivors->count; i++)
        indices[i] = group_find(group, &survivors->members[i].peer);
    bool starts_over = map->next_probe != PROBE_NONE && survivors->count < group->count;
    mark_if(starts_over, MARK_SURVEY_RESTARTED);
    *map = starts_over ? map_unsurveyed(survivors->count) : map_select(map, indices, survivors->count);
    return true;
}

struct step_plan *planning_make_plan(const struct network_map *map, const struct group *group,
                                     const struct tensor_set *tensors, const size_t *flat_ends)
{
    return step_plan_create(map, group, tensors, flat_ends, insists_on_trees(group) ? CHOOSE_TREES : CHOOSE_FASTER);
}

static void read_measurements(const Pb__Measurement **measurements, const struct ballot *ballots, size_t count,
                              struct arena *arena)
{
    for (size_t i = 0; i < count; i++)
        measurements[i] = ballots[i].vote ? proto_unpack(&pb__measurement__descriptor,
                                                         proto_span(ballots[i].vote->measurement), arena)
                                          : NULL;
}

static void set_map(struct verdict *verdict, const struct network_map *map, struct arena *arena)
{
    struct buffer bytes = {0};
    map_write(&bytes, map);
    verdict->network_map = arena_copy(arena, buffer_span(&bytes));
    buffer_free(&bytes);
}

// Without a map in the verdict, the group goes on with the flat scheme.
void planning_review_probe(struct verdict *verdict, const struct ballot *ballots, const struct network_map *map,
                           const struct group *group, double total_bytes, double survey_s, struct arena *arena)
{
    struct member_roles roles = member_roles_of(group);
    struct survey_data data = {.member_count = group->count,
                               .round_count = map->next_probe == PROBE_PING ? 0 : map->round_count + 1,
                               .roles = &roles};
    struct arena scratch = {0};
    read_measurements(data.members, ballots, group->count, &scratch);
    bool are_sound = true;
    for (size_t i = 0; i < group->count; i++)
        are_sound &= measurement_is_sound(data.members[i], data.member_count, data.round_count);
    if (are_sound) {
        struct network_map next = *map;
        survey_advance(&next, &data, total_bytes);
        next.survey_s = (float)survey_s;
        set_map(verdict, &next, arena);
    }
    arena_free(&scratch);
}

static bool is_much_slower(const struct network_map *map, size_t member)
{
    size_t faster = 0;
    for (size_t i = 0; i < map->member_count; i++)
        faster += map_rate(map, i) >= SLOW_FACTOR * map_rate(map, member);
    return 2 * faster >= map->member_count;
}

void planning_review_allreduce(struct verdict *verdict, const struct ballot *ballots, const struct step_plan *plan,
                               struct arena *arena)
{
    const Pb__Measurement *measurements[MAP_MEMBERS_MAX] = {0};
    struct arena scratch = {0};
    struct network_map map = plan->map;
    read_measurements(measurements, ballots, map.member_count, &scratch);
    meter_update_map(&map, plan, measurements);
    set_map(verdict, &map, arena);
    size_t slowest;
    loads_time_s(plan->loads, &map, &slowest);
    if (step_plan_has_trees(plan))
        verdict->slowest = slowest < map.member_count && is_much_slower(&map, slowest) ? slowest + 1 : 0;
    arena_free(&scratch);
}

size_t planning_find_slowest(const struct ballot *ballots, const struct step_plan *plan)
{
    const Pb__Measurement *measurements[MAP_MEMBERS_MAX] = {0};
    struct arena arena = {0};
    size_t count = plan->map.member_count;
    read_measurements(measurements, ballots, count, &arena);
    size_t resource = meter_find_bottleneck(plan, measurements);
    arena_free(&arena);
    resource = resource == NO_RESOURCE ? plan->slowest : resource;
    if (resource < count)
        return resource + 1;
    if (resource == map_relay_resource(&plan->map)) {
        while (!map_uses_relay(&plan->map, count - 1))
            count--;
        return count;
    }
    // Behind a slow link, the smaller site loses a member.
    size_t sites[2], sizes[2] = {0}, lasts[2] = {0};
    map_link_sites(&plan->map, resource, sites);
    for (size_t i = 0; i < 2 * count; i++) {
        sizes[i % 2] += plan->map.members[i / 2].site == sites[i % 2];
        lasts[i % 2] = plan->map.members[i / 2].site == sites[i % 2] ? i / 2 + 1 : lasts[i % 2];
    }
    return lasts[sizes[1] <= sizes[0]];
}
