#include "sim/allreduce_bound.h"

#include "sim/dial.h"

#include <math.h>
#include <stdlib.h>

// Up to this many regions, all of their partitions are tried: 4,140 at most. Beyond, only each region by itself.
#define PARTITIONED_REGIONS_MAX 8

// The members in some regions. The rates are in bytes a second, summed over those that can be dialed.
struct crowd {
    double holders, reachable_holders; // a holder has values, and needs their mean
    double uplinks, downlinks, io_threads;
    double members;
    double both_ways; // what all of them can send and receive together, whether or not they can be dialed
};

struct bound {
    const struct simulation *simulation;
    size_t region_count;
    uint32_t *regions; // those with members
    struct crowd *crowds;
    size_t *blocks; // for each of these regions, its block of the partition that is being tried
    double s_per_byte;
};

static void require(struct bound *bound, double copies, double bytes_per_s)
{
    if (copies > 0 && bytes_per_s > 0)
        bound->s_per_byte = MAX(bound->s_per_byte, copies / bytes_per_s);
}

static void add_member(struct bound *bound, const struct host *host)
{
    const struct host_group *group = host->group;
    size_t place = 0;
    while (place < bound->region_count && bound->regions[place] != group->region)
        place++;
    bound->region_count += place == bound->region_count;
    bound->regions[place] = group->region;
    double io = io_threads_at_once(host) * group->profile.io_bits_per_s / 8;
    double uplink = MIN(group->uplink_bits_per_s / 8, io), downlink = MIN(group->downlink_bits_per_s / 8, io);
    struct crowd *crowd = &bound->crowds[place];
    crowd->holders += !group->auxiliary;
    crowd->members++;
    crowd->both_ways += MIN(uplink + downlink, io);
    if (!group->auxiliary) {
        require(bound, 1, MIN(uplink, downlink));
        require(bound, 2, io);
    }
    // With a relay and a punched hole, a peer behind NAT may do all that another can.
    if (!host_is_reachable(host) && !(host->relays && host->relays->count))
        return;
    crowd->reachable_holders += !group->auxiliary;
    crowd->uplinks += uplink;
    crowd->downlinks += downlink;
    crowd->io_threads += io;
}

// For both directions together. It is of no use if nobody at either end can be dialed.
static double link_bytes_per_s(const struct bound *bound, size_t a, size_t b)
{
    const struct simulation *simulation = bound->simulation;
    size_t count = simulation->topology->regions.count;
    const struct route *there = &simulation->routes[bound->regions[a] * count + bound->regions[b]];
    const struct route *back = &simulation->routes[bound->regions[b] * count + bound->regions[a]];
    double pairs =
        bound->crowds[a].members * (a == b ? MAX(bound->crowds[a].members - 1, 1) / 2 : bound->crowds[b].members);
    if (bound->crowds[a].uplinks == 0 && bound->crowds[b].uplinks == 0)
        return 0;
    return MIN(there->link ? there->link->bytes_per_s : INFINITY,
               pairs * (there->pair_bytes_per_s + back->pair_bytes_per_s));
}

// Sums up one block's members, and the links that leave it.
static struct crowd crowd_of(const struct bound *bound, size_t block, double *cut_bytes_per_s)
{
    struct crowd sum = {0};
    *cut_bytes_per_s = 0;
    for (size_t a = 0; a < bound->region_count; a++) {
        if (bound->blocks[a] != block)
            continue;
        const struct crowd *crowd = &bound->crowds[a];
        sum = (struct crowd){sum.holders + crowd->holders,       sum.reachable_holders + crowd->reachable_holders,
                             sum.uplinks + crowd->uplinks,       sum.downlinks + crowd->downlinks,
                             sum.io_threads + crowd->io_threads, sum.both_ways + crowd->both_ways};
        for (size_t b = 0; b < bound->region_count; b++)
            *cut_bytes_per_s += bound->blocks[b] == block ? 0 : link_bytes_per_s(bound, a, b);
    }
    return sum;
}

// What a block's holders send goes to one of its members that can be dialed, or leaves it. So does what they receive.
static void check_block(struct bound *bound, struct crowd crowd, double cut_bytes_per_s)
{
    double copies = crowd.reachable_holders > 0 ? crowd.holders + crowd.reachable_holders - 2 : crowd.holders;
    require(bound, copies, MIN(crowd.uplinks, crowd.downlinks) + cut_bytes_per_s);
    require(bound, 2 * copies, MIN(crowd.uplinks + crowd.downlinks, crowd.io_threads) + cut_bytes_per_s);
}

// A holder that cannot be dialed gets nothing from its like, so it needs a link to a region where somebody can be.
static void check_unreachable(struct bound *bound, size_t region)
{
    const struct crowd *crowd = &bound->crowds[region];
    double bytes_per_s = MIN(crowd->uplinks + crowd->downlinks, crowd->io_threads);
    for (size_t other = 0; other < bound->region_count; other++)
        if (other != region && bound->crowds[other].uplinks > 0)
            bytes_per_s += link_bytes_per_s(bound, region, other);
    require(bound, 2 * (crowd->holders - crowd->reachable_holders), bytes_per_s);
}

// What crosses between blocks passes a link, and also the members at each of its ends. So for any choice of blocks, it
// is no more than what their members carry, and the links that touch none of them.
static double most_crossing_bytes_per_s(const struct bound *bound, const double *both_ways, size_t block_count)
{
    double least = INFINITY;
    for (size_t chosen = 0; chosen < (block_count <= PARTITIONED_REGIONS_MAX ? 1U << block_count : 1); chosen++) {
        double sum = 0;
        for (size_t block = 0; chosen >> block; block++)
            sum += chosen >> block & 1 ? both_ways[block] : 0;
        for (size_t a = 0; a < bound->region_count && sum < least; a++)
            for (size_t b = 0; b < a; b++)
                if (bound->blocks[a] != bound->blocks[b] &&
                    (chosen == 0 || !((chosen >> bound->blocks[a] | chosen >> bound->blocks[b]) & 1)))
                    sum += link_bytes_per_s(bound, a, b);
        least = MIN(least, sum);
    }
    return least;
}

// Members that cannot be dialed pass nothing on, so the others must reach each other over these links alone.
static double relaying_bytes_per_s(const struct bound *bound)
{
    double sum = 0;
    for (size_t a = 0; a < bound->region_count; a++)
        for (size_t b = 0; b < a; b++)
            if (bound->blocks[a] != bound->blocks[b] && bound->crowds[a].uplinks > 0 && bound->crowds[b].uplinks > 0)
                sum += link_bytes_per_s(bound, a, b);
    return sum;
}

// Each block with a holder sends once and receives once across the links, but for the one where the sum is completed.
// Where nobody can be dialed, each of its holders does.
static void check_partition(struct bound *bound, size_t block_count)
{
    double copies = 0, reachable_blocks = 0, both_ways[PARTITIONED_REGIONS_MAX] = {0};
    bool has_root = false;
    for (size_t block = 0; block < block_count; block++) {
        double cut_bytes_per_s;
        struct crowd crowd = crowd_of(bound, block, &cut_bytes_per_s);
        check_block(bound, crowd, cut_bytes_per_s);
        copies += crowd.uplinks > 0 ? MIN(crowd.holders, 1) : crowd.holders;
        reachable_blocks += crowd.reachable_holders > 0;
        has_root |= crowd.uplinks > 0 && crowd.holders > 0;
        both_ways[block % PARTITIONED_REGIONS_MAX] = crowd.both_ways; // with more blocks, none is chosen
    }
    require(bound, 2 * (copies - has_root), most_crossing_bytes_per_s(bound, both_ways, block_count));
    require(bound, 2 * (reachable_blocks - 1), relaying_bytes_per_s(bound));
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as there are regions, 8 at most
static void check_partitions_from(struct bound *bound, size_t region, size_t block_count)
{
    if (region == bound->region_count) {
        check_partition(bound, block_count);
        return;
    }
    for (size_t block = 0; block <= block_count; block++) {
        bound->blocks[region] = block;
        check_partitions_from(bound, region + 1, MAX(block_count, block + 1));
    }
}

double allreduce_bound_s(const struct simulation *simulation, const uint32_t *peers, size_t count, double bytes)
{
    struct bound bound = {simulation, 0, NEW_ARRAY(uint32_t, count), NEW_ARRAY(struct crowd, count),
                          NEW_ARRAY(size_t, count)};
    double holders = 0;
    for (size_t i = 0; i < count; i++) {
        add_member(&bound, &simulation->hosts[peers[i]]);
        holders += !simulation->hosts[peers[i]].group->auxiliary;
    }
    for (size_t region = 0; region < bound.region_count; region++)
        check_unreachable(&bound, region);
    if (bound.region_count == 1)
        require(&bound, 2 * (holders - 1), link_bytes_per_s(&bound, 0, 0));
    if (bound.region_count <= PARTITIONED_REGIONS_MAX) {
        check_partitions_from(&bound, 0, 0);
    } else {
        check_partition(&bound, 1);
        for (size_t i = 0; i < bound.region_count; i++)
            bound.blocks[i] = i;
        check_partition(&bound, bound.region_count);
    }
    free(bound.regions);
    free(bound.crowds);
    free(bound.blocks);
    return holders < 2 ? 0 : bound.s_per_byte * bytes;
}
