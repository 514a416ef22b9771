// The averaging trial: peers of all modes, weights and bandwidths average and download at random times. It checks what
// must hold whatever happens; rounds_trial.c checks that work gets done.
#include "sim/explore/step_checks.h"

#define MATCHMAKING_NS (2 * NS_PER_S)
#define SILENCE_NS (6 * NS_PER_S)
#define STEP_TIMEOUT_NS (6 * NS_PER_S)
#define PROBE_ROUNDS 4
#define PROBE_TIMEOUT_NS (40 * NS_PER_S)

struct history {
    struct step_history steps;
    size_t full_probes, partial_probes; // steps of the latest probe round
};

struct download_record {
    struct pending_op op;
    uint64_t digest; // of its values before
};

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct history, 1);
}

static struct participant *participant_of(const struct trial_node *node)
{
    return node->state;
}

static void start_averager(struct trial_node *node)
{
    struct trial *trial = node->trial;
    struct averager_options options = averager_default_options("trial");
    options.mode = dht_status(node->dht).client || (node->number && trial_chance(trial, 0.1)) ? MODE_CLIENT
                   : trial_chance(trial, 0.1)                                                 ? MODE_AUX
                                                                                              : MODE_NODE;
    options.has_no_values = options.mode == MODE_AUX && trial_chance(trial, 0.5);
    options.bandwidth = trial_chance(trial, 0.5) ? NAN : 1 + random_exponential(&trial->random, 10);
    options.matchmaking_ns = MATCHMAKING_NS;
    options.silence_ns = SILENCE_NS;
    options.tags_rounds = trial->params->tag_rounds;
    options.allreduce_timeout_ns = to_ns(trial->params->allreduce_timeout_s);
    participant_start(ARENA_ARRAY(&trial->arena, struct participant, 1), node, &((struct history *)trial->state)->steps,
                      options, 0);
}

// A group without weight fails, and so may one whose members are slower than its allreduce_timeout.
static void on_stepped(struct step_record *record, const struct step_report *report)
{
    struct trial *trial = record->op.node->trial;
    struct history *history = trial->state;
    bool is_excused = report->member_count && (!record->lost || trial->params->allreduce_timeout_s > 0);
    history->full_probes += trial->is_probing && (record->status == STEP_FULL || is_excused);
    history->partial_probes += trial->is_probing && record->lost && !is_excused;
}

static void step(struct trial_node *node)
{
    struct trial *trial = node->trial;
    double weight = trial_chance(trial, 0.05) ? 0 : 0.25 + 3 * random_fraction(&trial->random);
    participant_step(node, &((struct history *)trial->state)->steps, weight,
                     trial->is_probing ? PROBE_TIMEOUT_NS : STEP_TIMEOUT_NS, on_stepped);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    const char *error = report->error;
    struct download_record *record = context;
    struct trial_node *node = record->op.node;
    const struct step_history *history = &((struct history *)node->trial->state)->steps;
    if (!pending_op_complete(&record->op))
        return;
    participant_of(node)->is_busy = false;
    uint64_t digest = participant_digest(node, participant_copy_values(node));
    bool is_whole = error && digest == record->digest;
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
    if (participant_of(node)->options.has_no_values || !trial_chance(node->trial, 0.1)) {
        step(node);
        return;
    }
    struct download_record *record = PENDING_OP_BEGIN(node, struct download_record, "a download");
    record->digest = participant_digest(node, participant_copy_values(node));
    participant_of(node)->is_busy = true;
    averager_download(participant_of(node)->averager, &(struct download_request){on_downloaded, record});
}

// A follower can give up on its leader just as it is accepted, so one round may be partial even without a fault.
static bool probe(struct trial *trial, unsigned round)
{
    struct history *history = trial->state;
    size_t ready = 0, partners = 0;
    bool has_helper = false;
    enum atomic_setting own = participant_of(&trial->nodes[0])->options.atomic;
    for (size_t peer = 0; peer < trial->params->num_peers; peer++) {
        if (!trial_node_is_ready(&trial->nodes[peer]))
            continue;
        enum atomic_setting other = participant_of(&trial->nodes[peer])->options.atomic;
        ready++;
        has_helper |= participant_of(&trial->nodes[peer])->options.has_no_values;
        partners += peer > 0 && !participant_of(&trial->nodes[peer])->options.has_no_values &&
                    (own == other || own == ATOMIC_AUTO || other == ATOMIC_AUTO);
    }
    // A peer without values does not count towards a group, but its setting for `atomic` may keep others out of one.
    bool may_lack_group = has_helper && (participant_of(&trial->nodes[0])->options.has_no_values ||
                                         trial->params->atomic == ATOMIC_MIXED);
    if (partners == 0 || may_lack_group || (history->full_probes > 0 && history->partial_probes == 0))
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
    step_history_free(&((struct history *)trial->state)->steps);
}

const struct trial_hooks AVERAGING_HOOKS = {begin, start_averager, start_operation, probe, participant_stop, end};
