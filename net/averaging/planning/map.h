// What a group knows of its network. All members hold the same map, since it changes only by a verdict.
//
// An all-reduce moves as much in one direction as in the other, so each rate is what the slower direction carries while
// both are busy. Only the rate of a full resource is a measured limit.
#pragma once

#include "base/buffer.h"
#include "base/memory.h"

// A larger group is not planned.
#define MAP_MEMBERS_MAX 128
#define MAP_SITES_MAX 16
#define MAP_ROUNDS_MAX 6
// Measurements are cut off at these.
#define MEASURED_RATE_MAX 1e11
#define ROUND_TRIP_MAX_S 60

// These values are sent on the wire: do not renumber.
enum probe_kind {
    PROBE_NONE, // the survey is over
    PROBE_PING,
    PROBE_HUBS,
    PROBE_PLAN,
};

// These too.
enum member_limit {
    LIMIT_UPLINK,
    LIMIT_DOWNLINK,
    LIMIT_PROCESSOR,
};

struct map_member {
    float bytes_per_s; // 0 for a member that has come since the survey
    uint8_t site, limit;
    bool is_full; // it was seen to hold a flow back, so it cannot do much more
};

// All traffic between two sites. Within a site, only the last two fields count.
struct map_link {
    float bytes_per_s;
    bool is_full;
    float connection_bytes_per_s; // the most that one connection has carried
    float round_trip_s;
};

struct network_map {
    enum probe_kind next_probe;
    unsigned round_count; // of the survey's probes that have moved data
    size_t member_count, site_count;
    struct map_member members[MAP_MEMBERS_MAX];
    struct map_link links[MAP_SITES_MAX][MAP_SITES_MAX]; // symmetric
    // The pairs of members whose traffic passes a NAT relay (net/nat). All such relays count as one link.
    uint64_t relayed[MAP_MEMBERS_MAX][MAP_MEMBERS_MAX / 64];
    bool has_relay;
    struct map_link relay;
    float survey_s; // how long the survey took
    float age_s;    // of all-reduces since then
    unsigned age_steps;
    bool is_doubted; // a step was late, and nothing explains that
};

static inline const struct map_link *map_link_between(const struct network_map *map, size_t member, size_t other)
{
    return &map->links[map->members[member].site][map->members[other].site];
}

static inline bool map_is_relayed(const struct network_map *map, size_t member, size_t other)
{
    return map->relayed[member][other / 64] >> other % 64 & 1;
}

void map_set_relayed(struct network_map *map, size_t member, size_t other);
// Whether any of its paths is relayed.
bool map_uses_relay(const struct network_map *map, size_t member);

// The members, the links between sites and the relay, if there is one, are numbered together, as resources.
#define MAP_RESOURCES_MAX (MAP_MEMBERS_MAX + MAP_SITES_MAX * (MAP_SITES_MAX - 1) / 2 + 1)
#define NO_RESOURCE SIZE_MAX

static inline size_t map_relay_resource(const struct network_map *map)
{
    return map->member_count + map->site_count * (map->site_count - 1) / 2;
}

static inline size_t map_resource_count(const struct network_map *map)
{
    return map_relay_resource(map) + map->has_relay;
}

// What lies between two members: the relay, a link, or within a site NO_RESOURCE.
static inline size_t map_link_resource(const struct network_map *map, size_t member, size_t other)
{
    size_t a = map->members[member].site, b = map->members[other].site, high = MAX(a, b);
    if (map_is_relayed(map, member, other))
        return map_relay_resource(map);
    return a == b ? NO_RESOURCE : map->member_count + high * (high - 1) / 2 + MIN(a, b);
}

// Which of that resource's two directions a flow takes, 0 or 1. Both pass a relay's uplink, and get half of it each.
static inline size_t map_link_direction(const struct network_map *map, size_t from, size_t to)
{
    return map_is_relayed(map, from, to) ? from > to : map->members[from].site > map->members[to].site;
}

// Gives the two sites of a resource that is a link.
void map_link_sites(const struct network_map *map, size_t resource, size_t sites[2]);
double map_rate(const struct network_map *map, size_t resource);
bool map_is_full(const struct network_map *map, size_t resource);
void map_set_rate(struct network_map *map, size_t resource, double bytes_per_s, bool is_full);
double map_longest_round_trip_s(const struct network_map *map);

// A map whose survey has yet to begin.
struct network_map map_unsurveyed(size_t member_count);
// Renumbers the members: member i of the result is member `indices[i]`, or a new one for an index out of range.
struct network_map map_select(const struct network_map *map, const size_t *indices, size_t count);
// It covers what a plan depends on, and so leaves the age out.
uint64_t map_digest(const struct network_map *map);
void map_write(struct buffer *bytes, const struct network_map *map);
// False if the bytes are malformed, or for another number of members.
bool map_read(struct network_map *map, struct span bytes, size_t member_count);
