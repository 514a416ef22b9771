// The averaging workload: hivemind's averaging benchmark, and with compute_time a model of local-SGD training. The last
// peer only serves as the root through which the others join the DHT.
#include "scenarios/workloads/averaging.h"

#include "base/text.h"
#include "scenarios/workloads/averaging_values.h"

#include <stdio.h>
#include <strings.h>

// Measured with averaging_1024peers.
#define BYTES_PER_PEER 100e3
#define BYTES_PER_PART 700.0
#define STAGED_BYTES_PER_PART 250.0

#define P struct averaging_params
static const struct field PARAMS[] = {
    {COUNT_FIELD("num_peers", P, num_peers), .fallback = "16", .least = 2, .most = 1e8,
     .help = "peers that average; one more is the root of the DHT"},
    {COUNT_FIELD("target_group_size", P, target_group_size), .fallback = "4", .least = 2, .most = GROUP_MEMBERS_MAX,
     .help = "a group forms as soon as it has so many"},
    {COUNT_FIELD("num_rounds", P, num_rounds), .fallback = "5", .least = 1, .most = 1e9,
     .help = "steps that each peer takes"},
    {COUNT_FIELD("hid_size", P, hid_size), .fallback = "256", .least = 1, .most = 32767,
     .help = "hidden size of a layer, which has 12 h^2 + 19 h values"},
    {COUNT_FIELD("num_layers", P, num_layers), .fallback = "3", .least = 1, .most = 1e4, .help = "layers of the model"},
    {COUNT_FIELD("num_parameters", P, num_parameters), .least = 1, .most = 1e13,
     .help = "one flat tensor in place of the layers, such as 200M or 10B"},
    {TYPED_FIELD("initial_group_bits", FIELD_TEXT, P, initial_group_bits), .fallback = "auto",
     .help = "the key that all peers start under; auto spreads them over enough keys"},
    {TYPED_FIELD("tag_rounds", FIELD_BOOL, P, tag_rounds), .fallback = "true",
     .help = "only peers in the same round meet"},
    {QUANTITY_FIELD("sit_out_probability", P, sit_out_probability, UNIT_FRACTION), .fallback = "0", .most = 0.99,
     .help = "chance that a peer skips a round"},
    {QUANTITY_FIELD("duration", P, duration_s, UNIT_SECONDS), .least = 1e-3,
     .help = "run for this long, in place of num_rounds"},
    AVERAGER_FIELDS(P, ),
    {QUANTITY_FIELD("round_timeout", P, round_timeout_s, UNIT_SECONDS), .fallback = "30 s", .least = 1e-3,
     .help = "how long a peer looks for a group"},
    {QUANTITY_FIELD("compute_time", P, compute_time_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "local work before each step"},
    {QUANTITY_FIELD("compute_jitter", P, compute_jitter_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "that time varies by up to this much either way"},
    {TYPED_FIELD("overlap", FIELD_BOOL, P, overlap), .fallback = "false", .help = "average during the next compute"},
    {0},
};
#undef P

static const struct metric_spec METRICS[] = {
    {"steps", UNIT_COUNT, true},
    {"step_success_rate", UNIT_FRACTION, true},
    {"partial_steps", UNIT_COUNT},
    {"failed_steps_no_group", UNIT_COUNT},
    {"failed_steps_all_lost", UNIT_COUNT},
    {"retried_steps", UNIT_COUNT},
    {"diverged_steps", UNIT_COUNT},
    {"split_steps", UNIT_COUNT},
    {"total_time_s", UNIT_SECONDS, true},
    {"mean_step_time_s", UNIT_SECONDS, true},
    {"mean_matchmaking_time_s", UNIT_SECONDS, true},
    {"mean_allreduce_time_s", UNIT_SECONDS, true},
    LATENCY_METRICS("step", false),
    LATENCY_METRICS("allreduce", false),
    {"steady_allreduce_s", UNIT_SECONDS},
    {"allreduce_bound_s", UNIT_SECONDS},
    {"survey_time_s", UNIT_SECONDS},
    {"mean_group_size", UNIT_NUMBER, true},
    {"most_connections", UNIT_COUNT},
    {"bytes_per_peer_per_step", UNIT_BYTES, true},
    {"max_error", UNIT_NUMBER, true},
    {"rounds_to_1e-4", UNIT_COUNT},
    {"rounds_to_1e-9", UNIT_COUNT},
    {"utilization", UNIT_FRACTION, true},
    {"state_downloads", UNIT_COUNT},
    {"failed_downloads", UNIT_COUNT},
    {"stale_downloads", UNIT_COUNT},
    {"state_download_s", UNIT_SECONDS, true},
    {"state_download_max_s", UNIT_SECONDS},
    TIME_METRICS,
    {"bytes_from_*_to_*", UNIT_BYTES},
    {0},
};

static const struct stock_param STOCK_PARAMS[] = {
    STOCK_AVERAGER_PARAMS, {"atomic", "false", true}, {"tag_rounds", "false", true}, {0}};

static bool is_auto(const char *text)
{
    return strcasecmp(text, "auto") == 0;
}

// Each round shifts a number below the group size into a key, so a size that is no power of two leaves some keys empty.
// Returns the fewest bits under which the fullest key has one group.
static unsigned count_bits(uint64_t peer_count, uint64_t group_size, unsigned digit_bits)
{
    unsigned count = 0;
    for (; peer_count > group_size * group_size; peer_count = divide_up(peer_count, group_size))
        count += digit_bits;
    unsigned further = 0;
    while (peer_count * divide_up(group_size, (size_t)1 << further) > group_size * group_size)
        further++;
    return count + further;
}

// With "auto", the peers are spread over the keys as later rounds will spread them.
void averaging_initial_bits(const struct averaging_params *params, uint32_t peer, char bits[GROUP_BITS_MAX + 1])
{
    if (!is_auto(params->initial_group_bits)) {
        snprintf(bits, GROUP_BITS_MAX + 1, "%s", params->initial_group_bits);
        return;
    }
    uint64_t size = params->target_group_size, rest = peer;
    unsigned digit_bits = 1;
    while ((uint64_t)1 << digit_bits < size)
        digit_bits++;
    unsigned count = count_bits(params->num_peers, size, digit_bits);
    for (unsigned i = 0; i < count; i++) {
        bits[count - 1 - i] = (rest % size) >> (i % digit_bits) & 1 ? '1' : '0';
        rest /= (i + 1) % digit_bits ? 1 : size;
    }
    bits[count] = 0;
}

bool averaging_prepare_options(struct averaging_params *params, const char **faulty_key, struct error *error)
{
    if (!isnan(params->min_matchmaking_time_s))
        params->averaging_expiration_s = params->min_matchmaking_time_s;
    params->min_matchmaking_time_s = NAN;
    *faulty_key = "atomic";
    if (!text_choose(ATOMIC_NAMES, params->atomic ? params->atomic : "auto", &params->atomicity, error))
        return false;
    // Runs are compared by their recorded parameters, so each setting has one spelling.
    params->atomic = params->atomicity == ATOMIC_AUTO ? NULL : params->atomicity == ATOMIC_OFF ? "false" : "true";
    *faulty_key = "plan";
    if (!text_choose(PLANNING_NAMES, params->plan ? params->plan : "auto", &params->planning, error))
        return false;
    params->plan = params->planning == PLANNING_AUTO ? NULL : params->planning == PLANNING_FLAT ? "flat" : "trees";
    *faulty_key = "connections_per_peer";
    return averager_parse_connections(params->connections_per_peer, &params->connections, error);
}

void averaging_set_options(struct averager_options *options, const struct averaging_params *params)
{
    options->planning = (enum planning_setting)params->planning;
    options->codec = (enum codec)params->compression;
    options->connections = params->connections;
    options->matchmaking_ns = to_ns(params->averaging_expiration_s);
    options->request_timeout_ns = to_ns(params->request_timeout_s);
    options->silence_ns = to_ns(params->silence_timeout_s);
    options->allreduce_timeout_ns = isnan(params->allreduce_timeout_s) ? 0 : to_ns(params->allreduce_timeout_s);
    options->atomic = (enum atomic_setting)params->atomicity;
}

static bool prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    struct averaging_params *params = untyped;
    *peer_count = (uint32_t)params->num_peers + 1;
    *faulty_key = "initial_group_bits";
    return (is_auto(params->initial_group_bits) || group_bits_check(params->initial_group_bits, error)) &&
           averaging_prepare_options(params, faulty_key, error);
}

static bool check_hosts(const struct scenario *scenario, struct error *error)
{
    uint32_t holders = 0, count = (uint32_t)((const struct averaging_params *)scenario->params)->num_peers;
    for (uint32_t peer = 0; peer < count; peer++)
        holders += !topology_group_of(&scenario->topology, peer)->auxiliary;
    return holders >= MIN(count, 2) ||
           FAIL(error, "averaging needs two peers that are not auxiliary; num_peers, which is %u, counts both kinds",
                count);
}

static struct requirements requirements(const void *untyped)
{
    const struct averaging_params *params = untyped;
    double values = (double)params->num_peers * (double)model_value_count(params);
    size_t part_bytes = averager_default_options("").part_bytes;
    double parts = values / (double)part_capacity((enum codec)params->compression, part_bytes);
    // An atomic step keeps the encoded answers for all parts until its verdict.
    double staged_parts = params->atomicity == ATOMIC_OFF ? 0 : parts;
    return (struct requirements){
        .state_bytes =
            BYTES_PER_PEER * (double)params->num_peers + BYTES_PER_PART * parts + STAGED_BYTES_PER_PART * staged_parts,
        .tensor_bytes = 1.25 * sizeof(float) * values + staged_parts * (double)part_bytes,
        .moved_bytes = 2 * sizeof(float) * values * (double)params->num_rounds,
        .to_shorten = "--num_rounds 1 shortens it",
    };
}

static double allreduce_bytes(const void *untyped, size_t *group_size)
{
    const struct averaging_params *params = untyped;
    *group_size = MIN(params->target_group_size, params->num_peers);
    return (double)codec_bytes((enum codec)params->compression, model_value_count(params), model_value_count(params));
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    return peer == ((const struct averaging_params *)params)->num_peers;
}

const struct workload AVERAGING_WORKLOAD = {
    .name = "averaging",
    .phases = "join|average",
    .params = PARAMS,
    .params_size = sizeof(struct averaging_params),
    .metrics = METRICS,
    .stock_params = STOCK_PARAMS,
    .takes_named_gpu = true,
    .root_is_last = true,
    .prepare = prepare,
    .check_hosts = check_hosts,
    .requirements = requirements,
    .allreduce_bytes = allreduce_bytes,
    .is_fault_exempt = is_fault_exempt,
    .begin = averaging_begin,
    .peer_lost = averaging_peer_lost,
    .peer_stopped = averaging_peer_stopped,
    .peer_back = averaging_start_peer,
    .on_message = averaging_on_message,
    .merge = averaging_merge,
    .report = averaging_report,
    .end = averaging_end,
};
