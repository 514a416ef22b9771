#include "net/averaging/planning/tree_packing.h"

#include "base/hash.h"
#include "base/memo.h"

#include <math.h>
#include <string.h>

// The power goes from 2^3 to 2^7. A low one converges quickly, and a high one is close to the maximum.
#define SQUARINGS_FIRST 3
#define SQUARINGS_LAST 7
#define STEPS_PER_MEMBER 3
#define STEPS_MIN 30
#define BISECTIONS 14
// A step that would gain less than this share of the cost ends the work at one power.
#define GAIN_MIN 0.004
// Load above this share of the slowest resource's time is spread a little, so that a small error in the map does not
// make a second bottleneck. Below it, the fastest members do all the work, which keeps the trees few.
#define HEADROOM_FROM 0.5
#define HEADROOM_PRICE 0.02
#define FAST_MEMBER_PRICE 1e-5
// What a hop costs besides its round trip.
#define HOP_S 1e-3

struct solver {
    const struct network_map *map;
    const struct member_roles *roles;
    bool may_reduce[MAP_MEMBERS_MAX];
    size_t resource_count;
    double s_per_byte[MAP_RESOURCES_MAX]; // 0 for a member that has not been measured
    double loads[MAP_RESOURCES_MAX], prices[MAP_RESOURCES_MAX];
    double link_prices[MAP_SITES_MAX][MAP_SITES_MAX]; // the same prices by site, with 0 within one
    double slowest_s;                                 // for one byte of the tensors
    unsigned squarings;
    struct tree_packing packing;
};

void loads_add_edge(double *loads, const struct network_map *map, size_t member, size_t other, double bytes)
{
    size_t link = map_link_resource(map, member, other);
    loads[member] += bytes;
    loads[other] += bytes;
    if (link != NO_RESOURCE)
        loads[link] += bytes;
}

double loads_time_s(const double *loads, const struct network_map *map, size_t *slowest)
{
    double longest_s = 0;
    *slowest = 0;
    for (size_t i = 0; i < map_resource_count(map); i++) {
        double time_s = map_rate(map, i) > 0 ? loads[i] / map_rate(map, i) : 0;
        *slowest = time_s > longest_s ? i : *slowest;
        longest_s = MAX(longest_s, time_s);
    }
    return longest_s;
}

static bool has_parent(const struct tree *tree, size_t member)
{
    return tree->parents[member] < TREE_ROOT;
}

static void add_tree_loads(double *loads, const struct network_map *map, const struct tree *tree, double share)
{
    for (size_t i = 0; i < map->member_count; i++)
        if (has_parent(tree, i))
            loads_add_edge(loads, map, i, tree->parents[i], share);
}

double tree_round_trip_s(const struct tree *tree, const struct network_map *map, unsigned *hops)
{
    double longest_s = 0;
    *hops = 0;
    for (size_t i = 0; i < map->member_count; i++) {
        double path_s = 0;
        unsigned path_hops = 0;
        for (size_t at = i; has_parent(tree, at); at = tree->parents[at], path_hops++)
            path_s += map_link_between(map, at, tree->parents[at])->round_trip_s + HOP_S;
        longest_s = MAX(longest_s, path_s);
        *hops = MAX(*hops, path_hops);
    }
    return longest_s;
}

// The slope of the cost in that resource's load.
static double price_at(const struct solver *solver, size_t resource, double load)
{
    double weight = solver->s_per_byte[resource] / solver->slowest_s, fullness = MIN(load * weight, 2);
    // Smaller ones would only underflow.
    double power = fullness > 0.1 ? fullness : 0;
    for (unsigned i = 0; i < solver->squarings; i++)
        power *= power;
    return weight * (power + HEADROOM_PRICE * MAX(fullness - HEADROOM_FROM, 0) +
                     (resource < solver->map->member_count ? FAST_MEMBER_PRICE : 0));
}

static void copy_link_prices(struct solver *solver)
{
    const double *price = &solver->prices[solver->map->member_count];
    for (size_t high = 1; high < solver->map->site_count; high++)
        for (size_t low = 0; low < high; low++)
            solver->link_prices[high][low] = solver->link_prices[low][high] = *price++;
}

static void update_prices(struct solver *solver)
{
    solver->slowest_s = 0;
    for (size_t i = 0; i < solver->resource_count; i++)
        solver->slowest_s = MAX(solver->slowest_s, solver->loads[i] * solver->s_per_byte[i]);
    solver->slowest_s = solver->slowest_s > 0 ? solver->slowest_s : 1;
    for (size_t i = 0; i < solver->resource_count; i++)
        solver->prices[i] = price_at(solver, i, solver->loads[i]);
    copy_link_prices(solver);
}

static inline double edge_price(const struct solver *solver, size_t member, size_t other)
{
    const struct map_member *members = solver->map->members;
    return solver->prices[member] + solver->prices[other] +
           (map_is_relayed(solver->map, member, other)
                ? solver->prices[map_relay_resource(solver->map)]
                : solver->link_prices[members[member].site][members[other].site]);
}

static double tree_price(const struct solver *solver, const struct tree *tree)
{
    double price = 0;
    for (size_t i = 0; i < solver->map->member_count; i++)
        price += has_parent(tree, i) ? edge_price(solver, i, tree->parents[i]) : 0;
    return price;
}

static bool are_alike(const struct network_map *map, size_t member, size_t other)
{
    return map->members[member].site == map->members[other].site &&
           map_uses_relay(map, member) == map_uses_relay(map, other);
}

// Each site's cheapest reducer with relayed paths and its cheapest without, with the cheapest of all first. No other
// member needs to have children.
static size_t find_hubs(const struct solver *solver, bool takes_helpers, size_t *hubs)
{
    size_t count = 0;
    for (size_t i = 0; i < solver->map->member_count; i++) {
        if (!solver->may_reduce[i] || !(takes_helpers || solver->roles->has_values[i]))
            continue;
        size_t place = 0;
        while (place < count && !are_alike(solver->map, hubs[place], i))
            place++;
        if (place < count && solver->prices[hubs[place]] <= solver->prices[i])
            continue;
        count += place == count;
        hubs[place] = i;
        if (solver->prices[i] < solver->prices[hubs[0]]) {
            hubs[place] = hubs[0];
            hubs[0] = i;
        }
    }
    return count;
}

static size_t cheapest_hub(const struct solver *solver, size_t member, const size_t *hubs, size_t count)
{
    size_t best = hubs[0];
    double best_price = edge_price(solver, member, best);
    for (size_t i = 1; i < count; i++) {
        double price = edge_price(solver, member, hubs[i]);
        best = price < best_price ? hubs[i] : best;
        best_price = MIN(price, best_price);
    }
    return best;
}

// A member without values is of no use with fewer than two edges.
static void prune_helpers(const struct solver *solver, struct tree *tree, const size_t *hubs, size_t hub_count)
{
    for (size_t i = hub_count; i-- > 0;) {
        size_t hub = hubs[i], children = 0;
        for (size_t member = 0; member < solver->map->member_count; member++)
            children += tree->parents[member] == hub;
        if (!solver->roles->has_values[hub] && children == 0)
            tree->parents[hub] = TREE_ABSENT;
    }
}

// Prim's algorithm joins the hubs, and everybody else hangs on one of them. False if there is no hub.
static bool span_cheaply(const struct solver *solver, bool takes_helpers, struct tree *tree)
{
    size_t hubs[2 * MAP_SITES_MAX], count = find_hubs(solver, takes_helpers, hubs);
    if (count == 0)
        return false;
    *tree = (struct tree){0};
    memset(tree->parents, TREE_ABSENT, sizeof tree->parents);
    tree->parents[hubs[0]] = TREE_ROOT;
    for (size_t joined = 1; joined < count; joined++) {
        size_t next = joined, latest = hubs[joined - 1];
        for (size_t i = joined; i < count; i++) {
            uint8_t *parent = &tree->parents[hubs[i]];
            if (joined == 1 || edge_price(solver, hubs[i], latest) < edge_price(solver, hubs[i], *parent))
                *parent = (uint8_t)latest;
            if (edge_price(solver, hubs[i], *parent) < edge_price(solver, hubs[next], tree->parents[hubs[next]]))
                next = i;
        }
        size_t hub = hubs[next];
        hubs[next] = hubs[joined];
        hubs[joined] = hub;
    }
    for (size_t i = 0; i < solver->map->member_count; i++)
        if (tree->parents[i] == TREE_ABSENT && solver->roles->has_values[i])
            tree->parents[i] = (uint8_t)cheapest_hub(solver, i, hubs, count);
    prune_helpers(solver, tree, hubs, count);
    return true;
}

static struct tree cheapest_tree(const struct solver *solver)
{
    struct tree with_helpers, without;
    span_cheaply(solver, true, &with_helpers);
    bool has_helper = false;
    for (size_t i = 0; i < solver->map->member_count; i++)
        has_helper |= !solver->roles->has_values[i];
    return has_helper && span_cheaply(solver, false, &without) &&
                   tree_price(solver, &without) <= tree_price(solver, &with_helpers)
               ? without
               : with_helpers;
}

// How much of the share of `from` is best moved to `to`.
static double best_move(const struct solver *solver, const struct tree *from, const struct tree *to)
{
    double changes[MAP_RESOURCES_MAX] = {0}, low = 0, high = from->share;
    add_tree_loads(changes, solver->map, to, 1);
    add_tree_loads(changes, solver->map, from, -1);
    for (unsigned i = 0; i < BISECTIONS; i++) {
        double move = i == 0 ? high : (low + high) / 2, slope = 0;
        for (size_t r = 0; r < solver->resource_count; r++)
            slope += changes[r] == 0 ? 0 : changes[r] * price_at(solver, r, solver->loads[r] + move * changes[r]);
        if (slope <= 0 && i == 0)
            return move;
        *(slope <= 0 ? &low : &high) = move;
    }
    return low;
}

// Returns the packing's own copy of the tree. If there is no room for a new one, it is its cheapest instead.
static struct tree *adopt(struct solver *solver, const struct tree *tree, struct tree *cheapest)
{
    struct tree_packing *packing = &solver->packing;
    for (size_t i = 0; i < packing->trees.count; i++)
        if (memcmp(packing->trees.items[i].parents, tree->parents, solver->map->member_count) == 0)
            return &packing->trees.items[i];
    if (packing->trees.count == TREES_MAX)
        return cheapest;
    struct tree *added = ARRAY_APPEND(packing->trees);
    *added = *tree;
    return added;
}

static void remove_below(struct tree_packing *packing, double least_share)
{
    size_t kept = 0;
    for (size_t i = 0; i < packing->trees.count; i++)
        if (packing->trees.items[i].share >= least_share && packing->trees.items[i].share > 0)
            packing->trees.items[kept++] = packing->trees.items[i];
    packing->trees.count = kept;
}

// Moves share from the dearest tree to the cheapest one. False if there is nothing more to gain.
static bool improve(struct solver *solver)
{
    struct tree_packing *packing = &solver->packing;
    update_prices(solver);
    size_t dearest = 0, cheapest = 0;
    double prices[TREES_MAX], mean_price = 0;
    for (size_t i = 0; i < packing->trees.count; i++) {
        prices[i] = tree_price(solver, &packing->trees.items[i]);
        mean_price += prices[i] * packing->trees.items[i].share;
        dearest = prices[i] > prices[dearest] ? i : dearest;
        cheapest = prices[i] < prices[cheapest] ? i : cheapest;
    }
    struct tree best = cheapest_tree(solver);
    if (mean_price - tree_price(solver, &best) <= GAIN_MIN * mean_price)
        return false;
    struct tree *to = adopt(solver, &best, &packing->trees.items[cheapest]), *from = &packing->trees.items[dearest];
    double move = best_move(solver, from, to);
    add_tree_loads(solver->loads, solver->map, from, -move);
    add_tree_loads(solver->loads, solver->map, to, move);
    from->share -= move;
    to->share += move;
    remove_below(packing, 0);
    return move > 0;
}

// The root moves towards the centre of the tree, which shortens the longest path and changes no load.
static void centre(const struct solver *solver, struct tree *tree)
{
    unsigned hops;
    for (size_t i = 0; i < solver->map->member_count; i++) {
        if (!has_parent(tree, i) || tree->parents[tree->parents[i]] != TREE_ROOT || !solver->may_reduce[i] ||
            !memchr(tree->parents, (int)i, solver->map->member_count))
            continue;
        struct tree moved = *tree;
        moved.parents[tree->parents[i]] = (uint8_t)i;
        moved.parents[i] = TREE_ROOT;
        if (tree_round_trip_s(&moved, solver->map, &hops) < tree_round_trip_s(tree, solver->map, &hops)) {
            *tree = moved;
            i = SIZE_MAX; // it starts over
        }
    }
}

static void finish(struct solver *solver, double least_share)
{
    struct tree_packing *packing = &solver->packing;
    double largest = 0, total = 0;
    for (size_t i = 0; i < packing->trees.count; i++)
        largest = MAX(largest, packing->trees.items[i].share);
    remove_below(packing, MIN(least_share, largest));
    for (size_t i = 0; i < packing->trees.count; i++)
        total += packing->trees.items[i].share;
    for (struct tree *tree = packing->trees.items; tree < packing->trees.items + packing->trees.count; tree++) {
        tree->share /= total;
        centre(solver, tree);
    }
}

static struct tree_packing solve(const struct network_map *map, const struct member_roles *roles, double least_share)
{
    struct solver solver = {map, roles, .resource_count = map_resource_count(map), .slowest_s = 1};
    for (size_t i = 0; i < solver.resource_count; i++)
        solver.prices[i] = solver.s_per_byte[i] = map_rate(map, i) > 0 ? 1 / map_rate(map, i) : 0;
    copy_link_prices(&solver);
    // Nobody knows what a member that has not been measured can carry, so it reduces only if no other may.
    bool has_measured_reducer = false;
    for (size_t i = 0; i < map->member_count; i++)
        has_measured_reducer |= roles->may_reduce[i] && map_rate(map, i) > 0;
    for (size_t i = 0; i < map->member_count; i++)
        solver.may_reduce[i] = roles->may_reduce[i] && (map_rate(map, i) > 0 || !has_measured_reducer);
    struct tree *first = ARRAY_APPEND(solver.packing.trees);
    *first = cheapest_tree(&solver);
    first->share = 1;
    add_tree_loads(solver.loads, map, first, 1);
    for (solver.squarings = SQUARINGS_FIRST; solver.squarings <= SQUARINGS_LAST; solver.squarings++)
        for (size_t step = 0; step < STEPS_MIN + STEPS_PER_MEMBER * map->member_count && improve(&solver);)
            step++;
    finish(&solver, least_share);
    return solver.packing;
}

// A map seldom changes from step to step, so its packing is remembered.
struct tree_packing trees_pack(const struct network_map *map, const struct member_roles *roles, double least_share)
{
    uint64_t key = hash_bytes(hash_bytes(map_digest(map), span_of(roles, sizeof *roles)),
                              span_of(&least_share, sizeof least_share));
    struct span known = memo_find(key);
    struct tree_packing packing = known.size ? (struct tree_packing){0} : solve(map, roles, least_share);
    for (size_t offset = 0; offset < known.size; offset += sizeof(struct tree))
        memcpy(ARRAY_APPEND(packing.trees), known.data + offset, sizeof(struct tree));
    memo_store(key, span_of(packing.trees.items, packing.trees.count * sizeof(struct tree)));
    double loads[MAP_RESOURCES_MAX] = {0};
    for (size_t i = 0; i < packing.trees.count; i++)
        add_tree_loads(loads, map, &packing.trees.items[i], packing.trees.items[i].share);
    packing.s_per_byte = loads_time_s(loads, map, &(size_t){0});
    return packing;
}
