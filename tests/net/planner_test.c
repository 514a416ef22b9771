// The planner's arithmetic, on maps that are written by hand.
#include "net/averaging/planning/tree_packing.h"
#include "tests/support/testbed.h"

#include <math.h>

struct network {
    struct network_map map;
    struct member_roles roles;
};

// The members are dealt out to the sites in turn. All reduce and have values, and no link limits them yet.
static struct network network_of(size_t count, size_t site_count, double bytes_per_s)
{
    struct network network = {{.member_count = count, .site_count = site_count}};
    for (size_t i = 0; i < map_resource_count(&network.map); i++)
        map_set_rate(&network.map, i, i < count ? bytes_per_s : 1e12, true);
    for (size_t i = 0; i < count; i++) {
        network.map.members[i].site = (uint8_t)(i % site_count);
        network.roles.may_reduce[i] = network.roles.has_values[i] = true;
    }
    return network;
}

static void expect_spanning(const struct network *network, const struct tree *tree)
{
    size_t count = network->map.member_count, roots = 0;
    for (size_t i = 0; i < count; i++) {
        roots += tree->parents[i] == TREE_ROOT;
        cr_assert(tree->parents[i] != TREE_ABSENT || !network->roles.has_values[i]);
        for (size_t at = i, hops = 0; tree->parents[at] < TREE_ROOT; at = tree->parents[at])
            cr_assert(++hops < count && network->roles.may_reduce[tree->parents[at]] &&
                      tree->parents[tree->parents[at]] != TREE_ABSENT);
    }
    cr_assert_eq(roots, 1);
}

// The seconds for one byte, from the trees themselves.
static double time_of(const struct network *network)
{
    struct tree_packing packing = trees_pack(&network->map, &network->roles, 1e-4);
    double loads[MAP_RESOURCES_MAX] = {0}, shares = 0;
    for (const struct tree *tree = packing.trees.items; tree < packing.trees.items + packing.trees.count; tree++) {
        expect_spanning(network, tree);
        shares += tree->share;
        for (size_t i = 0; i < network->map.member_count; i++)
            if (tree->parents[i] < TREE_ROOT)
                loads_add_edge(loads, &network->map, i, tree->parents[i], tree->share);
    }
    free(packing.trees.items);
    cr_assert_float_eq(shares, 1, 1e-9);
    return loads_time_s(loads, &network->map, &(size_t){0});
}

#define expect_optimum(network, optimum_s)                                                                             \
    cr_expect(time_of(network) >= (optimum_s)*0.9999 && time_of(network) < (optimum_s)*1.05, "%g for %g",              \
              time_of(network), optimum_s)

Test(planner, equal_members_do_as_well_as_a_butterfly)
{
    for (size_t count = 3; count <= 96; count *= 2) {
        struct network network = network_of(count, 1, 1000);
        expect_optimum(&network, 2e-3 * (double)(count - 1) / (double)count);
    }
}

Test(planner, one_copy_crosses_the_link_between_two_sites)
{
    struct network network = network_of(16, 2, 1e6);
    map_set_rate(&network.map, map_link_resource(&network.map, 0, 1), 100, true);
    expect_optimum(&network, 1e-2);
}

Test(planner, three_sites_share_two_copies_over_their_three_links)
{
    struct network network = network_of(9, 3, 1e6);
    for (size_t link = 9; link < 12; link++)
        map_set_rate(&network.map, link, 100, true);
    expect_optimum(&network, 2 / 300.0);
}

Test(planner, slow_members_only_send_their_own_copy_where_a_helper_is_fast)
{
    struct network network = network_of(11, 1, 100);
    map_set_rate(&network.map, 4, 1e5, true);
    network.roles.has_values[4] = false;
    expect_optimum(&network, 1e-2);
    network.roles.may_reduce[4] = false;
    expect_optimum(&network, 1.8e-2);
}

Test(planner, any_map_gives_trees_that_span_the_members_with_values)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct random random = {seed};
        struct network network = network_of(3 + random_below(&random, 20), 1 + random_below(&random, MAP_SITES_MAX), 1);
        for (size_t i = 0; i < map_resource_count(&network.map); i++)
            map_set_rate(&network.map, i, pow(10, 13 * random_fraction(&random)), true);
        for (size_t i = 2; i < network.map.member_count; i++) {
            network.roles.may_reduce[i] = random_below(&random, 2);
            network.roles.has_values[i] = !network.roles.may_reduce[i] || random_below(&random, 4);
        }
        cr_assert_gt(time_of(&network), 0);
    }
}

static bool survives_the_wire(const struct network_map *map, size_t member_count)
{
    struct buffer bytes = {0};
    struct network_map copy;
    map_write(&bytes, map);
    bool does = map_read(&copy, buffer_span(&bytes), member_count) && map_digest(&copy) == map_digest(map);
    buffer_free(&bytes);
    return does;
}

Test(planner, a_map_that_no_survey_can_give_is_refused)
{
    struct network_map sound = network_of(4, 2, 100).map, maps[] = {sound, sound, sound, sound, sound};
    cr_assert(survives_the_wire(&sound, 4) && !survives_the_wire(&sound, 5));
    maps[0].members[3].site = 2;
    maps[1].members[1].bytes_per_s = NAN;
    maps[2].links[1][0].round_trip_s = -1;
    maps[3].round_count = MAP_ROUNDS_MAX + 1;
    maps[4].members[0].limit = LIMIT_PROCESSOR + 1;
    for (size_t i = 0; i < COUNT_OF(maps); i++)
        cr_expect(!survives_the_wire(&maps[i], 4), "map %zu", i);
}
