// The training workload: peers train a small model together, at the cost of a large one. The last peer only serves as
// the root through which the others join the DHT.
#include "scenarios/workloads/training.h"

#include "scenarios/workloads/training_model.h"

#define DEFAULT_FRAGMENTS_MAX 16
#define FRAGMENTS_PER_MODEL_MAX 256
// A large model travels in larger parts, which are quicker to simulate: about this many for each peer to reduce.
#define PARTS_PER_REDUCER 32
#define PART_MAX_BYTES (2 * MIB)
#define BYTES_PER_PEER 200e3
#define BYTES_PER_PART 1200.0
// The model, the weights, the momenta, and the pseudo-gradients with their staged mean.
#define COPIES_PER_PEER 5

#define P struct training_params
static const struct field PARAMS[] = {
    {TYPED_FIELD("algorithm", FIELD_CHOICE, P, algorithm), .choices = ALGORITHM_NAMES, .fallback = "diloco",
     .help = "data_parallel, local_sgd, diloco, streaming_diloco or sparse_loco"},
    {COUNT_FIELD("num_peers", P, averaging.num_peers), .fallback = "8", .least = 1, .most = 256,
     .help = "peers that train; one more is the root of the DHT"},
    {COUNT_FIELD("sync_every", P, sync_every), .fallback = "30", .least = 1, .most = 1e6,
     .help = "local steps between two syncs"},
    {COUNT_FIELD("num_rounds", P, averaging.num_rounds), .fallback = "20", .least = 1, .most = 1e9,
     .help = "the run takes sync_every times so many local steps"},
    {QUANTITY_FIELD("duration", P, averaging.duration_s, UNIT_SECONDS), .least = 1e-3,
     .help = "run for this long, in place of num_rounds"},
    {COUNT_FIELD("num_parameters", P, averaging.num_parameters), .least = 1, .most = 1e12,
     .help = "size of the model whose cost is simulated, such as 200M or 10B"},
    {QUANTITY_FIELD("compute_time", P, averaging.compute_time_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "time of one local step"},
    {QUANTITY_FIELD("compute_jitter", P, averaging.compute_jitter_s, UNIT_SECONDS), .fallback = "0 s",
     .help = "that time varies by up to this much either way"},
    {QUANTITY_FIELD("learning_rate", P, learning_rate, UNIT_NUMBER), .fallback = "0.003", .least = 1e-9, .most = 1,
     .help = "of the inner Adam"},
    {QUANTITY_FIELD("outer_lr", P, outer_lr, UNIT_NUMBER), .least = 1e-9, .most = 1e3,
     .help = "learning rate of the outer step; default 0.7"},
    {QUANTITY_FIELD("outer_momentum", P, outer_momentum, UNIT_FRACTION), .fallback = "0.9", .most = 0.999,
     .help = "Nesterov momentum of the outer step"},
    {COUNT_FIELD("fragments", P, fragments), .least = 1, .most = FRAGMENTS_PER_MODEL_MAX,
     .help = "streaming_diloco: parts that sync in turn; default 16 at most"},
    {COUNT_FIELD("delay_steps", P, delay_steps), .most = 1e6,
     .help = "streaming_diloco: local steps during a sync; default sync_every / fragments"},
    {QUANTITY_FIELD("mixing", P, mixing, UNIT_FRACTION), .fallback = "0.5", .most = 0.999,
     .help = "streaming_diloco: the local model's weight when a sync is merged"},
    {COUNT_FIELD("top_k", P, top_k), .fallback = "64", .least = 1, .most = CHUNK_VALUES,
     .help = "sparse_loco: values sent of each 4,096"},
    {COUNT_FIELD("target_group_size", P, averaging.target_group_size), .least = 1, .most = GROUP_MEMBERS_MAX,
     .help = "a sync begins as soon as so many are there; default num_peers"},
    {COUNT_FIELD("min_group_size", P, min_group_size), .least = 1, .most = GROUP_MEMBERS_MAX,
     .help = "the fewest peers that may sync; default 2"},
    {QUANTITY_FIELD("round_timeout", P, averaging.round_timeout_s, UNIT_SECONDS), .least = 1e-3,
     .help = "how long a sync may wait for the others"},
    AVERAGER_FIELDS(P, averaging.),
    {0},
};
#undef P

static const struct metric_spec METRICS[] = {
    {"initial_loss", UNIT_NUMBER, true},
    {"final_loss", UNIT_NUMBER, true},
    {"total_time_s", UNIT_SECONDS, true},
    {"utilization", UNIT_FRACTION, true},
    {"steps", UNIT_COUNT},
    {"syncs", UNIT_COUNT},
    {"sync_success_rate", UNIT_FRACTION, true},
    {"forked_syncs", UNIT_COUNT},
    {"diverged_steps", UNIT_COUNT},
    {"mean_group_size", UNIT_NUMBER},
    {"mean_matchmaking_time_s", UNIT_SECONDS},
    {"mean_allreduce_time_s", UNIT_SECONDS, true},
    {"message_bytes", UNIT_BYTES, true},
    {"bytes_per_peer_per_step", UNIT_BYTES, true},
    {"bytes_per_peer_per_round", UNIT_BYTES},
    {"state_downloads", UNIT_COUNT},
    {"state_download_s", UNIT_SECONDS},
    TIME_METRICS,
    {"bytes_from_*_to_*", UNIT_BYTES},
    {0},
};

static const struct stock_param STOCK_PARAMS[] = {STOCK_AVERAGER_PARAMS, {0}};

uint64_t training_ballast_count(const struct training_params *params)
{
    uint64_t count = params->averaging.num_parameters;
    return count == UNSET_COUNT ? 0 : count - MIN(count, TASK_PARAMETERS);
}

static void set_algorithm(struct diloco_options *options, const struct training_params *params)
{
    switch (params->algorithm) {
    case ALGORITHM_DATA_PARALLEL:
        options->sync_every = 1;
        options->takes_adam = true;
        options->outer_rate = (float)params->learning_rate;
        return;
    case ALGORITHM_LOCAL_SGD:
        options->outer_rate = 1;
        options->outer_momentum = 0;
        return;
    case ALGORITHM_STREAMING_DILOCO:
        options->fragment_count =
            (unsigned)(params->fragments != UNSET_COUNT ? params->fragments
                                                        : MIN(params->sync_every, DEFAULT_FRAGMENTS_MAX));
        options->delay_steps =
            params->delay_steps != UNSET_COUNT ? params->delay_steps : params->sync_every / options->fragment_count;
        options->mixing = (float)params->mixing;
        break;
    case ALGORITHM_SPARSE_LOCO:
        options->top_k = (unsigned)params->top_k;
        break;
    }
    options->outer_rate = isnan(params->outer_lr) ? options->outer_rate : (float)params->outer_lr;
}

struct diloco_options training_options(const struct training_params *params)
{
    const struct averaging_params *averaging = &params->averaging;
    struct diloco_options options = diloco_default_options("training");
    averaging_set_options(&options.averager, averaging);
    options.averager.min_group_size =
        params->min_group_size != UNSET_COUNT ? params->min_group_size : MIN(averaging->num_peers, 2);
    options.enough_members =
        averaging->target_group_size != UNSET_COUNT ? averaging->target_group_size : averaging->num_peers;
    options.timeout_ns = isnan(averaging->round_timeout_s) ? 0 : to_ns(averaging->round_timeout_s);
    options.sync_every = params->sync_every;
    options.outer_momentum = (float)params->outer_momentum;
    options.compresses_small = true;
    set_algorithm(&options, params);
    uint64_t share = training_ballast_count(params) / options.fragment_count / averaging->num_peers / PARTS_PER_REDUCER;
    options.averager.part_bytes = MIN(MAX(share, options.averager.part_bytes), PART_MAX_BYTES);
    return options;
}

static bool prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    struct training_params *params = untyped;
    *peer_count = (uint32_t)params->averaging.num_peers + 1;
    if (!averaging_prepare_options(&params->averaging, faulty_key, error))
        return false;
    *faulty_key = "atomic";
    if (params->averaging.atomicity == ATOMIC_OFF)
        return FAIL(error, "training needs atomic steps, since all peers must hold the same outer weights");
    *faulty_key = "min_group_size";
    if (params->min_group_size != UNSET_COUNT && params->min_group_size > params->averaging.num_peers)
        return FAIL(error, "there are only %u peers", *peer_count - 1);
    struct diloco_options options = training_options(params);
    *faulty_key = options.fragment_count > options.sync_every ? "fragments" : "delay_steps";
    return diloco_check_options(&options, error);
}

static bool check_hosts(const struct scenario *scenario, struct error *error)
{
    for (uint32_t peer = 0; peer + 1 < scenario->peer_count; peer++)
        if (topology_group_of(&scenario->topology, peer)->auxiliary)
            return FAIL(error, "the training workload has no auxiliary peers; the averaging workload does");
    return true;
}

static struct requirements requirements(const void *untyped)
{
    const struct training_params *params = untyped;
    struct diloco_options options = training_options(params);
    double peers = (double)params->averaging.num_peers, rounds = (double)params->averaging.num_rounds;
    double bytes = peers * sizeof(float) * (double)training_ballast_count(params);
    return (struct requirements){
        .state_bytes = BYTES_PER_PEER * peers + BYTES_PER_PART * bytes / (double)options.averager.part_bytes,
        .tensor_bytes = COPIES_PER_PEER * bytes,
        .moved_bytes = 2 * bytes * rounds * (double)params->sync_every / (double)options.sync_every,
        .to_shorten = "fewer --num_rounds shorten it",
        .to_shrink = "leave num_parameters out to train the small model alone",
    };
}

// A sparse message's size depends on the values, and it is gathered, not reduced.
static double allreduce_bytes(const void *untyped, size_t *group_size)
{
    const struct training_params *params = untyped;
    size_t count = training_ballast_count(params) + TASK_PARAMETERS;
    *group_size = params->algorithm == ALGORITHM_SPARSE_LOCO ? 0 : params->averaging.num_peers;
    return (double)codec_bytes((enum codec)params->averaging.compression, count, count);
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    return peer == ((const struct training_params *)params)->averaging.num_peers;
}

const struct workload TRAINING_WORKLOAD = {
    .name = "training",
    .phases = "join|train",
    .params = PARAMS,
    .params_size = sizeof(struct training_params),
    .metrics = METRICS,
    .stock_params = STOCK_PARAMS,
    .root_is_last = true,
    .prepare = prepare,
    .check_hosts = check_hosts,
    .requirements = requirements,
    .allreduce_bytes = allreduce_bytes,
    .is_fault_exempt = is_fault_exempt,
    .begin = training_begin,
    .peer_lost = training_peer_lost,
    .peer_stopped = training_peer_stopped,
    .peer_back = training_start_peer,
    .on_message = training_on_message,
    .merge = training_merge,
    .report = training_report,
    .end = training_end,
};
