#include "cli/common/explain.h"

#include "base/text.h"
#include "base/text_table.h"
#include "scenarios/workloads/workload.h"

#include <stdlib.h>

static void add_headings(struct text_table *table, const char *headings)
{
    for (struct span heading; (heading = text_choice_at(headings, (int)table->columns)).data; table->columns++)
        text_table_add(table, "%.*s", (int)heading.size, heading.data);
}

static void add_quantity(struct text_table *table, enum unit unit, double value)
{
    text_table_add(table, "%s", isfinite(value) ? unit_format(unit, value).text : "-");
}

static void print_hosts(const struct scenario *scenario, FILE *output)
{
    static const char *const NATS[] = {[NAT_CONE] = "behind a cone NAT", [NAT_SYMMETRIC] = "behind a symmetric NAT"};
    const struct topology *topology = &scenario->topology;
    struct text_table table = {0};
    struct arena arena = {0};
    add_headings(&table, "group|peers|region|uplink|downlink|reachable|own compute_time|price_per_hour");
    for (size_t i = 0; i < topology->groups.count; i++) {
        const struct host_group *group = &topology->groups.items[i];
        if (group->count == 0 && i + 1 == topology->groups.count)
            continue;
        text_table_add(&table, "%s", topology_group_label(topology, i, &arena));
        if (group->count > 1)
            text_table_add(&table, "%u-%lu", group->first_peer, (unsigned long)(group->first_peer + group->count - 1));
        else
            text_table_add(&table, "%s", group->count ? arena_print(&arena, "%u", group->first_peer) : "none");
        text_table_add(&table, "%s", topology->regions.items[group->region]);
        add_quantity(&table, UNIT_BITS_PER_S, group->uplink_bits_per_s);
        add_quantity(&table, UNIT_BITS_PER_S, group->downlink_bits_per_s);
        text_table_add(&table, "%s", group->nat ? NATS[group->nat] : group->reachable ? "yes" : "no");
        add_quantity(&table, UNIT_SECONDS, group->compute_time_s);
        add_quantity(&table, UNIT_MONEY, group->price_per_hour);
    }
    fprintf(output, "\nHosts:\n");
    text_table_print(&table, output, "  ");
    if (scenario->workload->root_is_last)
        fprintf(output, "  Peer %u only serves as the root of the DHT, and is always reachable.\n",
                scenario->peer_count - 1);
    arena_free(&arena);
}

static void add_link(struct text_table *table, const struct topology *topology, uint32_t a, uint32_t b)
{
    const struct link_spec *link = topology_find_link(topology, a, b);
    const struct path_spec *path = link ? &link->path : &topology->network.path;
    text_table_add(table, "%s", topology->regions.items[a]);
    text_table_add(table, "%s", topology->regions.items[b]);
    text_table_add(table, "%s%s", unit_format(UNIT_SECONDS, path->rtt_s).text,
                   link && link->has_own_rtt ? "" : " (the network's)");
    add_quantity(table, UNIT_FRACTION, path->loss);
    add_quantity(table, UNIT_BITS_PER_S, 8 * topology->network.tcp_window_bytes / path->rtt_s);
    add_quantity(table, UNIT_BITS_PER_S, link ? link->pair_bits_per_s[0] : NAN);
    add_quantity(table, UNIT_BITS_PER_S, link ? link->pair_bits_per_s[1] : NAN);
    add_quantity(table, UNIT_BITS_PER_S, link ? link->bits_per_s : NAN);
    add_quantity(table, UNIT_MONEY, topology_price_per_gb(topology, a, b));
}

static void print_links(const struct topology *topology, FILE *output)
{
    struct text_table table = {0};
    uint64_t *peers = NEW_ARRAY(uint64_t, topology->regions.count);
    for (size_t i = 0; i < topology->groups.count; i++)
        peers[topology->groups.items[i].region] += topology->groups.items[i].count;
    add_headings(&table, "from|to|rtt|loss|one TCP window|throughput|reverse|shared bandwidth|price_per_gb");
    for (uint32_t a = 0; a < topology->regions.count; a++)
        for (uint32_t b = a; b < topology->regions.count; b++)
            if (peers[a] && peers[b] > (a == b))
                add_link(&table, topology, a, b);
    fprintf(output, "\nLinks:\n");
    text_table_print(&table, output, "  ");
    free(peers);
}

static bool print_bound(const struct plan *plan, const struct scenario *scenario, FILE *output, struct error *error)
{
    size_t size = 0, workers = scenario->peer_count - scenario->workload->root_is_last;
    double bytes =
        scenario->workload->allreduce_bytes ? scenario->workload->allreduce_bytes(scenario->params, &size) : 0;
    if (size < 2)
        return true;
    struct run_env *env = plan->backend->open(scenario, &plan->options->env, error);
    if (!env)
        return false;
    uint32_t *peers = NEW_ARRAY(uint32_t, size);
    for (size_t i = 0; i < size; i++)
        peers[i] = (uint32_t)(i * workers / size);
    fprintf(output, "\nThe bound: no all-reduce of %s among %s%zu peers%s can take less than %s.\n",
            unit_format(UNIT_BYTES, bytes).text, size == workers ? "all " : "", size,
            size == workers ? "" : ", drawn evenly from these hosts,",
            unit_format(UNIT_SECONDS, env->ops->allreduce_bound_s(env, peers, size, bytes)).text);
    free(peers);
    env->ops->close(env);
    return true;
}

bool explain_plan(const struct plan *plan, FILE *output, struct error *error)
{
    for (const struct plan_point *point = plan->points; point < plan->points + plan->point_count; point++) {
        const struct scenario *scenario = &point->scenario;
        fprintf(output, "%s%s: the %s workload on %u peers%s", point > plan->points ? "\n" : "", scenario->name,
                scenario->workload->name, scenario->peer_count, scenario->stock ? " that behave as hivemind's" : "");
        for (size_t i = plan->options->overrides.count; i < point->overrides.count; i++)
            fprintf(output, ", %s=%s", point->overrides.items[i].key, point->overrides.items[i].value);
        fputc('\n', output);
        print_hosts(scenario, output);
        print_links(&scenario->topology, output);
        if (!print_bound(plan, scenario, output, error))
            return false;
        if (scenario->warnings.size)
            fprintf(output, "\nWarnings:\n%.*s", (int)scenario->warnings.size, scenario->warnings.data);
    }
    return true;
}
