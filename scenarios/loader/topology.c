#include "base/text.h"
#include "scenarios/loader/sections.h"

#include <strings.h>

#define REGIONS_MAX 1024
#define DEFAULT_REGION "default"
#define DEFAULT_NAT_TIMEOUT_S 300
// This is faster than any I/O thread, so loopback is never the limit.
#define LOOPBACK_BITS_PER_S 1e12

#define RATE_FIELD(key, owner, member) QUANTITY_FIELD(key, owner, member, UNIT_BITS_PER_S), .least = 1e3
#define RTT_FIELD(owner) QUANTITY_FIELD("rtt", owner, path.rtt_s, UNIT_SECONDS), .most = 3600
#define JITTER_FIELD(owner) QUANTITY_FIELD("jitter", owner, path.jitter_s, UNIT_SECONDS), .most = 3600
#define PRICE_FIELD(key, owner, member) QUANTITY_FIELD(key, owner, member, UNIT_MONEY), .most = 1e9
#define LOSS_FIELD(owner) QUANTITY_FIELD("loss", owner, path.loss, UNIT_FRACTION), .most = 0.9

const struct field NETWORK_FIELDS[] = {
    {RTT_FIELD(struct network_spec), .fallback = "1 ms"},
    {JITTER_FIELD(struct network_spec), .fallback = "0"},
    {LOSS_FIELD(struct network_spec), .fallback = "0"},
    {RATE_FIELD("uplink", struct network_spec, uplink_bits_per_s), .fallback = "10 Gbit/s"},
    {RATE_FIELD("downlink", struct network_spec, downlink_bits_per_s), .fallback = "10 Gbit/s"},
    {QUANTITY_FIELD("tcp_window", struct network_spec, tcp_window_bytes, UNIT_BYTES), .fallback = "2.7 MB",
     .least = 1024},
    {QUANTITY_FIELD("queue_delay", struct network_spec, queue_delay_s, UNIT_SECONDS), .fallback = "100 ms", .most = 60},
    {PRICE_FIELD("price_per_gb", struct network_spec, price_per_gb)},
    {"rtt_matrix", FIELD_OTHER},
    {"throughput_matrix", FIELD_OTHER},
    {0},
};

const struct field HOST_FIELDS[] = {
    {TYPED_FIELD("name", FIELD_TEXT, struct host_group, name)},
    {COUNT_FIELD("count", struct host_group, count)},
    {QUANTITY_FIELD("share", struct host_group, share, UNIT_FRACTION)},
    {TYPED_FIELD("region", FIELD_TEXT, struct host_group, region_name)},
    {RATE_FIELD("uplink", struct host_group, uplink_bits_per_s)},
    {RATE_FIELD("downlink", struct host_group, downlink_bits_per_s)},
    {TYPED_FIELD("reachable", FIELD_BOOL, struct host_group, reachable)},
    {TYPED_FIELD("nat", FIELD_CHOICE, struct host_group, nat), .choices = NAT_NAMES},
    {QUANTITY_FIELD("nat_timeout", struct host_group, nat_timeout_s, UNIT_SECONDS), .least = 5, .endless = true},
    {TYPED_FIELD("relay", FIELD_BOOL, struct host_group, relay)},
    {QUANTITY_FIELD("clock_offset", struct host_group, clock_offset_s, UNIT_SECONDS), .least = -1e8},
    {QUANTITY_FIELD("compute_time", struct host_group, compute_time_s, UNIT_SECONDS)},
    {TYPED_FIELD("auxiliary", FIELD_BOOL, struct host_group, auxiliary)},
    {QUANTITY_FIELD("bandwidth", struct host_group, stated_bits_per_s, UNIT_BITS_PER_S), .most = 1e18},
    {PRICE_FIELD("price_per_hour", struct host_group, price_per_hour)},
    {COUNT_FIELD("cores", struct host_group, profile.cores), .least = 1, .most = 4096},
    {IO_THREADS_FIELD(struct host_group, profile.io_threads)},
    {"profile", FIELD_OTHER},
    {0},
};

const struct field LINK_FIELDS[] = {
    {"between", FIELD_OTHER},
    {RTT_FIELD(struct link_spec)},
    {JITTER_FIELD(struct link_spec)},
    {LOSS_FIELD(struct link_spec)},
    {RATE_FIELD("bandwidth", struct link_spec, bits_per_s), .endless = true},
    {RATE_FIELD("throughput", struct link_spec, pair_bits_per_s[0]), .endless = true},
    {RATE_FIELD("reverse_throughput", struct link_spec, pair_bits_per_s[1]), .endless = true},
    {PRICE_FIELD("price_per_gb", struct link_spec, price_per_gb)},
    {0},
};

// Returns the region's index, or the number of regions if it is unknown.
static uint32_t find_region(const struct topology *topology, const char *name)
{
    uint32_t region = 0;
    while (region < topology->regions.count && strcasecmp(topology->regions.items[region], name) != 0)
        region++;
    return region;
}

// Assigns peers to host groups in order. Shares are rounded as a running sum, so shares that add up to 1 cover every
// peer.
struct assignment {
    uint32_t peer_count, taken;
    double exactly_taken;
};

static bool assign_peers(struct assignment *assignment, struct host_group *group, const struct setting *table,
                         struct error *error)
{
    if ((group->count == UNSET_COUNT) == (bool)isnan(group->share))
        return FAIL_AT(table, error, "a host group needs either a count or a share");
    assignment->exactly_taken += isnan(group->share) ? (double)group->count : group->share * assignment->peer_count;
    double end = floor(assignment->exactly_taken + 0.5);
    if (end > assignment->peer_count)
        return FAIL_AT(table, error, "the host groups up to here take %.0f peers, and the run has %u", end,
                       assignment->peer_count);
    group->first_peer = assignment->taken;
    group->count = (uint32_t)end - assignment->taken;
    group->share = NAN;
    assignment->taken = (uint32_t)end;
    return true;
}

// The scenario's top-level io_threads overrides that of any profile.
static bool read_profile(struct scenario *scenario, struct host_profile *profile, const struct setting *setting,
                         struct error *error)
{
    if (!profile_read(&scenario->arena, profile, setting, error))
        return false;
    if (scenario->io_threads != UNSET_COUNT)
        profile->io_threads = scenario->io_threads;
    return true;
}

static bool read_group(struct scenario *scenario, struct host_group *group, const struct setting *table,
                       struct error *error)
{
    struct topology *topology = &scenario->topology;
    const struct setting *profile = setting_find(table, "profile");
    struct host_profile machine = group->profile;
    if ((profile && !read_profile(scenario, &group->profile, profile, error)) ||
        !fields_read(HOST_FIELDS, table, group, error))
        return false;
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): it has no padding, and is a copy unless a key changed it
    if (scenario->colocated && memcmp(&group->profile, &machine, sizeof machine) != 0)
        return FAIL_AT(
            table, error,
            "colocated peers share one machine, so a host group has no profile, cores or io_threads of its own");
    for (size_t i = 0; group->name && i < topology->groups.count; i++)
        if (topology->groups.items[i].name && strcasecmp(topology->groups.items[i].name, group->name) == 0)
            return FAIL_AT(setting_find(table, "name"), error, "there is a host group \"%s\" already", group->name);
    if (group->auxiliary && (!group->reachable || group->stated_bits_per_s == 0))
        return FAIL_AT(
            setting_find(table, "auxiliary"), error,
            "an auxiliary peer only reduces for others, so it must be reachable and have a bandwidth above 0");
    if (group->nat && !group->reachable)
        return FAIL_AT(
            setting_find(table, "nat"), error,
            "a peer with reachable = false only dials out, and one with a nat serves through relays; set one of them");
    if (group->relay && (group->nat || !group->reachable))
        return FAIL_AT(setting_find(table, "relay"), error, "a relay must be reachable, and so cannot be behind NAT");
    group->has_own_uplink = setting_find(table, "uplink");
    group->has_own_downlink = setting_find(table, "downlink");
    topology->traverses_nat |= group->nat || group->relay;
    group->region = find_region(topology, group->region_name);
    if (group->region == REGIONS_MAX)
        return FAIL_AT(table, error, "a scenario has %d regions at most", REGIONS_MAX);
    if (group->region == topology->regions.count)
        *ARRAY_APPEND(topology->regions) = group->region_name;
    return true;
}

static bool read_groups(struct scenario *scenario, const struct setting *root, struct error *error)
{
    struct topology *topology = &scenario->topology;
    struct host_group rest = {.region_name = DEFAULT_REGION,
                              .count = UNSET_COUNT,
                              .share = NAN,
                              .uplink_bits_per_s = topology->network.uplink_bits_per_s,
                              .downlink_bits_per_s = topology->network.downlink_bits_per_s,
                              .compute_time_s = NAN,
                              .stated_bits_per_s = NAN,
                              .price_per_hour = NAN,
                              .reachable = true,
                              .nat_timeout_s = DEFAULT_NAT_TIMEOUT_S};
    const struct setting *list = setting_find(root, "hosts");
    if (!read_profile(scenario, &rest.profile, setting_find(root, "profile"), error) ||
        !setting_expect(list, SETTING_LIST, error))
        return false;
    *ARRAY_APPEND(topology->regions) = DEFAULT_REGION;
    struct assignment assignment = {.peer_count = scenario->peer_count};
    SETTING_EACH (table, list) {
        struct host_group group = rest;
        if (!read_group(scenario, &group, table, error) || !assign_peers(&assignment, &group, table, error))
            return false;
        *ARRAY_APPEND(topology->groups) = group;
    }
    rest.first_peer = assignment.taken;
    rest.count = scenario->peer_count - assignment.taken;
    *ARRAY_APPEND(topology->groups) = rest;
    return true;
}

const struct link_spec *topology_find_link(const struct topology *topology, uint32_t a, uint32_t b)
{
    for (size_t i = 0; i < topology->links.count; i++)
        if (topology->links.items[i].regions[0] == MIN(a, b) && topology->links.items[i].regions[1] == MAX(a, b))
            return &topology->links.items[i];
    return NULL;
}

struct link_spec *topology_link(struct topology *topology, uint32_t a, uint32_t b)
{
    const struct link_spec *found = topology_find_link(topology, a, b);
    if (found)
        return &topology->links.items[found - topology->links.items];
    struct link_spec *link = ARRAY_APPEND(topology->links);
    *link = (struct link_spec){{MIN(a, b), MAX(a, b)}, topology->network.path, INFINITY, {NAN, NAN}, NAN};
    return link;
}

double topology_price_per_gb(const struct topology *topology, uint32_t a, uint32_t b)
{
    const struct link_spec *link = topology_find_link(topology, a, b);
    if (link && !isnan(link->price_per_gb))
        return link->price_per_gb;
    return a != b ? topology->network.price_per_gb : NAN;
}

const char *topology_group_label(const struct topology *topology, size_t index, struct arena *arena)
{
    if (topology->groups.items[index].name)
        return topology->groups.items[index].name;
    const char *label = index + 1 == topology->groups.count ? "rest" : arena_print(arena, "%zu", index);
    for (size_t i = 0; i < topology->groups.count; i++)
        if (topology->groups.items[i].name && strcmp(topology->groups.items[i].name, label) == 0)
            return arena_print(arena, "unnamed_%s", label);
    return label;
}

static bool read_link_end(const struct topology *topology, const struct setting *name, uint32_t *region,
                          struct error *error)
{
    if (!setting_expect(name, SETTING_SCALAR, error))
        return false;
    *region = find_region(topology, name->text);
    if (*region < topology->regions.count)
        return true;
    struct suggestion suggestion = {.typed = name->text};
    for (size_t i = 0; i < topology->regions.count; i++)
        suggestion_offer(&suggestion, span_of_text(topology->regions.items[i]));
    error_set(error, "no host group is in the region \"%s\"", name->text);
    suggestion_append(&suggestion, "", error);
    return setting_blame(name, error);
}

static bool read_link(struct topology *topology, const struct setting *table, struct error *error)
{
    struct link_spec given = {0};
    const struct setting *between = setting_find(table, "between");
    uint32_t a, b;
    if (!fields_read(LINK_FIELDS, table, &given, error)) // first, so that a mistyped key is reported as such
        return false;
    if (!between || between->kind != SETTING_LIST || !between->first || between->first->next != between->last)
        return FAIL_AT(between ? between : table, error, "a link joins two regions, as in between = [\"eu\", \"us\"]");
    if (!read_link_end(topology, between->first, &a, error) || !read_link_end(topology, between->last, &b, error))
        return false;
    // A link keeps its regions in ascending order, and the keys' directions follow the order in `between`.
    struct link_spec *link = topology_link(topology, a, b);
    double rates[2] = {link->pair_bits_per_s[a > b], link->pair_bits_per_s[a <= b]};
    if (setting_find(table, "throughput"))
        rates[0] = rates[1] = given.pair_bits_per_s[0];
    if (setting_find(table, "reverse_throughput"))
        rates[1] = given.pair_bits_per_s[1];
    if (a == b && setting_find(table, "reverse_throughput") && rates[0] != rates[1])
        return FAIL_AT(setting_find(table, "reverse_throughput"), error, "a link within one region has no direction");
    fields_read(LINK_FIELDS, table, link, error);
    link->pair_bits_per_s[a > b] = rates[0];
    link->pair_bits_per_s[a <= b] = rates[1];
    link->has_own_rtt |= setting_find(table, "rtt") != NULL;
    return true;
}

// For colocated peers the network defaults to loopback. Keys in [network] still override that.
static bool read_network(struct scenario *scenario, const struct setting *root, struct error *error)
{
    const struct setting *table = setting_find(root, "network");
    struct network_spec *network = &scenario->topology.network;
    struct host_profile machine;
    network->price_per_gb = NAN;
    if (!fields_read(NETWORK_FIELDS, table, network, error))
        return false;
    if (!scenario->colocated)
        return true;
    if (!profile_read(&scenario->arena, &machine, setting_find(root, "profile"), error))
        return false;
    if (!setting_find(table, "rtt"))
        network->path.rtt_s = machine.loopback_rtt_s;
    if (!setting_find(table, "uplink"))
        network->uplink_bits_per_s = LOOPBACK_BITS_PER_S;
    if (!setting_find(table, "downlink"))
        network->downlink_bits_per_s = LOOPBACK_BITS_PER_S;
    return true;
}

bool topology_read(struct scenario *scenario, const struct setting *root, struct error *error)
{
    const struct setting *network = setting_find(root, "network"), *links = setting_find(root, "links");
    if (!read_network(scenario, root, error) || !read_groups(scenario, root, error) ||
        !region_matrices_read(scenario, network, error) || !setting_expect(links, SETTING_LIST, error))
        return false;
    SETTING_EACH (table, links)
        if (!read_link(&scenario->topology, table, error))
            return false;
    fallbacks_warn(scenario, root);
    return true;
}

void topology_write(const struct topology *topology, struct buffer *text)
{
    profile_write(&topology->groups.items[topology->groups.count - 1].profile, text);
    buffer_print(text, "\n[network]\n");
    fields_write(NETWORK_FIELDS, &topology->network, "\n", text);
    for (size_t i = 0; i + 1 < topology->groups.count; i++) {
        buffer_print(text, "\n[[hosts]]\n");
        fields_write(HOST_FIELDS, &topology->groups.items[i], "\n", text);
        profile_write(&topology->groups.items[i].profile, text);
    }
    for (size_t i = 0; i < topology->links.count; i++) {
        const struct link_spec *link = &topology->links.items[i];
        buffer_print(text, "\n[[links]]\nbetween = [");
        toml_write_text(text, span_of_text(topology->regions.items[link->regions[0]]));
        buffer_print(text, ", ");
        toml_write_text(text, span_of_text(topology->regions.items[link->regions[1]]));
        buffer_print(text, "]\n");
        fields_write(LINK_FIELDS, link, "\n", text);
    }
}
