#include "sim/explore/step_checks.h"

#include <stdlib.h>

struct checked_step {
    struct step_record record;
    struct step_history *history;
};

static struct participant *participant_of(const struct trial_node *node)
{
    return node->state;
}

float *participant_copy_values(struct trial_node *node)
{
    size_t count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &count);
    float *values = ARENA_ARRAY(&node->trial->arena, float, participant_of(node)->value_count), *next = values;
    for (size_t i = 0; i < count; next += part_value_count(&parts[i++]))
        memcpy(next, part_values(&parts[i]), parts[i].bytes.size);
    return values;
}

uint64_t participant_digest(const struct trial_node *node, const float *values)
{
    return hash_bytes(0, span_of(values, participant_of(node)->value_count * sizeof *values));
}

static float *record_state(struct trial_node *node, struct step_history *history)
{
    float *values = participant_copy_values(node);
    *ARRAY_APPEND(history->states) = participant_digest(node, values);
    return values;
}

static float *draw_values(struct trial_node *node, struct step_history *history)
{
    size_t count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &count);
    for (size_t i = 0; i < count && !parts[i].is_blank; i++)
        random_floats(&node->trial->random, part_values(&parts[i]), part_value_count(&parts[i]), 1);
    return record_state(node, history);
}

void participant_start(struct participant *participant, struct trial_node *node, struct step_history *history,
                       struct averager_options options, size_t ballast_values)
{
    struct trial *trial = node->trial;
    const struct trial_params *params = trial->params;
    options.target_group_size = params->group_size;
    options.codec = (enum codec)params->compression;
    options.part_bytes = params->part_bytes;
    options.planning = (enum planning_setting)params->plan;
    options.connections = (unsigned)params->connections;
    options.atomic = params->atomic == ATOMIC_MIXED ? (enum atomic_setting)random_below(&trial->random, ATOMIC_MIXED)
                                                    : (enum atomic_setting)params->atomic;
    struct tensor_list tensors = {.count = 2};
    for (size_t i = 0; i < tensors.count; i++) {
        size_t count = i ? params->num_values / 3 : params->num_values - params->num_values / 3;
        tensors.items[i] = tensor_matrix(1, count, payload_allocate(count * sizeof(float), &(uint8_t *){NULL}));
    }
    if (ballast_values)
        tensors.items[tensors.count++] = tensor_matrix(1, ballast_values, NULL);
    *participant = (struct participant){averager_create(node->dht, &options, tensors.items, tensors.count), options};
    node->state = participant;
    tensor_list_clear(&tensors);
    size_t count;
    const struct part *parts = averager_parts(participant->averager, &count);
    for (size_t i = 0; i < count; i++)
        participant->value_count += part_value_count(&parts[i]);
    draw_values(node, history);
}

void participant_stop(struct trial_node *node)
{
    averager_free(participant_of(node)->averager);
}

static struct run *run_of(const struct step_record *record)
{
    return record->op.node->trial->run;
}

// Returns the count of members if it is none.
static size_t place_of(const struct step_record *record, const struct step_record *member)
{
    size_t place = 0;
    while (place < record->member_count && record->members[place] != member)
        place++;
    return place;
}

static bool lists(const struct step_record *record, const struct step_record *member)
{
    return place_of(record, member) < record->member_count;
}

static bool read_members(struct step_record *record, const struct step_history *history,
                         const struct step_report *report)
{
    if (report->member_count == 1 || report->member_count > record->op.node->trial->params->group_size)
        return false;
    for (size_t i = 0; i < report->member_count; i++) {
        struct span data = report->members[i].user_data;
        size_t serial = data.size == 5 ? read_big_endian(data.data + 1, 4) : SIZE_MAX;
        if (serial >= history->records.count || lists(record, history->records.items[serial]))
            return false;
        record->members[record->member_count++] = history->records.items[serial];
        record->lost |= (unsigned)(report->members[i].loss != NULL) << i;
        record->stale |= (unsigned)report->members[i].is_stale << i;
    }
    return report->member_count == 0 || lists(record, record);
}

static bool have_same_members(const struct step_record *record, const struct step_record *other)
{
    return memcmp(record->members, other->members, sizeof record->members) == 0;
}

// A member that gave up on its leader may be listed in one group and take part in another. The first group's step is
// then not full, so only full steps must agree.
static void check_group(const struct step_record *record, const struct step_record *other)
{
    bool must_agree = other->member_count && ((record->status == STEP_FULL && lists(record, other)) ||
                                              (other->status == STEP_FULL && lists(other, record)));
    if (must_agree && !have_same_members(record, other))
        violate(run_of(record), INVARIANT_GROUP_AGREED,
                "peers %u and %u averaged together, but each reports another group", record->op.node->number,
                other->op.node->number);
}

// For two members of one group, of which the first has an atomic result.
static void check_result(const struct step_record *record, const struct step_record *other)
{
    const char *difference = NULL;
    bool is_alone = (size_t)__builtin_popcount(record->lost) + 1 == record->member_count;
    if (other->guarantee == GUARANTEE_NONE && !other->must_download && !is_alone)
        difference = "lacks its result, and is not told to download it";
    else if (other->guarantee != GUARANTEE_NONE && (other->status != record->status || other->lost != record->lost))
        difference = "has another verdict";
    else if (other->guarantee != GUARANTEE_NONE && other->guarantee != record->guarantee)
        difference = "has another guarantee";
    else if (other->guarantee == GUARANTEE_SAME_BITS && other->digest != record->digest && !record->has_no_values &&
             !other->has_no_values)
        difference = "has other bits";
    if (difference)
        violate(run_of(record), INVARIANT_ONE_RESULT, "peer %u has an atomic result, and its groupmate %u %s",
                record->op.node->number, other->op.node->number, difference);
}

static void check_against_others(const struct step_record *record, const struct step_history *history)
{
    for (size_t i = 0; i < history->records.count; i++) {
        const struct step_record *other = history->records.items[i];
        check_group(record, other);
        if (!other->member_count || !have_same_members(record, other))
            continue;
        if (record->guarantee != GUARANTEE_NONE)
            check_result(record, other);
        if (other->guarantee != GUARANTEE_NONE)
            check_result(other, record);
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
            double own_weight = (subset & ~record->stale) >> member & 1 ? record->members[member]->weight : 0;
            sum += own_weight * record->members[member]->before[i];
            weight += own_weight;
        }
        if (!(fabs(after[i] - (weight > 0 ? sum / weight : record->before[i])) <= tolerance))
            return false;
    }
    return true;
}

static void check_values(const struct step_record *record, const float *after)
{
    struct trial_node *node = record->op.node;
    if (record->status == STEP_FAILED || record->has_no_values) {
        if (record->digest != participant_digest(node, record->before))
            violate(run_of(record), INVARIANT_WEIGHTED_MEAN, "a step without a result has changed peer %u's values",
                    node->number);
        return;
    }
    size_t part_count;
    const struct part *parts = averager_parts(participant_of(node)->averager, &part_count);
    unsigned all = (1U << record->member_count) - 1, named = all & ~record->lost;
    bool is_exact = record->status == STEP_FULL || record->guarantee != GUARANTEE_NONE;
    for (size_t i = 0, first = 0; i < part_count; first += part_value_count(&parts[i++])) {
        bool holds = false;
        for (unsigned subset = is_exact ? named : 0; !holds && subset <= (is_exact ? named : all); subset++)
            holds = is_mean_of(record, subset, after, first, part_value_count(&parts[i]));
        if (!holds)
            violate(run_of(record), INVARIANT_WEIGHTED_MEAN,
                    "after a %s step with %zu members, part %zu of peer %u is not the weighted mean of %s",
                    record->status == STEP_FULL ? "full" : "partial", record->member_count, i, node->number,
                    is_exact ? "those that it names" : "any of them");
    }
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct checked_step *step = context;
    struct step_record *record = &step->record;
    struct trial_node *node = record->op.node;
    if (!pending_op_complete(&record->op))
        return;
    participant_of(node)->is_busy = false;
    const float *after = record_state(node, step->history);
    record->status = report->status;
    record->guarantee = report->guarantee;
    record->must_download = report->must_download;
    record->digest = participant_digest(node, after);
    if (!read_members(record, step->history, report)) {
        violate(run_of(record), INVARIANT_GROUP_AGREED, "peer %u reports a group of %zu that nobody can have formed",
                node->number, report->member_count);
        return;
    }
    if (participant_of(node)->options.atomic == ATOMIC_REQUIRED && report->status != STEP_FAILED &&
        report->guarantee != GUARANTEE_SAME_BITS)
        violate(run_of(record), INVARIANT_ONE_RESULT, "peer %u insists on atomic steps, and got another", node->number);
    if (record->member_count)
        check_against_others(record, step->history);
    check_values(record, after);
    record->done(record, report);
}

void participant_step(struct trial_node *node, struct step_history *history, double weight, int64_t timeout_ns,
                      void (*done)(struct step_record *record, const struct step_report *report))
{
    struct participant *participant = participant_of(node);
    struct checked_step *step = PENDING_OP_BEGIN(node, struct checked_step, "a step");
    uint8_t serial[5] = {0xce}; // msgpack's 32-bit integer
    write_big_endian(serial + 1, 4, history->records.count);
    *ARRAY_APPEND(history->records) = &step->record;
    step->history = history;
    step->record.weight = participant->options.mode == MODE_AUX ? 0 : weight;
    step->record.before = draw_values(node, history);
    step->record.has_no_values = participant->options.has_no_values;
    step->record.done = done;
    participant->is_busy = true;
    averager_step(participant->averager, &(struct step_request){.weight = weight,
                                                                .user_data = span_of(serial, sizeof serial),
                                                                .timeout_ns = timeout_ns,
                                                                .done = on_stepped,
                                                                .context = step});
}

void step_history_free(struct step_history *history)
{
    free(history->records.items);
    free(history->states.items);
}
