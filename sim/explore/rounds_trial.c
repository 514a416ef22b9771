// The rounds trial: peers go through rounds of computing and averaging, as in training, over links of any speed and
// length. Before the first fault, nobody may be lost and no round skipped. Once the faults have healed, that must hold
// again, and a round must be about as quick as it was.
#include "sim/explore/step_checks.h"

// Far longer than any step, so that a needless wait for more members shows.
#define MATCHMAKING_NS (150 * NS_PER_S)
#define STEP_TIMEOUT_NS (8 * MATCHMAKING_NS)
#define SILENCE_NS (4 * NS_PER_S)
#define COMPUTE_MAX_S 3.0
#define BATCH_ROUNDS 4
// Nobody can wait for a peer that has yet to be listed in the DHT, which takes it about this long.
#define LISTING_ROUND_TRIPS 16
// Peers that a fault has left behind need a batch or two to get back into the grid.
#define PROBE_BATCHES 8
// Groups are drawn anew in each round, so over uneven links one round may be this many times slower than another.
#define SLOWDOWN_MAX 4
#define SLOWDOWN_SLACK_NS (30 * NS_PER_S)

// Rounds that all peers go through together.
struct batch {
    uint64_t end_round;
    int64_t slowest_step_ns; // of all rounds but the first, in which a short group waits for newcomers
    struct error fault;      // the first thing that went wrong, or empty
};

struct history {
    struct step_history steps;
    struct batch batch;
    int64_t listed_ns, healthy_step_ns;
};

struct worker {
    struct participant participant;
    uint64_t first_round, steps; // of this batch
    bool must_download;
};

struct pause {
    struct pending_op op;
};

static struct history *history_of(const struct trial *trial)
{
    return trial->state;
}

static void begin(struct trial *trial)
{
    trial->state = ARENA_ARRAY(&trial->arena, struct history, 1);
}

static void start_worker(struct trial_node *node)
{
    struct trial *trial = node->trial;
    char bits[GROUP_BITS_MAX + 1] = {0};
    for (size_t i = 0; i < trial->params->group_bits; i++)
        bits[i] = (char)('0' + (node->number >> i & 1));
    struct averager_options options = averager_default_options("trial");
    options.mode = dht_status(node->dht).client ? MODE_CLIENT : MODE_NODE;
    options.initial_group_bits = bits;
    options.tags_rounds = trial->params->tag_rounds;
    options.matchmaking_ns = MATCHMAKING_NS;
    options.silence_ns = SILENCE_NS;
    struct worker *worker = ARENA_ARRAY(&trial->arena, struct worker, 1);
    participant_start(&worker->participant, node, &history_of(trial)->steps, options, trial->params->ballast_values);
    worker->must_download = history_of(trial)->batch.end_round > 0;
    if (options.mode == MODE_CLIENT && !trial->run->scenario->faults.count &&
        run_peer_is_reachable(trial->run, node->number))
        violate(trial->run, INVARIANT_NOBODY_LOST, "peer %u can be dialed, and was taken for one behind NAT",
                node->number);
}

static void work(struct trial_node *node);

static void on_stepped(struct step_record *record, const struct step_report *report)
{
    struct trial_node *node = record->op.node;
    struct worker *worker = node->state;
    struct batch *batch = &history_of(node->trial)->batch;
    uint64_t round = averager_round(worker->participant.averager);
    worker->must_download = report->must_download;
    if (worker->steps++ > 0)
        batch->slowest_step_ns = MAX(batch->slowest_step_ns, report->matchmaking_ns + report->allreduce_ns);
    bool has_skipped =
        !report->member_count || (node->trial->params->tag_rounds && round != worker->first_round + worker->steps);
    struct error fault;
    if (report->status != STEP_FULL)
        error_set(&fault, "a step of peer %u was not full: %s", node->number, report->cause);
    else
        error_set(&fault, "peer %u skipped to round %llu", node->number, (unsigned long long)round);
    if (report->status == STEP_FULL && !has_skipped) {
        work(node);
        return;
    }
    if (!batch->fault.message[0])
        batch->fault = fault;
    if (node->trial->is_warming_up)
        violate(node->trial->run, has_skipped ? INVARIANT_NO_ROUND_SKIPPED : INVARIANT_NOBODY_LOST,
                "without a fault, %s", fault.message);
    if (report->member_count)
        work(node);
}

static void on_computed(void *context, enum failure failure)
{
    (void)failure;
    struct pause *pause = context;
    struct trial_node *node = pause->op.node;
    if (pending_op_complete(&pause->op))
        participant_step(node, &history_of(node->trial)->steps, 1 + random_fraction(&node->trial->random),
                         STEP_TIMEOUT_NS, on_stepped);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    (void)report;
    struct pause *pause = context;
    if (!pending_op_complete(&pause->op))
        return;
    struct worker *worker = pause->op.node->state;
    worker->participant.is_busy = worker->must_download = false;
    work(pause->op.node);
}

static void work(struct trial_node *node)
{
    struct worker *worker = node->state;
    struct trial *trial = node->trial;
    // In the storm a peer takes one step at a time, so that all is over soon after the last fault.
    bool is_paced = !trial->is_warming_up && !trial->is_probing && !trial->is_starting;
    // Unless rounds are tagged, each peer has a count of its own.
    uint64_t round =
        trial->params->tag_rounds ? averager_round(worker->participant.averager) : worker->first_round + worker->steps;
    if (is_paced || round >= history_of(trial)->batch.end_round)
        return;
    worker->participant.is_busy = true;
    if (worker->must_download)
        averager_download(
            worker->participant.averager,
            &(struct download_request){on_downloaded, PENDING_OP_BEGIN(node, struct pause, "a download")});
    else
        world_after(node->world, to_ns(COMPUTE_MAX_S * random_fraction(&trial->random)), on_computed,
                    PENDING_OP_BEGIN(node, struct pause, "a computation"));
}

static void start_batch(struct trial *trial)
{
    uint64_t newest = 0;
    for (struct trial_node *node = trial->nodes; node < trial->nodes + trial->params->num_peers; node++)
        if (trial_node_is_ready(node))
            newest = MAX(newest, averager_round(((struct participant *)node->state)->averager));
    history_of(trial)->batch = (struct batch){newest + BATCH_ROUNDS};
    for (struct trial_node *node = trial->nodes; node < trial->nodes + trial->params->num_peers; node++) {
        if (!trial_node_is_ready(node))
            continue;
        struct worker *worker = node->state;
        // Peers that fell behind at the end of a batch had nobody to catch up with.
        while (trial->params->tag_rounds && averager_round(worker->participant.averager) < newest)
            averager_skip_round(worker->participant.averager);
        worker->first_round = newest;
        worker->steps = 0;
        work(node);
    }
}

static bool warm_up(struct trial *trial, unsigned round)
{
    struct history *history = history_of(trial);
    int64_t now_ns = run_now_ns(trial->run);
    for (size_t peer = 0; round == 0 && peer < trial->params->num_peers; peer++)
        history->listed_ns = MAX(history->listed_ns,
                                 now_ns + LISTING_ROUND_TRIPS * world_typical_round_trip_ns(trial->nodes[peer].world));
    if (history->batch.end_round == 0) {
        if (now_ns >= history->listed_ns)
            start_batch(trial);
        return true;
    }
    history->healthy_step_ns = history->batch.slowest_step_ns;
    history->batch.end_round = UINT64_MAX;
    return false;
}

static void start_operation(struct trial_node *node)
{
    if (!((struct participant *)node->state)->is_busy)
        work(node);
}

static bool probe(struct trial *trial, unsigned round)
{
    const struct history *history = history_of(trial);
    const struct batch *batch = &history->batch;
    bool is_slow = batch->slowest_step_ns > SLOWDOWN_MAX * history->healthy_step_ns + SLOWDOWN_SLACK_NS;
    // A pair cannot take in a third, so a grid of pairs stays uneven once a fault has made it so.
    if (trial->params->group_size == 2 && trial->params->group_bits > 0)
        return false;
    if (round > 0 && !is_slow && !batch->fault.message[0])
        return false;
    if (round == PROBE_BATCHES && batch->fault.message[0])
        violate(trial->run, INVARIANT_RECOVERS, "long after the last fault, %s", batch->fault.message);
    else if (round == PROBE_BATCHES)
        violate(trial->run, INVARIANT_SPEED_RETURNS,
                "long after the last fault a step takes %.1f s, and before it %.1f s",
                to_seconds(batch->slowest_step_ns), to_seconds(history->healthy_step_ns));
    start_batch(trial);
    return true;
}

static void end(struct trial *trial)
{
    step_history_free(&history_of(trial)->steps);
}

const struct trial_hooks ROUNDS_HOOKS = {begin,
                                         start_worker,
                                         start_operation,
                                         probe,
                                         participant_stop,
                                         end,
                                         .warm_up = warm_up,
                                         .operation_max_ns = 2 * STEP_TIMEOUT_NS};
