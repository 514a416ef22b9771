#include "net/averaging/planning/step_plan.h"

#include "base/units.h"

#include <math.h>
#include <stdlib.h>

// A pipeline fills and drains by one piece for each tree and hop, so more trees need more pieces.
#define PIECES_PER_TREE 64
#define PIECES_MIN 256
#define PIECES_MAX 2048
// Below the first size, headers and handling begin to count. Pieces go down to the second if the members need more.
#define PIECE_BYTES (16.0 * KIB)
#define PIECE_MIN_BYTES (2.0 * KIB)
#define PIECES_PER_MEMBER 12
// Besides its transfer, an all-reduce takes about this many round trips to get going and to drain. Relays lose more,
// and also some of the rate, to the queues between their hops.
#define DIRECT_ROUND_TRIPS 4
#define RELAYED_ROUND_TRIPS 8
#define RELAYED_SLOWDOWN 1.03
// Trees must promise this much more speed than the flat scheme, which rounds less often under a lossy codec.
#define TREES_GAIN_MIN 1.02
// The window keeps all trees in step. It holds this many round trips of data, and some pieces of each tree.
#define WINDOW_ROUND_TRIPS 4
#define WINDOW_PIECES_PER_TREE 6
// It is also an eighth of the tensors, up to this size, in case the map is too modest.
#define WINDOW_SHARE_DIVISOR 8
#define WINDOW_SHARE_MAX_BYTES (16.0 * MIB)
// Below this round trip, one connection fills any link.
#define NEAR_S 0.002
// A connection reaches the first window within a few round trips. The second is what a lossy path may allow.
#define QUICK_WINDOW_BYTES (128.0 * KIB)
#define LOSSY_WINDOW_BYTES (24.0 * KIB)
#define CONNECTION_HEADROOM 1.5

struct member_roles member_roles_of(const struct group *group)
{
    struct member_roles roles = {0};
    for (size_t i = 0; i < group->count; i++) {
        roles.may_reduce[i] = group->members[i].bandwidth != 0;
        roles.has_values[i] = !group->members[i].info.has_no_values;
    }
    return roles;
}

static struct step_plan *create_empty(const struct network_map *map, const struct group *group, double total_bytes)
{
    struct step_plan *plan = NEW(struct step_plan);
    plan->map = *map;
    plan->roles = member_roles_of(group);
    plan->total_bytes = total_bytes;
    plan->edge_bytes = NEW_ARRAY(float, group->count * group->count);
    return plan;
}

static void add_edge(struct step_plan *plan, size_t member, size_t reducer, double bytes)
{
    plan->edge_bytes[member * plan->map.member_count + reducer] += (float)bytes;
    plan->longest_edge_s = MAX(plan->longest_edge_s, map_link_between(&plan->map, member, reducer)->round_trip_s);
    loads_add_edge(plan->loads, &plan->map, member, reducer, bytes);
}

// From 1 to CONNECTIONS_MAX.
static double connections_needed(const struct step_plan *plan, size_t member, size_t reducer)
{
    const struct map_link *link = map_link_between(&plan->map, member, reducer);
    if (link->round_trip_s < NEAR_S || map_is_relayed(&plan->map, member, reducer))
        return 1;
    double bytes_per_s = plan->edge_bytes[member * plan->map.member_count + reducer] / MAX(plan->transfer_s, 1e-9);
    // Connections share a link equally. So near and far edges get theirs at the same rate, and the messages on all of
    // them arrive together: more than a round trip of those would come in bursts, with pauses in between.
    double for_start = bytes_per_s * plan->longest_edge_s / MAX(QUICK_WINDOW_BYTES, plan->message_bytes);
    double as_probed = CONNECTION_HEADROOM * bytes_per_s / MAX(link->connection_bytes_per_s, 1);
    double if_lossy = bytes_per_s * link->round_trip_s / LOSSY_WINDOW_BYTES;
    return MIN(MAX(MAX(for_start, MIN(as_probed, if_lossy)), 1), CONNECTIONS_MAX);
}

// The flat scheme has no window that keeps its edges in step, so each connection must have the same work.
static double even_connection_bytes(const struct step_plan *plan)
{
    size_t count = plan->map.member_count;
    double least_bytes = plan->total_bytes;
    for (size_t i = 0; i < count * count; i++)
        if (connections_needed(plan, i / count, i % count) > 1)
            least_bytes = MIN(least_bytes, plan->edge_bytes[i] / ceil(connections_needed(plan, i / count, i % count)));
    return least_bytes;
}

// Parts travel in waves, one on each connection, and the answers to a wave can begin only when it has arrived. With
// few waves, a member that reduces little has its uplink idle while its downlink works.
static double drain_s(const struct step_plan *plan, size_t part_count)
{
    const struct network_map *map = &plan->map;
    double one_way[2][MAP_RESOURCES_MAX] = {0}, wave_parts = 0;
    for (size_t member = 0; member < map->member_count; member++) {
        double connections = 0;
        for (size_t reducer = 0; reducer < map->member_count; reducer++) {
            double bytes = plan->edge_bytes[member * map->member_count + reducer];
            size_t link = map_link_resource(map, member, reducer);
            one_way[0][member] += bytes;
            one_way[1][reducer] += bytes;
            if (link != NO_RESOURCE)
                one_way[map_link_direction(map, member, reducer)][link] += bytes;
            connections += bytes > 0 ? step_plan_connections(plan, member, reducer) : 0;
        }
        wave_parts = MAX(wave_parts, connections);
    }
    size_t slowest;
    double in_turn_s = 2 * MAX(loads_time_s(one_way[0], map, &slowest), loads_time_s(one_way[1], map, &slowest));
    return MAX(in_turn_s - plan->transfer_s, 0) * MIN(wave_parts / (double)part_count, 1);
}

static void fill_flat(struct step_plan *plan, const struct tensor_set *tensors, const size_t *ends)
{
    for (size_t reducer = 0, part = 0; reducer < plan->map.member_count; reducer++) {
        double bytes = 0;
        for (; part < ends[reducer]; part++)
            bytes += (double)part_encoded_bytes(&tensors->parts.items[part]);
        for (size_t member = 0; bytes > 0 && member < plan->map.member_count; member++) {
            if (member != reducer)
                add_edge(plan, member, reducer, bytes);
        }
    }
    plan->round_trip_s = plan->longest_edge_s;
    plan->hops = 1;
    plan->message_bytes = plan->total_bytes / (double)tensors->parts.count;
    plan->transfer_s = loads_time_s(plan->loads, &plan->map, &plan->slowest);
    plan->connection_bytes = even_connection_bytes(plan);
    plan->transfer_s += drain_s(plan, tensors->parts.count);
}

// Each piece goes to the tree that would finish its share least early, so all trees advance together.
static void deal_pieces(struct step_plan *plan, double *tree_bytes)
{
    const struct tree *trees = plan->packing.trees.items;
    plan->piece_trees = NEW_ARRAY(uint8_t, plan->pieces.count);
    for (size_t piece = 0; piece < plan->pieces.count; piece++) {
        double bytes = (double)part_encoded_bytes(&plan->pieces.items[piece]);
        size_t best = 0;
        for (size_t i = 1; i < plan->packing.trees.count; i++)
            if ((tree_bytes[i] + bytes) * trees[best].share < (tree_bytes[best] + bytes) * trees[i].share)
                best = i;
        tree_bytes[best] += bytes;
        plan->piece_trees[piece] = (uint8_t)best;
    }
}

static unsigned most_further_connections(const struct step_plan *plan)
{
    unsigned most = 0;
    for (size_t member = 0; member < plan->map.member_count; member++) {
        unsigned count = 0;
        for (size_t reducer = 0; reducer < plan->map.member_count; reducer++)
            count += step_plan_connections(plan, member, reducer) - 1;
        most = MAX(most, count);
    }
    return most;
}

static void fill_trees(struct step_plan *plan, const struct tensor_set *tensors)
{
    double even_bytes = plan->total_bytes / (double)(PIECES_PER_MEMBER * plan->map.member_count);
    double least_bytes = MIN(MAX(even_bytes, PIECE_MIN_BYTES), PIECE_BYTES);
    double most_pieces = MIN(MAX(plan->total_bytes / least_bytes, 1), PIECES_MAX);
    plan->packing = trees_pack(&plan->map, &plan->roles, 0.5 / most_pieces);
    size_t tree_count = plan->packing.trees.count;
    size_t piece_bytes = MAX((size_t)plan->total_bytes / MIN(MAX(PIECES_PER_TREE * tree_count, PIECES_MIN), PIECES_MAX),
                             (size_t)least_bytes);
    plan->pieces = tensor_set_cut(tensors, piece_bytes);
    double tree_bytes[TREES_MAX] = {0};
    deal_pieces(plan, tree_bytes);
    for (size_t i = 0; i < tree_count; i++) {
        const struct tree *tree = &plan->packing.trees.items[i];
        for (size_t member = 0; member < plan->map.member_count; member++)
            if (tree->parents[member] < TREE_ROOT)
                add_edge(plan, member, tree->parents[member], tree_bytes[i]);
        unsigned hops;
        double round_trip_s = tree_round_trip_s(tree, &plan->map, &hops);
        plan->round_trip_s = MAX(plan->round_trip_s, round_trip_s);
        plan->hops = MAX(plan->hops, hops);
    }
    plan->transfer_s = loads_time_s(plan->loads, &plan->map, &plan->slowest);
    plan->message_bytes = plan->total_bytes / (double)plan->pieces.count;
    double for_latency = WINDOW_ROUND_TRIPS * plan->round_trip_s * plan->total_bytes / MAX(plan->transfer_s, 1e-9);
    double for_trees = WINDOW_PIECES_PER_TREE * (double)(tree_count + plan->hops + most_further_connections(plan)) *
                       plan->message_bytes;
    double for_doubt = MIN(plan->total_bytes / WINDOW_SHARE_DIVISOR, WINDOW_SHARE_MAX_BYTES);
    plan->window_bytes = (size_t)MIN(MAX(for_latency + for_trees, for_doubt), plan->total_bytes) + 1;
}

static double expected_s(const struct step_plan *plan)
{
    return plan->hops > 1 ? RELAYED_SLOWDOWN * plan->transfer_s + RELAYED_ROUND_TRIPS * plan->round_trip_s
                          : plan->transfer_s + DIRECT_ROUND_TRIPS * plan->round_trip_s;
}

struct step_plan *step_plan_create(const struct network_map *map, const struct group *group,
                                   const struct tensor_set *tensors, const size_t *flat_ends, enum plan_choice choice)
{
    double total_bytes = (double)tensors->encoded_bytes;
    struct step_plan *flat = create_empty(map, group, total_bytes), *trees = create_empty(map, group, total_bytes);
    fill_flat(flat, tensors, flat_ends);
    fill_trees(trees, tensors);
    // The flat scheme would also give a share to a member of which nothing is known.
    bool is_flat_known = true;
    for (size_t i = 0; i < group->count; i++)
        is_flat_known &= map_rate(map, i) > 0;
    bool stays_flat =
        choice == CHOOSE_FASTER && is_flat_known && expected_s(flat) <= TREES_GAIN_MIN * expected_s(trees);
    step_plan_free(stays_flat ? trees : flat);
    return stays_flat ? flat : trees;
}

void step_plan_free(struct step_plan *plan)
{
    if (!plan)
        return;
    part_pieces_free(&plan->pieces);
    free(plan->packing.trees.items);
    free(plan->piece_trees);
    free(plan->edge_bytes);
    free(plan);
}

unsigned step_plan_connections(const struct step_plan *plan, size_t member, size_t reducer)
{
    if (step_plan_has_trees(plan))
        return (unsigned)ceil(connections_needed(plan, member, reducer));
    double count = round(plan->edge_bytes[member * plan->map.member_count + reducer] / plan->connection_bytes);
    bool is_near = map_link_between(&plan->map, member, reducer)->round_trip_s < NEAR_S;
    return is_near || map_is_relayed(&plan->map, member, reducer) ? 1 : (unsigned)MIN(MAX(count, 1), CONNECTIONS_MAX);
}

// A site is named after its first member.
static void describe_site(struct buffer *line, const struct network_map *map, const struct group *group, size_t site)
{
    size_t first = 0, count = 0;
    for (size_t i = group->count; i-- > 0;) {
        first = map->members[i].site == site ? i : first;
        count += map->members[i].site == site;
    }
    buffer_print(line, "%s", peer_id_to_text(&group->members[first].peer).text);
    if (count > 1)
        buffer_print(line, " with %zu more", count - 1);
}

static void describe_limit(struct buffer *line, const struct network_map *map, const struct group *group,
                           size_t slowest)
{
    static const char *const LIMITS[] = {
        [LIMIT_UPLINK] = "uplink", [LIMIT_DOWNLINK] = "downlink", [LIMIT_PROCESSOR] = "processor"};
    if (slowest < group->count) {
        buffer_print(line, "the %s of %s", LIMITS[map->members[slowest].limit],
                     peer_id_to_text(&group->members[slowest].peer).text);
    } else if (slowest == map_relay_resource(map)) {
        buffer_print(line, "the relays between members behind NAT");
    } else {
        size_t sites[2];
        map_link_sites(map, slowest, sites);
        buffer_print(line, "the link between the site of ");
        describe_site(line, map, group, sites[0]);
        buffer_print(line, " and that of ");
        describe_site(line, map, group, sites[1]);
    }
    buffer_print(line, " (%s%s each way)", map_is_full(map, slowest) ? "" : "an estimated ",
                 unit_format(UNIT_BITS_PER_S, 8 * map_rate(map, slowest)).text);
}

void step_plan_describe(struct buffer *line, const struct step_plan *plan, const struct network_map *map,
                        const struct group *group)
{
    size_t reducers = 0, sites = 0, trees = plan->packing.trees.count;
    bool is_counted[MAP_SITES_MAX] = {0};
    for (size_t i = 0; i < group->count; i++) {
        bool reduces = false;
        for (size_t member = 0; member < group->count; member++)
            reduces |= plan->edge_bytes[member * group->count + i] > 0;
        reducers += reduces;
        sites += !is_counted[plan->map.members[i].site];
        is_counted[plan->map.members[i].site] = true;
    }
    if (trees)
        buffer_print(line, "%zu %s of %s%u %s", trees, trees == 1 ? "tree" : "trees",
                     trees > 1 && plan->hops > 1 ? "up to " : "", plan->hops, plan->hops == 1 ? "hop" : "hops");
    else
        buffer_print(line, "flat");
    buffer_print(line, ", %zu of %zu members reducing, %zu %s; planned for %s, limited by ", reducers, group->count,
                 sites, sites == 1 ? "site" : "sites", unit_format(UNIT_SECONDS, expected_s(plan)).text);
    size_t slowest;
    loads_time_s(plan->loads, map, &slowest);
    describe_limit(line, map, group, slowest);
}

void step_plan_describe_unmeasured(struct buffer *line, const struct group *group, const size_t *ends,
                                   const struct group_member *slowest)
{
    size_t reducers = 0;
    for (size_t i = 0; i < group->count; i++)
        reducers += ends[i] > (i ? ends[i - 1] : 0);
    buffer_print(line, "flat, %zu of %zu members reducing; the network was not measured", reducers, group->count);
    if (slowest)
        buffer_print(line, ", and the others waited for %s", peer_id_to_text(&slowest->peer).text);
}
