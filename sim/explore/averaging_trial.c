// The averaging trial: peers of all modes, weights and bandwidths average at random times. Each step starts from new
// values, which are recorded, so that every result can be checked against the members' inputs.
#include "net/averaging/averager.h"
#include "sim/explore/trial.h"

#include <stdlib.h>

#define GROUP_MAX 8
#define TENSORS 2
#define MATCHMAKING_NS (2 * NS_PER_S)
#define SILENCE_NS (6 * NS_PER_S)
#define STEP_TIMEOUT_NS (6 * NS_PER_S)
#define PROBE_ROUNDS 4
#define PROBE_TIMEOUT_NS (40 * NS_PER_S)

struct step_record {
    struct pending_op op;
    double weight;
    float *before;
    bool is_full;
    struct step_record *members[GROUP_MAX];
    size_t member_count; // 0 until it has reported a group
};

struct participant {
    struct averager *averager;
    enum averager_mode mode;
    bool is_busy;
};

struct history {
    ARRAY(struct step_record *) records;
    ARRAY(uint64_t) states;             // hashes of every state that any peer has held between steps
    size_t full_probes, partial_probes; // steps of the latest probe round
};

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct history, 1);
}

static struct participant *participant_of(const struct trial_node *node)
{
    return node->state;
}

// Copies all of the peer's values into one array, which lives as long as the trial.
static float *copy_values(struct trial_node *node)
{
    size_t count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &count);
    float *values = ARENA_ARRAY(&node->trial->arena, float, node->trial->params->num_values), *next = values;
    for (size_t i = 0; i < count; next += parts[i++].count)
        memcpy(next, part_values(&parts[i]), parts[i].count * sizeof *next);
    return values;
}

static uint64_t digest_of(const struct trial *trial, const float *values)
{
    return hash_bytes(0, span_of(values, trial->params->num_values * sizeof *values));
}

static float *record_state(struct trial_node *node)
{
    struct history *history = node->trial->state;
    float *values = copy_values(node);
    *ARRAY_APPEND(history->states) = digest_of(node->trial, values);
    return values;
}

static float *draw_values(struct trial_node *node)
{
    size_t count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &count);
    for (size_t i = 0; i < count; i++)
        random_floats(&node->trial->random, part_values(&parts[i]), parts[i].count, 1);
    return record_state(node);
}

static void start_averager(struct trial_node *node)
{
    struct trial *trial = node->trial;
    const struct trial_params *params = trial->params;
    struct averager_options options = averager_default_options("trial");
    options.mode = dht_status(node->dht).client || (node->number && trial_chance(trial, 0.1)) ? MODE_CLIENT
                   : trial_chance(trial, 0.1)                                                 ? MODE_AUX
                                                                                              : MODE_NODE;
    options.bandwidth = trial_chance(trial, 0.5) ? NAN : 1 + random_exponential(&trial->random, 10);
    options.target_group_size = params->group_size;
    options.codec = (enum codec)params->compression;
    options.part_bytes = params->part_bytes;
    options.connections = (unsigned)params->connections;
    options.matchmaking_ns = MATCHMAKING_NS;
    options.silence_ns = SILENCE_NS;
    struct tensor_list tensors = {.count = TENSORS};
    for (size_t i = 0; i < TENSORS; i++) {
        size_t count = i ? params->num_values / 3 : params->num_values - params->num_values / 3;
        tensors.items[i] = tensor_matrix(1, count, payload_allocate(count * sizeof(float), &(uint8_t *){NULL}));
    }
    struct participant *participant = node->state = ARENA_ARRAY(&trial->arena, struct participant, 1);
    *participant =
        (struct participant){averager_create(node->dht, &options, tensors.items, TENSORS), options.mode};
    tensor_list_clear(&tensors);
    draw_values(node);
}

static void stop_averager(struct trial_node *node)
{
    averager_free(participant_of(node)->averager);
}

static bool lists(const struct step_record *record, const struct step_record *member)
{
    for (size_t i = 0; i < record->member_count; i++)
        if (record->members[i] == member)
            return true;
    return false;
}

static bool read_members(struct step_record *record, const struct step_report *report)
{
    struct trial *trial = record->op.node->trial;
    const struct history *history = trial->state;
    if (report->member_count == 1 || report->member_count > trial->params->group_size)
        return false;
    for (size_t i = 0; i < report->member_count; i++) {
        struct span data = report->members[i].user_data;
        size_t serial = data.size == 5 ? read_big_endian(data.data + 1, 4) : SIZE_MAX;
        if (serial >= history->records.count || lists(record, history->records.items[serial]))
            return false;
        record->members[record->member_count++] = history->records.items[serial];
    }
    return report->member_count == 0 || lists(record, record);
}

// A member that gave up on its leader may be listed in one group and take part in another. The first group's step is
// then not full, so only full steps must agree.
static void check_agreement(const struct step_record *record)
{
    const struct history *history = record->op.node->trial->state;
    for (size_t i = 0; i < history->records.count; i++) {
        const struct step_record *other = history->records.items[i];
        bool must_agree = (record->is_full && lists(record, other) && other->member_count) ||
                          (other->is_full && lists(other, record));
        if (must_agree && memcmp(record->members, other->members, sizeof record->members) != 0)
            violate(record->op.node->trial->run, INVARIANT_GROUP_AGREED,
                    "peers %u and %u averaged together, but each reports another group", record->op.node->number,
                    other->op.node->number);
    }
}

// Whether `count` values from `first` on are the weighted mean of the members whose bits are set in `subset`.
static bool is_mean_of(const struct step_record *record, unsigned subset, const float *after, size_t first,
                       size_t count)
{
    double tolerance = record->op.node->trial->params->compression ? 1e-2 : 1e-5;
    for (size_t i = first; i < first + count; i++) {
        double sum = 0, weight = 0;
        for (size_t member = 0; member < record->member_count; member++) {
            double own_weight = subset >> member & 1 ? record->members[member]->weight : 0;
            sum += own_weight * record->members[member]->before[i];
            weight += own_weight;
        }
        if (!(fabs(after[i] - (weight > 0 ? sum / weight : record->before[i])) <= tolerance))
            return false;
    }
    return true;
}

static void check_values(const struct step_record *record, enum step_status status, const float *after)
{
    static const char *const STATUSES[] = {"full", "partial", "failed"};
    static const char *const CLAIMS[] = {"their weighted mean", "the weighted mean of any of them", "as it was"};
    struct trial_node *node = record->op.node;
    size_t part_count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &part_count);
    unsigned all = (1U << record->member_count) - 1;
    for (size_t i = 0, first = 0; i < part_count; first += parts[i++].count) {
        bool holds = false;
        for (unsigned subset = status == STEP_FULL ? all : 0; !holds && subset <= (status == STEP_FAILED ? 0 : all);
             subset++)
            holds = is_mean_of(record, subset, after, first, parts[i].count);
        if (!holds)
            violate(node->trial->run, INVARIANT_WEIGHTED_MEAN,
                    "after a %s step with %zu members, part %zu of peer %u is not %s", STATUSES[status],
                    record->member_count, i, node->number, CLAIMS[status]);
    }
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct step_record *record = context;
    struct trial_node *node = record->op.node;
    struct trial *trial = node->trial;
    if (!pending_op_complete(&record->op))
        return;
    participant_of(node)->is_busy = false;
    record->is_full = report->status == STEP_FULL;
    if (!read_members(record, report)) {
        violate(trial->run, INVARIANT_GROUP_AGREED, "peer %u reports a group of %zu that nobody can have formed",
                node->number, report->member_count);
        return;
    }
    if (record->member_count)
        check_agreement(record);
    check_values(record, report->status, record_state(node));
    struct history *history = trial->state;
    history->full_probes += trial->is_probing && record->is_full;
    history->partial_probes += trial->is_probing && record->member_count && !record->is_full;
}

static void step(struct trial_node *node)
{
    struct trial *trial = node->trial;
    struct history *history = trial->state;
    struct step_record *record = PENDING_OP_BEGIN(node, struct step_record, "a step");
    double weight = trial_chance(trial, 0.05) ? 0 : 0.25 + 3 * random_fraction(&trial->random);
    uint8_t serial[5] = {0xce}; // msgpack's 32-bit integer
    write_big_endian(serial + 1, 4, history->records.count);
    *ARRAY_APPEND(history->records) = record;
    record->weight = participant_of(node)->mode == MODE_AUX ? 0 : weight;
    record->before = draw_values(node);
    participant_of(node)->is_busy = true;
    averager_step(participant_of(node)->averager,
                  &(struct step_request){.weight = weight,
                                         .user_data = span_of(serial, sizeof serial),
                                         .timeout_ns = trial->is_probing ? PROBE_TIMEOUT_NS : STEP_TIMEOUT_NS,
                                         .done = on_stepped,
                                         .context = record});
}

static void on_downloaded(void *context, const char *error)
{
    struct step_record *record = context;
    struct trial_node *node = record->op.node;
    const struct history *history = node->trial->state;
    if (!pending_op_complete(&record->op))
        return;
    participant_of(node)->is_busy = false;
    uint64_t digest = digest_of(node->trial, copy_values(node));
    bool is_whole = error && digest == digest_of(node->trial, record->before);
    for (size_t i = 0; !error && i < history->states.count; i++)
        is_whole |= history->states.items[i] == digest;
    if (!is_whole)
        violate(node->trial->run, INVARIANT_WHOLE_CONTENT, "after a download that %s, peer %u holds %s",
                error ? "failed" : "succeeded", node->number, error ? "other values" : "a state that nobody had");
}

static void start_operation(struct trial_node *node)
{
    if (participant_of(node)->is_busy)
        return;
    if (!trial_chance(node->trial, 0.1)) {
        step(node);
        return;
    }
    struct step_record *record = PENDING_OP_BEGIN(node, struct step_record, "a download");
    record->before = copy_values(node);
    participant_of(node)->is_busy = true;
    averager_download(participant_of(node)->averager, on_downloaded, record);
}

// A follower can give up on its leader just as it is accepted, so one round may be partial even without a fault.
static bool probe(struct trial *trial, unsigned round)
{
    struct history *history = trial->state;
    size_t ready = 0;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++)
        ready += trial_node_is_ready(&trial->nodes[peer]);
    if (ready < 2 || (history->full_probes > 0 && history->partial_probes == 0))
        return false;
    if (round == PROBE_ROUNDS)
        violate(trial->run, INVARIANT_RECOVERS, "%zu peers stepped at once %d times without a fault, and %s", ready,
                PROBE_ROUNDS, history->partial_probes ? "still lose members" : "form no group");
    history->full_probes = history->partial_probes = 0;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++)
        if (trial_node_is_ready(&trial->nodes[peer]))
            step(&trial->nodes[peer]);
    return true;
}

static void end(struct trial *trial)
{
    struct history *history = trial->state;
    free(history->records.items);
    free(history->states.items);
}

const struct trial_hooks AVERAGING_HOOKS = {begin, start_averager, start_operation, probe, stop_averager, end};
