#include "sim/explore/trial.h"

#include "compute/codec.h"
#include "net/averaging/averager.h"
#include "net/core/channel.h"
#include "net/nat/messages.h"
#include "sim/backend.h"
#include "sim/explore/nat_checks.h"

#include <stdlib.h>

#define JOIN_SPACING_S 0.1
#define REJOIN_PAUSE_NS NS_PER_S
// The settle phase is long enough for the longest ban that a storm can cause to end, and for several rounds of DHT
// upkeep.
#define SETTLE_STORMS 3
#define SETTLE_REFRESH_PERIODS 8
#define SETTLE_MIN_S 120
#define PROBE_POLL_S 0.5
#define PROBE_TIMEOUT_NS (120 * NS_PER_S)

enum {
    PHASE_JOIN,
    PHASE_STORM,
    PHASE_SETTLE,
    PHASE_PROBE
};

#define P struct trial_params
static const struct field PARAMS[] = {
    {COUNT_FIELD("num_peers", P, num_peers), .fallback = "4", .least = 2, .most = 1000},
    {QUANTITY_FIELD("storm", P, storm_s, UNIT_SECONDS), .fallback = "20 s", .most = 86400},
    {QUANTITY_FIELD("pause", P, pause_s, UNIT_SECONDS), .fallback = "0.5 s", .least = 1e-3},
    {COUNT_FIELD("bucket_size", P, bucket_size), .fallback = "20", .least = 4, .most = DHT_BUCKET_SIZE_MAX},
    {COUNT_FIELD("depth_modulo", P, depth_modulo), .fallback = "5", .least = 1, .most = 8},
    {COUNT_FIELD("replicas", P, replicas), .fallback = "5", .least = 1, .most = DHT_BUCKET_SIZE_MAX},
    {QUANTITY_FIELD("refresh_period", P, refresh_period_s, UNIT_SECONDS), .fallback = "30 s", .least = 1, .most = 600},
    {TYPED_FIELD("cache", FIELD_BOOL, P, cache), .fallback = "true"},
    {COUNT_FIELD("storage_bytes", P, storage_bytes), .fallback = "1e6", .least = 1000},
    {COUNT_FIELD("num_values", P, num_values), .fallback = "64", .least = 1, .most = 1e7},
    {COUNT_FIELD("part_bytes", P, part_bytes), .fallback = "64", .least = 16, .most = 4e6},
    {COUNT_FIELD("group_size", P, group_size), .fallback = "4", .least = 2, .most = 8},
    {COUNT_FIELD("connections", P, connections), .fallback = "0", .most = 8},
    {TYPED_FIELD("compression", FIELD_CHOICE, P, compression), .choices = "none|meanstd_16bit|float16",
     .fallback = "none"},
    {TYPED_FIELD("atomic", FIELD_CHOICE, P, atomic), .choices = ATOMIC_NAMES "|mixed", .fallback = "auto"},
    {TYPED_FIELD("plan", FIELD_CHOICE, P, plan), .choices = PLANNING_NAMES, .fallback = "auto"},
    {TYPED_FIELD("tag_rounds", FIELD_BOOL, P, tag_rounds), .fallback = "false"},
    {COUNT_FIELD("group_bits", P, group_bits), .fallback = "0", .most = 8},
    {COUNT_FIELD("ballast_values", P, ballast_values), .fallback = "0", .most = 1e9},
    {QUANTITY_FIELD("allreduce_timeout", P, allreduce_timeout_s, UNIT_SECONDS), .fallback = "0 s", .most = 86400},
    {QUANTITY_FIELD("round", P, round_s, UNIT_SECONDS), .fallback = "10 s", .least = 0.1, .most = 86400},
    {COUNT_FIELD("further_bytes", P, further_bytes), .fallback = "0", .most = 1e6},
    {TYPED_FIELD("priorities", FIELD_BOOL, P, priorities), .fallback = "false"},
    {COUNT_FIELD("min_batch_size", P, min_batch_size), .fallback = "1", .least = 1, .most = 8},
    {COUNT_FIELD("held_bytes", P, held_bytes), .fallback = "0"},
    {0},
};
#undef P

void *pending_op_begin(struct trial_node *node, size_t size, const char *name)
{
    struct pending_op *op = arena_zeroed(&node->trial->arena, size);
    *op = (struct pending_op){node, name, run_now_ns(node->trial->run)};
    list_append(&node->trial->pending, &op->in_pending);
    return op;
}

bool pending_op_complete(struct pending_op *op)
{
    struct trial *trial = op->node->trial;
    if (!list_is_linked(&op->in_pending) || trial->is_starting)
        violate(trial->run, INVARIANT_COMPLETES_ONCE, "%s of peer %u completed %s", op->name, op->node->number,
                trial->is_starting ? "inside the call that started it" : "twice");
    list_remove(&op->in_pending);
    return run_peer_is_up(trial->run, op->node->number) && !trial->run->finished;
}

bool trial_node_is_ready(const struct trial_node *node)
{
    return node->has_joined && run_peer_is_alive(node->trial->run, node->number);
}

struct trial_node *trial_pick_node(struct trial *trial)
{
    size_t number = random_below(&trial->random, trial->params->num_peers);
    while (number > 0 && !trial_node_is_ready(&trial->nodes[number]))
        number--;
    return &trial->nodes[number];
}

bool trial_chance(struct trial *trial, double probability)
{
    return random_fraction(&trial->random) < probability;
}

static timer_fn join;

static void on_joined(void *context, struct dht_joined joined)
{
    struct trial_node *node = ((struct pending_op *)context)->node;
    if (!pending_op_complete(context))
        return;
    node->has_joined = !joined.error;
    if (joined.error)
        world_after(node->world, REJOIN_PAUSE_NS, join, node);
    else if (node->trial->hooks->joined)
        node->trial->hooks->joined(node);
}

// Joins through peer 0, which no generated fault hits, and through one other peer.
static void join(void *context, enum failure failure)
{
    struct trial_node *node = context;
    struct trial *trial = node->trial;
    if (failure)
        return;
    uint32_t other = trial_pick_node(trial)->number;
    struct peer_id initial_peers[2] = {run_peer_introduce(trial->run, node->number, 0)};
    initial_peers[1] = run_peer_introduce(trial->run, node->number, other);
    run_peer_join(trial->run, node->number, node->dht, initial_peers, other ? 2 : 1, on_joined,
                  PENDING_OP_BEGIN(node, struct pending_op, "a join"));
}

static void start_node(void *state, uint32_t peer)
{
    struct trial *trial = state;
    struct dht_options options = dht_default_options();
    options.bucket_size = (unsigned)trial->params->bucket_size;
    options.depth_modulo = (unsigned)trial->params->depth_modulo;
    options.replicas = (unsigned)trial->params->replicas;
    options.refresh_period_ns = to_ns(trial->params->refresh_period_s);
    options.cache = trial->params->cache;
    options.storage_bytes = options.cache_bytes = trial->params->storage_bytes;
    if (trial->hooks == &DHT_HOOKS && peer % 2)
        sim_keep_identity(trial->run->env, peer);
    struct world *world = run_peer_start(trial->run, peer, true);
    trial->nodes[peer] = (struct trial_node){trial, peer, world, dht_create(world, &options)};
    join(&trial->nodes[peer], FAILURE_NONE);
}

static void peer_stopped(void *state, uint32_t peer)
{
    struct trial *trial = state;
    struct trial_node *node = &trial->nodes[peer];
    LIST_EACH (op, &trial->pending, struct pending_op, in_pending)
        if (op->node == node)
            violate(trial->run, INVARIANT_COMPLETES_ONCE, "peer %u has stopped, and %s never completed", peer,
                    op->name);
    if (node->has_joined && trial->hooks->stopped)
        trial->hooks->stopped(node);
    dht_free(node->dht);
    *node = (struct trial_node){trial, peer};
}

static double storm_length_s(const struct trial *trial)
{
    double length_s = trial->params->storm_s;
    const struct scenario *scenario = trial->run->scenario;
    for (size_t i = 0; i < scenario->faults.count; i++) {
        const struct fault_spec *fault = &scenario->faults.items[i];
        double end_s = fault->at_s + (isfinite(fault->duration_s) ? fault->duration_s : 0) +
                       (isfinite(fault->downtime_s) ? fault->downtime_s : 0);
        length_s = MAX(length_s, end_s);
    }
    return length_s;
}

static double settle_length_s(const struct trial *trial)
{
    const struct scenario *scenario = trial->run->scenario;
    if (!trial->hooks->settles_briefly)
        return MAX(SETTLE_STORMS * storm_length_s(trial), SETTLE_MIN_S) +
               SETTLE_REFRESH_PERIODS * trial->params->refresh_period_s + to_seconds(trial->hooks->operation_max_ns);
    double longest_s = 0;
    for (size_t i = 0; i < scenario->faults.count; i++)
        if (isfinite(scenario->faults.items[i].duration_s))
            longest_s = MAX(longest_s, scenario->faults.items[i].duration_s);
    return SETTLE_STORMS * longest_s + SETTLE_MIN_S;
}

// Circuits, and the pings that hold a reservation, are meant to last.
static bool is_lasting(const struct channel *channel)
{
    return channel->is_connected &&
           (strcmp(channel->name, HOP_PROTOCOL) == 0 || strcmp(channel->name, STOP_PROTOCOL) == 0 ||
            strcmp(channel->name, PING_PROTOCOL) == 0);
}

static const struct channel *channel_from_before(const struct trial *trial, int64_t time_ns)
{
    for (uint32_t peer = 0; peer < trial->params->num_peers; peer++) {
        if (!run_peer_is_alive(trial->run, peer))
            continue;
        LIST_EACH (operation, &peer_of(trial->nodes[peer].world)->operations, struct operation, link)
            if (operation->kind == OPERATION_CHANNEL && operation->started_ns < time_ns &&
                !is_lasting(CONTAINER_OF(operation, struct channel, operation)))
                return CONTAINER_OF(operation, struct channel, operation);
    }
    return NULL;
}

// Every operation that a live peer began before `since_ns` must have completed by now.
static void check_deadlines(struct trial *trial, int64_t since_ns)
{
    struct run *run = trial->run;
    LIST_EACH (op, &trial->pending, struct pending_op, in_pending)
        if (op->started_ns < since_ns && run_peer_is_alive(run, op->node->number))
            violate(run, INVARIANT_COMPLETES_ONCE, "%s of peer %u has not completed since %.3f s", op->name,
                    op->node->number, to_seconds(op->started_ns));
    const struct channel *channel = channel_from_before(trial, since_ns);
    if (channel)
        violate(run, INVARIANT_COMPLETES_ONCE, "peer %u has waited in %s since %.3f s", channel->operation.peer->number,
                channel->name, to_seconds(channel->operation.started_ns));
}

static void begin_probing(struct trial *trial)
{
    check_deadlines(trial, trial->storm_end_ns);
    for (uint32_t peer = 0; peer < trial->params->num_peers; peer++)
        if (run_peer_is_alive(trial->run, peer) && !trial->nodes[peer].has_joined)
            violate(trial->run, INVARIANT_RECOVERS, "peer %u has still not joined", peer);
    for (uint32_t peer = 0; peer < trial->params->num_peers; peer++)
        if (trial_node_is_ready(&trial->nodes[peer]))
            nat_check_settled(trial->run, peer, trial->nodes[peer].dht);
    trial->is_probing = true;
    run_begin_phase(trial->run, PHASE_PROBE, 0, "probes");
}

static bool has_pending_operations(struct trial *trial)
{
    check_deadlines(trial, run_now_ns(trial->run) - MAX(PROBE_TIMEOUT_NS, trial->hooks->operation_max_ns));
    LIST_EACH (op, &trial->pending, struct pending_op, in_pending)
        if (run_peer_is_alive(trial->run, op->node->number))
            return true;
    return false;
}

// These two return false once the last round is over.
static bool probe(struct trial *trial)
{
    return has_pending_operations(trial) || trial->hooks->probe(trial, trial->probe_rounds++);
}

static bool warm_up(struct trial *trial)
{
    bool have_joined = true;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++)
        have_joined &= trial->nodes[peer].has_joined;
    trial->is_warming_up = true;
    if (!have_joined && run_now_ns(trial->run) > trial->hooks->operation_max_ns)
        violate(trial->run, INVARIANT_NOBODY_LOST, "without a fault, a peer cannot join");
    return trial->is_warming_up =
               !have_joined || has_pending_operations(trial) || trial->hooks->warm_up(trial, trial->warm_up_rounds++);
}

// Returns the time until the next step, or NAN after the last.
static double take_step(struct trial *trial)
{
    struct run *run = trial->run;
    const struct trial_params *params = trial->params;
    if (run->phase == PHASE_JOIN && trial->started < params->num_peers) {
        start_node(trial, trial->started++);
        return trial->started < params->num_peers ? random_exponential(&trial->random, JOIN_SPACING_S) : 1;
    }
    if (run->phase == PHASE_JOIN && trial->hooks->warm_up && warm_up(trial))
        return PROBE_POLL_S;
    if (run->phase == PHASE_JOIN) {
        trial->storm_end_ns = run_now_ns(run) + to_ns(storm_length_s(trial));
        run_begin_phase(run, PHASE_STORM, 0, "operations");
        return 0;
    }
    if (run->phase == PHASE_STORM && run_now_ns(run) < trial->storm_end_ns) {
        struct trial_node *node = trial_pick_node(trial);
        if (trial_node_is_ready(node))
            trial->hooks->start_operation(node);
        return random_exponential(&trial->random, params->pause_s);
    }
    if (run->phase == PHASE_STORM) {
        run_begin_phase(run, PHASE_SETTLE, 0, "operations");
        return settle_length_s(trial);
    }
    if (run->phase == PHASE_SETTLE && trial->hooks->settles_briefly &&
        (has_pending_operations(trial) || channel_from_before(trial, trial->storm_end_ns)))
        return PROBE_POLL_S;
    if (run->phase == PHASE_SETTLE)
        begin_probing(trial);
    return probe(trial) ? PROBE_POLL_S : NAN;
}

static void step(struct task *task)
{
    struct trial *trial = CONTAINER_OF(task, struct trial, step);
    if (trial->run->finished)
        return;
    trial->is_starting = true;
    double pause_s = take_step(trial);
    trial->is_starting = false;
    if (isnan(pause_s))
        run_finish(trial->run);
    else
        run_after_pause(trial->run, task, pause_s);
}

static void *begin(struct run *run, const struct trial_hooks *hooks)
{
    struct trial *trial = NEW(struct trial);
    *trial = (struct trial){run,
                            run->scenario->params,
                            hooks,
                            NEW_ARRAY(struct trial_node, run->scenario->peer_count),
                            random_stream(run->scenario->seed, "trial", 0),
                            .step.run = step};
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        trial->nodes[peer] = (struct trial_node){trial, peer};
    list_init(&trial->pending);
    hooks->begin(trial);
    run_after_pause(run, &trial->step, 0);
    run_begin_phase(run, PHASE_JOIN, 0, "peers");
    return trial;
}

static void report(void *state)
{
    (void)state;
}

static void end(void *state)
{
    struct trial *trial = state;
    scheduler_cancel(&trial->run->env->thread_context->scheduler, &trial->step);
    trial->hooks->end(trial);
    arena_free(&trial->arena);
    free(trial->nodes);
    free(trial);
}

static bool prepare(void *params, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    (void)faulty_key;
    (void)error;
    *peer_count = (uint32_t)((const struct trial_params *)params)->num_peers;
    return true;
}

static struct requirements requirements(const void *params)
{
    (void)params;
    return (struct requirements){0};
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    (void)params;
    return peer == 0;
}

static const struct metric_spec NO_METRICS[] = {{0}};

#define DEFINE_TRIAL(symbol, its_name, hooks)                                                                          \
    static void *begin_##symbol(struct run *run)                                                                       \
    {                                                                                                                  \
        return begin(run, &(hooks));                                                                                   \
    }                                                                                                                  \
    static const struct workload symbol = {.name = (its_name),                                                         \
                                           .phases = "join|storm|settle|probe",                                        \
                                           .params = PARAMS,                                                           \
                                           .params_size = sizeof(struct trial_params),                                 \
                                           .metrics = NO_METRICS,                                                      \
                                           .needs_bytes = true,                                                        \
                                           .prepare = prepare,                                                         \
                                           .requirements = requirements,                                               \
                                           .is_fault_exempt = is_fault_exempt,                                         \
                                           .begin = begin_##symbol,                                                    \
                                           .peer_stopped = peer_stopped,                                               \
                                           .peer_back = start_node,                                                    \
                                           .report = report,                                                           \
                                           .end = end}

DEFINE_TRIAL(DHT_TRIAL, "dht_trial", DHT_HOOKS);
DEFINE_TRIAL(EXPERTS_TRIAL, "experts_trial", EXPERTS_HOOKS);
DEFINE_TRIAL(AVERAGING_TRIAL, "averaging_trial", AVERAGING_HOOKS);
DEFINE_TRIAL(ROUNDS_TRIAL, "rounds_trial", ROUNDS_HOOKS);
DEFINE_TRIAL(JOINING_TRIAL, "joining_trial", JOINING_HOOKS);
DEFINE_TRIAL(TRANSFER_TRIAL, "transfer_trial", TRANSFER_HOOKS);

const struct workload *const TRIALS[] = {
    &DHT_TRIAL, &EXPERTS_TRIAL, &AVERAGING_TRIAL, &ROUNDS_TRIAL, &TRANSFER_TRIAL, &JOINING_TRIAL, NULL};
