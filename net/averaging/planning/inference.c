#include "net/averaging/planning/inference.h"

#include "net/averaging/planning/sites.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

// A flow over fewer bytes than this is mostly noise.
#define EVIDENCE_MIN_BYTES (32.0 * KIB)
// A link holds both directions back. One slow direction is more likely a flow that lost packets, or began late.
#define BACK_FACTOR 2
// Over a short time, one connection can get this many times more of a bottleneck than another.
#define UNFAIRNESS_MAX 8
// A resource whose rate is within this factor of one at which it held a flow back is full.
#define FULL_FACTOR 1.3

// How close a flow must come to a resource's fastest one, and the resource to its best total, for it to be a suspect.
struct suspicion {
    double flow_share, total_share;
};

// Splitting a site takes clear evidence. A wrong guess of what is full only costs a probe.
static const struct suspicion FOR_SITES = {0.4, 0.5}, FOR_FULLNESS = {0.75, 0.8};

// One direction of a resource.
struct direction {
    double totals[MAP_ROUNDS_MAX], tops[MAP_ROUNDS_MAX]; // all flows, and the fastest connection
    double best_total;
    double ceiling; // the least total at which it alone can have held a flow back, or 0
};

struct inference {
    struct network_map *map;
    const struct survey_data *data;
    // By resource. A member's first is its uplink, and a link's first leaves the site with the lower number.
    struct direction directions[MAP_RESOURCES_MAX][2];
    struct pair_evidence evidence;
};

struct flow {
    size_t round, from, to;
    double bytes_per_s, connection_bytes_per_s, duration_s;
    bool is_paced;
    unsigned connections;
};

static bool are_within(const float *values, size_t count, double most)
{
    for (size_t i = 0; i < count; i++)
        if (!(values[i] >= 0 && values[i] <= most))
            return false;
    return true;
}

bool measurement_is_sound(const Pb__Measurement *measurement, size_t member_count, size_t round_count)
{
    bool is = measurement && measurement->n_round_trips == member_count && measurement->n_rounds == round_count &&
              measurement->n_round_trip_spreads == member_count &&
              are_within(measurement->round_trip_spreads, member_count, ROUND_TRIP_MAX_S) &&
              are_within(measurement->round_trips, member_count, ROUND_TRIP_MAX_S) &&
              are_within(&measurement->processor_rate, 1, MEASURED_RATE_MAX);
    for (size_t i = 0; is && i < round_count; i++) {
        const Pb__ProbeRound *round = measurement->rounds[i];
        is = round->n_rates == member_count && round->n_connections == member_count &&
             round->n_are_paced == member_count && are_within(round->rates, member_count, MEASURED_RATE_MAX) &&
             are_within(&round->duration_s, 1, ROUND_TRIP_MAX_S);
    }
    return is;
}

static void visit_flows(struct inference *inference, void (*visit)(struct inference *, const struct flow *))
{
    const struct survey_data *data = inference->data;
    for (size_t index = 0; index < data->round_count; index++) {
        for (size_t to = 0; to < data->member_count; to++) {
            const Pb__ProbeRound *round = data->members[to]->rounds[index];
            for (size_t from = 0; from < data->member_count; from++)
                if (from != to && round->connections[from])
                    visit(inference,
                          &(struct flow){index, from, to, round->rates[from],
                                         (double)round->rates[from] / round->connections[from], round->duration_s,
                                         round->are_paced[from], round->connections[from]});
        }
    }
}

static void add_flow(struct direction *direction, const struct flow *flow)
{
    direction->totals[flow->round] += flow->bytes_per_s;
    direction->tops[flow->round] = MAX(direction->tops[flow->round], flow->connection_bytes_per_s);
    direction->best_total = MAX(direction->best_total, direction->totals[flow->round]);
}

static bool is_suspect(const struct direction *direction, const struct flow *flow, struct suspicion suspicion)
{
    return flow->connection_bytes_per_s >= suspicion.flow_share * direction->tops[flow->round] &&
           direction->totals[flow->round] >= suspicion.total_share * direction->best_total;
}

static void add_to_ends(struct inference *inference, const struct flow *flow)
{
    add_flow(&inference->directions[flow->from][0], flow);
    add_flow(&inference->directions[flow->to][1], flow);
}

static void set_apart(struct pair_evidence *evidence, size_t member, size_t other)
{
    evidence->are_apart[member][other] = evidence->are_apart[other][member] = true;
}

// Whoever has sent much faster to the same receiver at the same time did not share the sender's path.
static void set_apart_from_faster(struct inference *inference, const struct flow *flow)
{
    const Pb__ProbeRound *round = inference->data->members[flow->to]->rounds[flow->round];
    for (size_t other = 0; other < inference->data->member_count; other++)
        if (other != flow->to &&
            ratio_of(round->rates[other], round->connections[other]) > UNFAIRNESS_MAX * flow->connection_bytes_per_s)
            set_apart(&inference->evidence, flow->from, other);
}

static void note_evidence(struct inference *inference, const struct flow *flow)
{
    struct pair_evidence *evidence = &inference->evidence;
    const struct direction *up = &inference->directions[flow->from][0], *down = &inference->directions[flow->to][1];
    evidence->bytes_per_s[flow->from][flow->to] = evidence->bytes_per_s[flow->to][flow->from] =
        (float)MAX(evidence->bytes_per_s[flow->from][flow->to], flow->connection_bytes_per_s);
    const Pb__ProbeRound *back = inference->data->members[flow->from]->rounds[flow->round];
    bool is_slow_both_ways =
        ratio_of(back->rates[flow->to], back->connections[flow->to]) <= BACK_FACTOR * flow->connection_bytes_per_s;
    if (!flow->is_paced && is_slow_both_ways && !map_is_relayed(inference->map, flow->from, flow->to) &&
        !is_suspect(up, flow, FOR_SITES) && !is_suspect(down, flow, FOR_SITES) &&
        MIN(up->tops[flow->round], down->tops[flow->round]) * flow->connections * flow->duration_s >=
            EVIDENCE_MIN_BYTES) {
        set_apart(evidence, flow->from, flow->to);
        set_apart_from_faster(inference, flow);
    }
}

// NULL within a site.
static struct direction *link_direction(struct inference *inference, const struct flow *flow)
{
    const struct network_map *map = inference->map;
    size_t link = map_link_resource(map, flow->from, flow->to);
    return link == NO_RESOURCE ? NULL : &inference->directions[link][map_link_direction(map, flow->from, flow->to)];
}

static void add_to_link(struct inference *inference, const struct flow *flow)
{
    struct network_map *map = inference->map;
    size_t a = map->members[flow->from].site, b = map->members[flow->to].site;
    map->links[a][b].connection_bytes_per_s = map->links[b][a].connection_bytes_per_s =
        (float)MAX(map->links[a][b].connection_bytes_per_s, flow->connection_bytes_per_s);
    struct direction *direction = link_direction(inference, flow);
    if (direction)
        add_flow(direction, flow);
}

static void blame(struct inference *inference, const struct flow *flow)
{
    struct direction *path[] = {&inference->directions[flow->from][0], link_direction(inference, flow),
                                &inference->directions[flow->to][1]};
    struct direction *suspect = NULL;
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(path) && !flow->is_paced; i++) {
        if (path[i] && is_suspect(path[i], flow, FOR_FULLNESS)) {
            suspect = path[i];
            count++;
        }
    }
    if (count == 1 && (suspect->ceiling == 0 || suspect->totals[flow->round] < suspect->ceiling))
        suspect->ceiling = suspect->totals[flow->round];
}

static void set_rate(struct inference *inference, size_t resource)
{
    const struct direction *both = inference->directions[resource];
    double bytes_per_s = 0;
    for (size_t round = 0; round < inference->data->round_count; round++)
        bytes_per_s = MAX(bytes_per_s, MIN(both[0].totals[round], both[1].totals[round]));
    bool is_full[2];
    for (size_t i = 0; i < 2; i++)
        is_full[i] = both[i].ceiling > 0 && both[i].ceiling <= FULL_FACTOR * bytes_per_s;
    map_set_rate(inference->map, resource, bytes_per_s, is_full[0] || is_full[1]);
    if (resource >= inference->map->member_count)
        return;
    bool is_downlink = is_full[0] != is_full[1] ? is_full[1] : both[1].best_total < both[0].best_total;
    inference->map->members[resource].limit = is_downlink ? LIMIT_DOWNLINK : LIMIT_UPLINK;
    double processor_bytes_per_s = inference->data->members[resource]->processor_rate;
    if (processor_bytes_per_s > 0 && processor_bytes_per_s < bytes_per_s) {
        map_set_rate(inference->map, resource, processor_bytes_per_s, true);
        inference->map->members[resource].limit = LIMIT_PROCESSOR;
    }
}

static void set_round_trips(struct network_map *map, const struct survey_data *data)
{
    for (size_t i = 0; i < data->member_count; i++) {
        for (size_t j = 0; j < data->member_count; j++) {
            struct map_link *link = &map->links[map->members[i].site][map->members[j].site];
            link->round_trip_s = (float)MAX(link->round_trip_s, i == j ? 0 : survey_round_trip_s(data, i, j));
        }
    }
}

static void find_relayed(struct network_map *map, const struct survey_data *data)
{
    memset(map->relayed, 0, sizeof map->relayed);
    map->has_relay = false;
    for (size_t member = 0; member < data->member_count; member++) {
        for (size_t i = 0; i < data->members[member]->n_relayed_members; i++) {
            size_t other = data->members[member]->relayed_members[i];
            if (other < data->member_count && other != member)
                map_set_relayed(map, member, other);
        }
    }
}

void infer_map(struct network_map *map, const struct survey_data *data)
{
    struct inference *inference = NEW(struct inference);
    inference->map = map;
    inference->data = data;
    memset(map->links, 0, sizeof map->links);
    find_relayed(map, data);
    visit_flows(inference, add_to_ends);
    visit_flows(inference, note_evidence);
    sites_find(map, data, &inference->evidence);
    set_round_trips(map, data);
    visit_flows(inference, add_to_link);
    visit_flows(inference, blame);
    for (size_t resource = 0; resource < map_resource_count(map); resource++)
        set_rate(inference, resource);
    free(inference);
}
