#include "net/averaging/planning/map.h"

#include "base/hash.h"
#include "net/wire/planning.pb-c.h"
#include "net/wire/proto.h"

#define LINKS_MAX (MAP_SITES_MAX * (MAP_SITES_MAX + 1) / 2)
#define PAIRS_MAX (MAP_MEMBERS_MAX * (MAP_MEMBERS_MAX - 1) / 2)
// Within these, the planner's sums and ratios stay finite.
#define RATE_MIN 1.0
#define RATE_MAX 1e13
#define DURATION_MAX_S 1e12

void map_set_relayed(struct network_map *map, size_t member, size_t other)
{
    map->relayed[member][other / 64] |= (uint64_t)1 << other % 64;
    map->relayed[other][member / 64] |= (uint64_t)1 << member % 64;
    map->has_relay = true;
}

bool map_uses_relay(const struct network_map *map, size_t member)
{
    uint64_t any = 0;
    for (size_t i = 0; i < COUNT_OF(map->relayed[member]); i++)
        any |= map->relayed[member][i];
    return any != 0;
}

void map_link_sites(const struct network_map *map, size_t resource, size_t sites[2])
{
    sites[0] = resource - map->member_count;
    for (sites[1] = 1; sites[0] >= sites[1]; sites[1]++)
        sites[0] -= sites[1];
}

static const struct map_link *link_of(const struct network_map *map, size_t resource)
{
    if (resource == map_relay_resource(map))
        return &map->relay;
    size_t sites[2];
    map_link_sites(map, resource, sites);
    return &map->links[sites[0]][sites[1]];
}

double map_rate(const struct network_map *map, size_t resource)
{
    return resource < map->member_count ? map->members[resource].bytes_per_s
                                        : MAX(link_of(map, resource)->bytes_per_s, RATE_MIN);
}

bool map_is_full(const struct network_map *map, size_t resource)
{
    return resource < map->member_count ? map->members[resource].is_full : link_of(map, resource)->is_full;
}

void map_set_rate(struct network_map *map, size_t resource, double bytes_per_s, bool is_full)
{
    float rate = (float)MIN(MAX(bytes_per_s, RATE_MIN), RATE_MAX / 2);
    if (resource < map->member_count) {
        map->members[resource].bytes_per_s = rate;
        map->members[resource].is_full = is_full;
        return;
    }
    if (resource == map_relay_resource(map)) {
        map->relay = (struct map_link){rate, is_full};
        return;
    }
    size_t sites[2];
    map_link_sites(map, resource, sites);
    struct map_link *link = &map->links[sites[0]][sites[1]];
    link->bytes_per_s = rate;
    link->is_full = is_full;
    map->links[sites[1]][sites[0]] = *link;
}

double map_longest_round_trip_s(const struct network_map *map)
{
    double longest_s = 0;
    for (size_t a = 0; a < map->site_count; a++)
        for (size_t b = 0; b <= a; b++)
            longest_s = MAX(longest_s, map->links[a][b].round_trip_s);
    return longest_s;
}

struct network_map map_unsurveyed(size_t member_count)
{
    return (struct network_map){PROBE_PING, .member_count = member_count, .site_count = 1};
}

struct network_map map_select(const struct network_map *map, const size_t *indices, size_t count)
{
    struct network_map selected = *map;
    selected.member_count = count;
    for (size_t i = 0; i < count; i++)
        selected.members[i] = indices[i] < map->member_count ? map->members[indices[i]] : (struct map_member){0};
    memset(selected.relayed, 0, sizeof selected.relayed);
    selected.has_relay = false;
    for (size_t i = 0; map->has_relay && i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (MAX(indices[i], indices[j]) < map->member_count && map_is_relayed(map, indices[i], indices[j]))
                map_set_relayed(&selected, i, j);
    return selected;
}

static size_t pair_bytes(size_t member_count)
{
    return divide_up(member_count * (member_count - 1) / 2, 8);
}

// `bits` must be zeroed, and last as long as the fields.
static void write_relay(Pb__NetworkMap *fields, const struct network_map *map, uint8_t *bits)
{
    for (size_t a = 0, i = 0; a < map->member_count; a++)
        for (size_t b = 0; b < a; b++, i++)
            bits[i / 8] |= (uint8_t)(map_is_relayed(map, a, b) << i % 8);
    fields->relayed_pairs = proto_bytes(span_of(bits, pair_bytes(map->member_count)));
    fields->relay_rate = map->relay.bytes_per_s;
    fields->relay_is_full = map->relay.is_full;
}

void map_write(struct buffer *bytes, const struct network_map *map)
{
    uint32_t sites[MAP_MEMBERS_MAX], limits[MAP_MEMBERS_MAX];
    protobuf_c_boolean full_members[MAP_MEMBERS_MAX], full_links[LINKS_MAX];
    float member_rates[MAP_MEMBERS_MAX], link_rates[LINKS_MAX], connection_rates[LINKS_MAX], round_trips[LINKS_MAX];
    for (size_t i = 0; i < map->member_count; i++) {
        sites[i] = map->members[i].site;
        limits[i] = map->members[i].limit;
        full_members[i] = map->members[i].is_full;
        member_rates[i] = map->members[i].bytes_per_s;
    }
    size_t link_count = 0;
    for (size_t a = 0; a < map->site_count; a++) {
        for (size_t b = 0; b <= a; b++, link_count++) {
            full_links[link_count] = map->links[a][b].is_full;
            link_rates[link_count] = map->links[a][b].bytes_per_s;
            connection_rates[link_count] = map->links[a][b].connection_bytes_per_s;
            round_trips[link_count] = map->links[a][b].round_trip_s;
        }
    }
    Pb__NetworkMap fields = PB__NETWORK_MAP__INIT;
    fields.next_probe = map->next_probe;
    fields.round_count = map->round_count;
    fields.site_count = (uint32_t)map->site_count;
    fields.n_sites = fields.n_limits = fields.n_full_members = fields.n_member_rates = map->member_count;
    fields.sites = sites;
    fields.limits = limits;
    fields.full_members = full_members;
    fields.member_rates = member_rates;
    fields.n_full_links = fields.n_link_rates = fields.n_connection_rates = fields.n_round_trips = link_count;
    fields.full_links = full_links;
    fields.link_rates = link_rates;
    fields.connection_rates = connection_rates;
    fields.round_trips = round_trips;
    fields.survey_s = map->survey_s;
    fields.age_s = map->age_s;
    fields.age_steps = map->age_steps;
    fields.is_doubted = map->is_doubted;
    uint8_t relayed_bits[PAIRS_MAX / 8] = {0};
    if (map->has_relay)
        write_relay(&fields, map, relayed_bits);
    proto_append(bytes, &fields.base);
}

uint64_t map_digest(const struct network_map *map)
{
    struct network_map ageless = *map;
    ageless.survey_s = ageless.age_s = 0;
    ageless.age_steps = 0;
    ageless.is_doubted = false;
    struct buffer bytes = {0};
    map_write(&bytes, &ageless);
    uint64_t digest = hash_bytes(0, buffer_span(&bytes));
    buffer_free(&bytes);
    return digest;
}

static bool is_within(double value, double most)
{
    return value >= 0 && value <= most;
}

static bool has_sound_counts(const Pb__NetworkMap *fields, size_t count)
{
    size_t links = (size_t)fields->site_count * (fields->site_count + 1) / 2;
    return count <= MAP_MEMBERS_MAX && fields->site_count >= 1 && fields->site_count <= MAP_SITES_MAX &&
           fields->next_probe <= PROBE_PLAN &&
           fields->round_count + (uint64_t)(fields->next_probe != PROBE_NONE) <= MAP_ROUNDS_MAX &&
           fields->n_sites == count && fields->n_limits == count && fields->n_full_members == count &&
           fields->n_member_rates == count && fields->n_full_links == links && fields->n_link_rates == links &&
           fields->n_connection_rates == links && fields->n_round_trips == links;
}

static bool read_relay(struct network_map *map, const Pb__NetworkMap *fields)
{
    if (fields->relayed_pairs.len != pair_bytes(map->member_count))
        return fields->relayed_pairs.len == 0;
    for (size_t a = 0, i = 0; a < map->member_count; a++)
        for (size_t b = 0; b < a; b++, i++)
            if (fields->relayed_pairs.data[i / 8] >> i % 8 & 1)
                map_set_relayed(map, a, b);
    map->relay = (struct map_link){fields->relay_rate, fields->relay_is_full};
    return is_within(fields->relay_rate, RATE_MAX);
}

static bool read_fields(struct network_map *map, const Pb__NetworkMap *fields, size_t count)
{
    *map = (struct network_map){(enum probe_kind)fields->next_probe,
                                fields->round_count,
                                count,
                                fields->site_count,
                                .survey_s = fields->survey_s,
                                .age_s = fields->age_s,
                                .age_steps = fields->age_steps,
                                .is_doubted = fields->is_doubted};
    bool valid = is_within(map->survey_s, DURATION_MAX_S) && is_within(map->age_s, DURATION_MAX_S);
    for (size_t i = 0; i < count; i++) {
        float rate = fields->member_rates[i];
        valid &= fields->sites[i] < map->site_count && fields->limits[i] <= LIMIT_PROCESSOR &&
                 (rate == 0 || (rate >= RATE_MIN && rate <= RATE_MAX));
        map->members[i] =
            (struct map_member){rate, (uint8_t)fields->sites[i], (uint8_t)fields->limits[i], fields->full_members[i]};
    }
    for (size_t a = 0, i = 0; a < map->site_count; a++) {
        for (size_t b = 0; b <= a; b++, i++) {
            valid &= is_within(fields->link_rates[i], RATE_MAX) && is_within(fields->connection_rates[i], RATE_MAX) &&
                     is_within(fields->round_trips[i], ROUND_TRIP_MAX_S);
            map->links[a][b] = map->links[b][a] = (struct map_link){
                fields->link_rates[i], fields->full_links[i], fields->connection_rates[i], fields->round_trips[i]};
        }
    }
    return valid && read_relay(map, fields);
}

bool map_read(struct network_map *map, struct span bytes, size_t member_count)
{
    struct arena arena = {0};
    const Pb__NetworkMap *fields = proto_unpack(&pb__network_map__descriptor, bytes, &arena);
    bool valid = fields && has_sound_counts(fields, member_count) && read_fields(map, fields, member_count);
    arena_free(&arena);
    return valid;
}
