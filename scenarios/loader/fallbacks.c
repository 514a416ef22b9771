// Finds what a scenario that describes its hosts or links has left unsaid. The defaults are those of one data centre,
// so a plan that falls back on one looks far better than it is.
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

#include <stdlib.h>

#define NAMED_MAX 3

// A list for a message: "a, b, c and 4 more".
struct names {
    struct buffer text;
    size_t count;
};

static void add_name(struct names *names, const char *name)
{
    if (names->count++ < NAMED_MAX)
        buffer_print(&names->text, "%s%s", names->text.size ? ", " : "", name);
}

// Frees the list.
static const char *join_names(struct names *names, struct arena *arena)
{
    if (names->count > NAMED_MAX)
        buffer_print(&names->text, " and %zu more", names->count - NAMED_MAX);
    const char *text = arena_text(arena, buffer_span(&names->text));
    buffer_free(&names->text);
    return text;
}

// A root that only serves the DHT moves too little for its links to matter.
static uint64_t workers_in(const struct scenario *scenario, const struct host_group *group)
{
    return group->count - (scenario->workload->root_is_last && group->count &&
                           group->first_peer + group->count == scenario->peer_count);
}

static bool is_described(const struct topology *topology)
{
    bool described = topology->regions.count > 1 || topology->links.count;
    for (size_t i = 0; i < topology->groups.count; i++)
        described |= topology->groups.items[i].has_own_uplink || topology->groups.items[i].has_own_downlink;
    return described;
}

static void warn_of_rate(struct scenario *scenario, const struct setting *network, bool is_uplink)
{
    const struct topology *topology = &scenario->topology;
    const char *key = is_uplink ? "uplink" : "downlink";
    struct arena *arena = &scenario->arena;
    struct names names = {0};
    for (size_t i = 0; !setting_find(network, key) && i < topology->groups.count; i++) {
        const struct host_group *group = &topology->groups.items[i];
        unsigned long count = workers_in(scenario, group);
        if (count && !(is_uplink ? group->has_own_uplink : group->has_own_downlink))
            add_name(&names, i + 1 < topology->groups.count
                                 ? arena_print(arena, "host group %s", topology_group_label(topology, i, arena))
                                 : arena_print(arena, "the %lu peer%s in no host group", count, count > 1 ? "s" : ""));
    }
    double bits_per_s = is_uplink ? topology->network.uplink_bits_per_s : topology->network.downlink_bits_per_s;
    if (names.count)
        buffer_print(&scenario->warnings, "no %s is given for %s, so the default of %s applies\n", key,
                     join_names(&names, arena), unit_format(UNIT_BITS_PER_S, bits_per_s).text);
}

static bool *find_own_round_trips(const struct topology *topology, bool *has_any_between)
{
    bool *has_own = NEW_ARRAY(bool, topology->regions.count * topology->regions.count);
    for (size_t i = 0; i < topology->links.count; i++) {
        const struct link_spec *link = &topology->links.items[i];
        has_own[link->regions[0] * topology->regions.count + link->regions[1]] = link->has_own_rtt;
        *has_any_between |= link->has_own_rtt && link->regions[0] != link->regions[1];
    }
    return has_own;
}

// Where some pairs of regions have a round trip of their own, the network's is meant for within a region.
static void warn_of_round_trips(struct scenario *scenario, const struct setting *network)
{
    const struct topology *topology = &scenario->topology;
    size_t count = topology->regions.count;
    uint64_t *workers = NEW_ARRAY(uint64_t, count);
    bool is_given = setting_find(network, "rtt"), has_any_between = false;
    bool *has_own = find_own_round_trips(topology, &has_any_between);
    struct names between = {0}, within = {0};
    for (size_t i = 0; i < topology->groups.count; i++)
        workers[topology->groups.items[i].region] += workers_in(scenario, &topology->groups.items[i]);
    for (size_t a = 0; a < count; a++) {
        if (workers[a] > 1 && !has_own[a * count + a] && !is_given)
            add_name(&within, topology->regions.items[a]);
        for (size_t b = a + 1; b < count && (!is_given || has_any_between); b++)
            if (workers[a] && workers[b] && !has_own[a * count + b])
                add_name(&between, between.count < NAMED_MAX
                                       ? arena_print(&scenario->arena, "%s and %s", topology->regions.items[a],
                                                     topology->regions.items[b])
                                       : "");
    }
    struct short_text rtt = unit_format(UNIT_SECONDS, topology->network.path.rtt_s);
    if (between.count)
        buffer_print(&scenario->warnings, "no round trip is given between %s, so the default of %s applies\n",
                     join_names(&between, &scenario->arena), rtt.text);
    if (within.count)
        buffer_print(&scenario->warnings, "no round trip is given %s%s, so the default of %s applies\n",
                     count > 1 ? "within " : "", count > 1 ? join_names(&within, &scenario->arena) : "in [network]",
                     rtt.text);
    buffer_free(&within.text);
    free(has_own);
    free(workers);
}

static void warn_of_prices(struct scenario *scenario)
{
    const struct topology *topology = &scenario->topology;
    struct names unpriced = {0};
    bool has_price = false;
    for (size_t i = 0; i < topology->groups.count; i++) {
        has_price |= !isnan(topology->groups.items[i].price_per_hour);
        if (isnan(topology->groups.items[i].price_per_hour) && workers_in(scenario, &topology->groups.items[i]))
            add_name(&unpriced, topology_group_label(topology, i, &scenario->arena));
    }
    if (has_price && unpriced.count)
        buffer_print(&scenario->warnings, "no price_per_hour is given for host group %s, so it costs nothing\n",
                     join_names(&unpriced, &scenario->arena));
    buffer_free(&unpriced.text);
}

void fallbacks_warn(struct scenario *scenario, const struct setting *root)
{
    const struct host_group *first = topology_group_of(&scenario->topology, 0);
    if (!scenario->workload->root_is_last && (!first->reachable || first->nat))
        buffer_print(&scenario->warnings,
                     "the %s workload needs peer 0 to be reachable, so it is, although its host group is not\n",
                     scenario->workload->name);
    warn_of_prices(scenario);
    if (scenario->colocated || !is_described(&scenario->topology))
        return;
    warn_of_rate(scenario, setting_find(root, "network"), true);
    warn_of_rate(scenario, setting_find(root, "network"), false);
    warn_of_round_trips(scenario, setting_find(root, "network"));
}
