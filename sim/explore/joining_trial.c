// The joining trial: peers train in rounds of a second to an hour, and download the state when they have restarted,
// when a step tells them to, and at random. download_checks.h holds each download to its promises. Once the faults have
// healed, every peer must count in a step again.
#include "sim/explore/download_checks.h"

#include <stdlib.h>

#define STEP_TIMEOUT_NS (30 * NS_PER_S)
#define OPERATION_MAX_NS (24 * 3600 * NS_PER_S)
// Long enough for a client on the slowest link to list itself as waiting.
#define PROBE_COMPUTE_MIN_S 10.0
#define PROBE_ROUNDS 24

struct history {
    struct step_history steps;
    struct state_history states;
    bool has_begun; // peers that start from now on are joiners
};

struct trainee {
    struct holder holder;
    struct download_record *download; // NULL unless one is under way
    bool has_counted;
};

static struct history *history_of(const struct trial_node *node)
{
    return node->trial->state;
}

static struct trainee *trainee_of(const struct trial_node *node)
{
    return node->state;
}

static struct participant *participant_of(const struct trial_node *node)
{
    return node->state;
}

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct history, 1);
}

static void draw_further_state(struct trial_node *node)
{
    struct holder *holder = node->state;
    size_t size = node->trial->params->further_bytes;
    if (size == 0)
        return;
    holder->metadata[0] = 0xcf; // msgpack's 64-bit integer
    write_big_endian(holder->metadata + 1, 8, random_next(&node->trial->random));
    holder->further[0] = holder->metadata[1];
    holder->further[size - 1] = holder->metadata[2];
    struct tensor tensor = {DTYPE_UINT8, 1, {(uint32_t)size}, payload_of_block(block_borrow(holder->further), size)};
    averager_set_state(holder->participant.averager, span_of(holder->metadata, sizeof holder->metadata), &tensor, 1);
    payload_release(tensor.data);
}

static void download(struct trial_node *node, bool allows_older);

static void on_stepped(void *context, const struct step_report *report)
{
    struct trial_node *node = ((struct pending_op *)context)->node;
    if (!pending_op_complete(context))
        return;
    participant_of(node)->is_busy = false;
    holder_record_state(node, &history_of(node)->states);
    for (const struct group_member *member = report->members; member < report->members + report->member_count; member++)
        trainee_of(node)->has_counted |= node->trial->is_probing && report->status != STEP_FAILED &&
                                         peer_id_equal(&member->peer, &node->world->self) && !member->is_stale;
    if (report->must_download)
        download(node, false);
}

// Training changes most parts, but not always all.
static void on_locked(void *context)
{
    struct trial_node *node = context;
    struct averager *averager = participant_of(node)->averager;
    size_t count;
    const struct part *parts = averager_parts(averager, &count);
    bool changes_all = trial_chance(node->trial, 0.8);
    for (size_t i = 0; i < count; i++)
        if (changes_all || trial_chance(node->trial, 0.5))
            random_floats(&node->trial->random, part_values(&parts[i]), part_value_count(&parts[i]), 1);
    draw_further_state(node);
    holder_record_state(node, &history_of(node)->states);
    averager_unlock(averager);
    averager_step(averager, &(struct step_request){.weight = 1,
                                                   .timeout_ns = STEP_TIMEOUT_NS,
                                                   .done = on_stepped,
                                                   .context = PENDING_OP_BEGIN(node, struct pending_op, "a step")});
}

static void train(struct trial_node *node)
{
    if (participant_of(node)->is_busy)
        return;
    participant_of(node)->is_busy = true;
    averager_lock(participant_of(node)->averager, on_locked, node);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    struct download_record *record = context;
    struct trial_node *node = record->op.node;
    if (!pending_op_complete(&record->op))
        return;
    struct trainee *trainee = trainee_of(node);
    trainee->download = NULL;
    participant_of(node)->is_busy = false;
    if (!report->error && report->metadata.size == sizeof trainee->holder.metadata)
        memcpy(trainee->holder.metadata, report->metadata.data, report->metadata.size);
    check_download(record, report, &history_of(node)->states);
    holder_record_state(node, &history_of(node)->states);
}

static void download(struct trial_node *node, bool allows_older)
{
    struct download_record *record = PENDING_OP_BEGIN(node, struct download_record, "a download");
    record->before = holder_state(node);
    record->allows_older = allows_older;
    trainee_of(node)->download = record;
    participant_of(node)->is_busy = true;
    averager_download(participant_of(node)->averager, &(struct download_request){on_downloaded, record, allows_older});
}

static timer_fn on_round_due;

// All peers step at the multiples of the round's length.
static void await_round(struct trial_node *node)
{
    int64_t round_ns = to_ns(node->trial->params->round_s);
    world_after(node->world, round_ns - run_now_ns(node->trial->run) % round_ns, on_round_due, node);
}

static void on_round_due(void *context, enum failure failure)
{
    struct trial_node *node = context;
    struct trial *trial = node->trial;
    if (failure || (trial->storm_end_ns && run_now_ns(trial->run) > trial->storm_end_ns))
        return;
    history_of(node)->has_begun = true;
    train(node);
    await_round(node);
}

static void start_trainee(struct trial_node *node)
{
    struct trial *trial = node->trial;
    struct averager_options options = averager_default_options("trial");
    options.mode = dht_status(node->dht).client || (node->number && trial_chance(trial, 0.1)) ? MODE_CLIENT : MODE_NODE;
    options.tags_rounds = trial->params->tag_rounds;
    struct trainee *trainee = ARENA_ARRAY(&trial->arena, struct trainee, 1);
    participant_start(&trainee->holder.participant, node, &history_of(node)->steps, options,
                      trial->params->ballast_values);
    trainee->holder.further = arena_zeroed(&trial->arena, trial->params->further_bytes + 1);
    draw_further_state(node);
    holder_record_state(node, &history_of(node)->states);
    if (trial->params->priorities && trial_chance(trial, 0.5))
        averager_set_priority(participant_of(node)->averager, (double)random_below(&trial->random, 12) - 2);
    if (history_of(node)->has_begun)
        download(node, false);
    await_round(node);
}

static void start_operation(struct trial_node *node)
{
    struct trainee *trainee = trainee_of(node);
    if (trainee->download && trial_chance(node->trial, 0.3)) {
        trainee->download->is_cancelled = true;
        averager_cancel(participant_of(node)->averager);
    } else if (!participant_of(node)->is_busy) {
        download(node, trial_chance(node->trial, 0.1));
    }
}

static void on_computed(void *context, enum failure failure)
{
    (void)failure;
    if (pending_op_complete(context))
        train(((struct pending_op *)context)->node);
}

// A joiner is already searching when the others come from their computation.
static void train_in_turn(struct trial_node *node, int64_t compute_ns)
{
    world_after(node->world, trainee_of(node)->has_counted ? compute_ns : 0, on_computed,
                PENDING_OP_BEGIN(node, struct pending_op, "a computation"));
}

// The same peer may be left over in every round, so only one group's worth steps: peer 0, which can lead, and then
// first those that have not counted.
static void train_together(struct trial *trial)
{
    size_t room = trial->params->group_size - 1;
    int64_t compute_ns = to_ns(PROBE_COMPUTE_MIN_S * (1 + random_fraction(&trial->random)));
    train_in_turn(trial->nodes, compute_ns);
    for (int have_counted = 0; have_counted < 2; have_counted++) {
        for (struct trial_node *node = trial->nodes + 1; node < trial->nodes + trial->params->num_peers; node++) {
            if (room == 0 || !trial_node_is_ready(node) || trainee_of(node)->has_counted != have_counted)
                continue;
            room--;
            train_in_turn(node, compute_ns);
        }
    }
}

static bool probe(struct trial *trial, unsigned round)
{
    const struct trial_node *missing = NULL;
    size_t ready = 0;
    for (struct trial_node *node = trial->nodes; node < trial->nodes + trial->params->num_peers; node++) {
        if (!trial_node_is_ready(node))
            continue;
        ready++;
        missing = trainee_of(node)->has_counted ? missing : node;
    }
    if (!missing || ready < 2)
        return false;
    if (round == PROBE_ROUNDS)
        violate(trial->run, INVARIANT_JOINER_RETURNS, "peer %u has counted in none of %d rounds after the last fault",
                missing->number, PROBE_ROUNDS);
    train_together(trial);
    return true;
}

static void stop_trainee(struct trial_node *node)
{
    revision_log_free(&trainee_of(node)->holder.revisions);
    participant_stop(node);
}

static void end(struct trial *trial)
{
    struct history *history = trial->state;
    step_history_free(&history->steps);
    free(history->states.states.items);
}

const struct trial_hooks JOINING_HOOKS = {begin,
                                          start_trainee,
                                          start_operation,
                                          probe,
                                          stop_trainee,
                                          end,
                                          .operation_max_ns = OPERATION_MAX_NS,
                                          .settles_briefly = true};
