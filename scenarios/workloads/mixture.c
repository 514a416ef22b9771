// The mixture-of-experts workload: servers host a grid of experts, and trainers fit a task with them. The servers have
// the lowest peer numbers.
#include "net/moe/announcer.h"
#include "net/moe/server.h"
#include "scenarios/runner/run.h"
#include "scenarios/workloads/trainer.h"

#include <stdlib.h>

#define PREFIX "expert"
#define BYTES_PER_PEER 100e3

enum {
    PHASE_JOIN,
    PHASE_TRAIN
};

struct mixture_params {
    uint64_t num_servers, num_trainers, join_concurrency;
    bool train_experts;
    double learning_rate, update_period_s;
    struct trainer_params trainer;
};

#define P struct mixture_params
static const struct field PARAMS[] = {
    {COUNT_FIELD("num_servers", P, num_servers), .fallback = "16", .least = 1, .most = 1e6,
     .help = "servers that share the grid of experts"},
    {COUNT_FIELD("num_trainers", P, num_trainers), .fallback = "2", .least = 1, .most = 1e6,
     .help = "trainers, each with a gate of its own"},
    {COUNT_FIELD("join_concurrency", P, join_concurrency), .fallback = "1", .least = 1,
     .help = "how many peers join at a time"},
    {TYPED_FIELD("train_experts", FIELD_BOOL, P, train_experts), .fallback = "true",
     .help = "false freezes the experts"},
    {QUANTITY_FIELD("learning_rate", P, learning_rate, UNIT_NUMBER), .fallback = "0.003", .least = 1e-9,
     .help = "of the experts' Adam"},
    {QUANTITY_FIELD("update_period", P, update_period_s, UNIT_SECONDS), .fallback = "30 s", .least = 0.1, .most = 86400,
     .help = "time between a server's declarations"},
    TRAINER_FIELDS(P),
    {0},
};
#undef P

static const struct metric_spec METRICS[] = {
    {"initial_loss", UNIT_NUMBER, true},
    {"final_loss", UNIT_NUMBER, true},
    {"samples_per_s", UNIT_PER_S, true},
    {"train_time_s", UNIT_SECONDS, true},
    LATENCY_METRICS("step", true),
    LATENCY_METRICS("beam_search", true),
    {"expert_failure_rate", UNIT_FRACTION, true},
    {"steps", UNIT_COUNT},
    {"failed_steps", UNIT_COUNT, true},
    {"bytes_from_*_to_*", UNIT_BYTES},
    {0},
};

struct participant {
    struct swarm *swarm;
    struct dht *dht;
    struct expert_server *server;
    struct announcer announcer;
    struct trainer *trainer;
    uint64_t steps;
    bool is_ready;    // the join phase no longer waits for it
    bool is_finished; // the run no longer waits for it
    bool is_waiting;  // a trainer that waits for the others to join
};

struct swarm {
    struct run *run;
    const struct mixture_params *params;
    struct trainer_params trainer_params;
    struct participant *participants;
    struct arena arena;
    const char **uids;                 // in the order of their servers
    uint32_t started, ready, finished; // counted on rank 0 only
    double train_time_s;               // until the last step, on the clock of the process that took it
    struct trainer_stats totals;       // of the trainers that have stopped; the losses are sums
    uint64_t initial_losses, final_losses;
    bool has_added_living;
    struct samples steps_s, searches_s;
    struct task start_next;
};

static uint32_t peer_number(const struct participant *participant)
{
    return (uint32_t)(participant - participant->swarm->participants);
}

static bool is_up(const struct participant *participant)
{
    return run_peer_is_up(participant->swarm->run, peer_number(participant)) && !participant->swarm->run->finished;
}

static void train(struct participant *participant)
{
    participant->is_waiting = false;
    trainer_train(participant->trainer, participant->swarm->params->trainer.num_steps - participant->steps);
}

static void finish_if_all_have(struct swarm *swarm)
{
    if (swarm->finished == swarm->params->num_trainers && swarm->run->phase == PHASE_TRAIN)
        run_finish(swarm->run);
}

static void mark_finished(struct participant *participant)
{
    if (participant->is_finished)
        return;
    participant->is_finished = true;
    run_send_to_rank_zero(participant->swarm->run, json_pack("{s:b}", "finished", true));
}

static void mark_ready(struct participant *participant)
{
    if (participant->is_ready)
        return;
    participant->is_ready = true;
    run_send_to_rank_zero(participant->swarm->run, json_pack("{s:b}", "ready", true));
}

static void on_stepped(void *context)
{
    struct participant *participant = context;
    struct swarm *swarm = participant->swarm;
    participant->steps++;
    swarm->train_time_s = to_seconds(run_now_ns(swarm->run) - swarm->run->phase_started_ns);
    samples_add(&swarm->steps_s, to_seconds(trainer_stats(participant->trainer).last_step_ns));
    samples_add(&swarm->searches_s, to_seconds(trainer_stats(participant->trainer).counts.last_search_ns));
    run_advance(swarm->run, swarm->params->trainer.batch_size);
}

static void on_trainer_done(void *context, const char *error)
{
    struct participant *participant = context;
    if (!is_up(participant))
        return;
    if (error) {
        run_fail(participant->swarm->run, "the trainer on peer %u gives up: %s", peer_number(participant), error);
    } else if (!isnan(trainer_stats(participant->trainer).final_loss)) {
        mark_finished(participant);
    } else if (participant->swarm->run->phase == PHASE_TRAIN) {
        train(participant);
    } else {
        participant->is_waiting = true;
        mark_ready(participant);
    }
}

static void on_declared(struct announcer *announcer, const char *problem)
{
    (void)problem; // a failed declaration shows up at the trainers
    mark_ready(CONTAINER_OF(announcer, struct participant, announcer));
}

static void on_serving(void *context, const char *error)
{
    struct participant *participant = context;
    if (is_up(participant) && error)
        run_fail(participant->swarm->run, "the server on peer %u cannot start: %s", peer_number(participant), error);
    else if (is_up(participant))
        announcer_start(&participant->announcer);
}

static void start_server(struct participant *participant)
{
    const struct swarm *swarm = participant->swarm;
    const struct mixture_params *params = swarm->params;
    size_t cells = grid_cells(&params->trainer.grid), peer = peer_number(participant),
           first = peer * cells / params->num_servers;
    struct expert_server_options options = {
        swarm->uids + first,
        (peer + 1) * cells / params->num_servers - first,
        {EXPERT_FFN, params->trainer.hid_dim, swarm->run->scenario->seed,
         .optimizer = {params->train_experts ? OPTIMIZER_ADAM : OPTIMIZER_NONE, params->learning_rate},
         .input_codec = (enum codec)params->trainer.compression, .shadow = swarm->trainer_params.takes_shadows},
        MAX(params->trainer.batch_size, 16384)};
    participant->announcer = (struct announcer){participant->dht, options.uids, options.expert_count,
                                                to_ns(params->update_period_s), .declared = on_declared};
    participant->server = expert_server_start(dht_world(participant->dht), &options, on_serving, participant);
}

static void on_joined(void *context, struct dht_joined joined)
{
    static const struct trainer_events EVENTS = {on_stepped, on_trainer_done};
    struct participant *participant = context;
    const struct swarm *swarm = participant->swarm;
    if (!is_up(participant))
        return;
    if (joined.error) {
        run_fail(swarm->run, "peer %u cannot join: %s", peer_number(participant), joined.error);
    } else if (peer_number(participant) < swarm->params->num_servers) {
        start_server(participant);
    } else if (!participant->is_finished) {
        participant->trainer =
            trainer_create(participant->dht, PREFIX, &swarm->trainer_params, swarm->run->scenario->seed,
                           hash_combine(peer_number(participant), participant->steps), &EVENTS, participant);
        if (swarm->run->phase == PHASE_JOIN)
            trainer_measure(participant->trainer);
        else
            train(participant);
    }
}

// The peer joins through the first server that is alive and reachable.
static void start_participant(void *state, uint32_t peer)
{
    struct swarm *swarm = state;
    struct participant *participant = &swarm->participants[peer];
    struct dht_options options = dht_default_options();
    options.client = peer >= swarm->params->num_servers;
    struct world *world = run_peer_start(swarm->run, peer, !options.client);
    if (!world)
        return;
    uint32_t bootstrap_peer = 0, servers = (uint32_t)swarm->params->num_servers;
    while (bootstrap_peer < servers && (bootstrap_peer == peer || !run_peer_is_alive(swarm->run, bootstrap_peer) ||
                                        !run_peer_is_reachable(swarm->run, bootstrap_peer)))
        bootstrap_peer++;
    struct peer_id id =
        bootstrap_peer < servers ? run_peer_introduce(swarm->run, peer, bootstrap_peer) : (struct peer_id){0};
    participant->dht = dht_create(world, &options);
    run_peer_join(swarm->run, peer, participant->dht, &id, bootstrap_peer < servers, on_joined, participant);
}

// The first server joins alone, because the others need it. Trainers wait until every expert is declared.
static bool may_start_next(const struct swarm *swarm)
{
    uint32_t joining = swarm->started - MIN(swarm->ready, swarm->started);
    bool waits_for_all = swarm->started == 1 || swarm->started == swarm->params->num_servers;
    return swarm->started < swarm->run->scenario->peer_count &&
           joining < (waits_for_all ? 1 : swarm->params->join_concurrency);
}

static void start_next(struct task *task)
{
    struct swarm *swarm = CONTAINER_OF(task, struct swarm, start_next);
    struct run *run = swarm->run;
    const struct mixture_params *params = swarm->params;
    if (!run_is_rank_zero(run) || run->phase != PHASE_JOIN)
        return;
    while (!run->finished && may_start_next(swarm)) {
        uint32_t peer = swarm->started++;
        run_send_to_host_of(run, peer, json_pack("{s:I}", "start", (json_int_t)peer));
    }
    if (run->finished || swarm->ready < run->scenario->peer_count)
        return;
    run_begin_phase(run, PHASE_TRAIN, params->num_trainers * params->trainer.num_steps * params->trainer.batch_size,
                    "samples");
    run_send_to_all(run, json_pack("{s:b}", "train", true));
    finish_if_all_have(swarm);
}

static void on_message(void *state, const json_t *message)
{
    struct swarm *swarm = state;
    struct run *run = swarm->run;
    uint32_t peer;
    if (message_get_peer(run, message, "start", &peer)) {
        start_participant(swarm, peer);
    } else if (json_object_get(message, "ready")) {
        swarm->ready++;
        run_advance(run, 1);
        run_after_pause(run, &swarm->start_next, 0);
    } else if (json_object_get(message, "finished")) {
        swarm->finished++;
        finish_if_all_have(swarm);
    } else {
        for (peer = 0; peer < run->scenario->peer_count; peer++)
            if (swarm->participants[peer].is_waiting && is_up(&swarm->participants[peer]))
                train(&swarm->participants[peer]);
    }
}

static void name_experts(struct swarm *swarm)
{
    const struct expert_grid *grid = &swarm->params->trainer.grid;
    size_t cells = grid_cells(grid);
    swarm->uids = ARENA_ARRAY(&swarm->arena, const char *, cells);
    for (size_t cell = 0; cell < cells; cell++) {
        const char *uid = PREFIX;
        for (size_t axis = 0, stride = cells; axis < grid->axes; axis++) {
            stride /= grid->sizes[axis];
            uid = arena_print(&swarm->arena, "%s.%zu", uid, cell / stride % grid->sizes[axis]);
        }
        swarm->uids[cell] = uid;
    }
}

static void *begin(struct run *run)
{
    struct swarm *swarm = NEW(struct swarm);
    const struct mixture_params *params = run->scenario->params;
    *swarm = (struct swarm){run, params, params->trainer, NEW_ARRAY(struct participant, run->scenario->peer_count),
                            .start_next.run = start_next};
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        swarm->participants[peer].swarm = swarm;
    swarm->trainer_params.takes_shadows = run->env->shadow_payloads;
    if (run->env->shadow_payloads)
        run_note(run, "the tensors are shadows, so the loss is that of a stand-in with a hidden size of %d",
                 SHADOW_PROBES);
    name_experts(swarm);
    run_after_pause(run, &swarm->start_next, 0);
    run_begin_phase(run, PHASE_JOIN, run->scenario->peer_count, "peers");
    return swarm;
}

static void peer_lost(void *state, uint32_t peer, bool permanent)
{
    struct swarm *swarm = state;
    mark_ready(&swarm->participants[peer]);
    if (permanent && peer >= swarm->params->num_servers)
        mark_finished(&swarm->participants[peer]);
}

static void add_to_totals(struct swarm *swarm, const struct trainer *trainer)
{
    struct trainer_stats stats = trainer_stats(trainer), *totals = &swarm->totals;
    totals->initial_loss += isnan(stats.initial_loss) ? 0 : stats.initial_loss;
    totals->final_loss += isnan(stats.final_loss) ? 0 : stats.final_loss;
    swarm->initial_losses += !isnan(stats.initial_loss);
    swarm->final_losses += !isnan(stats.final_loss);
    totals->steps += stats.steps;
    totals->failed_steps += stats.failed_steps;
    totals->counts.calls += stats.counts.calls;
    totals->counts.failed_calls += stats.counts.failed_calls;
}

static void peer_stopped(void *state, uint32_t peer)
{
    struct participant *participant = &((struct swarm *)state)->participants[peer];
    if (participant->trainer) {
        add_to_totals(state, participant->trainer);
        trainer_free(participant->trainer);
    }
    expert_server_free(participant->server);
    dht_free(participant->dht);
    participant->trainer = NULL;
    participant->server = NULL;
    participant->is_waiting = false;
}

static void add_living_trainers(struct swarm *swarm)
{
    for (uint32_t peer = 0; peer < swarm->run->scenario->peer_count && !swarm->has_added_living; peer++)
        if (swarm->participants[peer].trainer)
            add_to_totals(swarm, swarm->participants[peer].trainer);
    swarm->has_added_living = true;
}

static void merge(void *state, struct stats_merge *merge)
{
    struct swarm *swarm = state;
    struct trainer_stats *totals = &swarm->totals;
    add_living_trainers(swarm);
    uint64_t *counts[] = {&swarm->initial_losses, &swarm->final_losses,  &totals->steps,
                          &totals->failed_steps,  &totals->counts.calls, &totals->counts.failed_calls};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        merge_count(merge, counts[i]);
    merge_sum(merge, &totals->initial_loss);
    merge_sum(merge, &totals->final_loss);
    merge_max(merge, &swarm->train_time_s);
    merge_samples(merge, &swarm->steps_s);
    merge_samples(merge, &swarm->searches_s);
}

static void report(void *state)
{
    struct swarm *swarm = state;
    struct run *run = swarm->run;
    add_living_trainers(swarm);
    const struct trainer_stats *totals = &swarm->totals;
    double train_time_s = swarm->train_time_s;
    if (swarm->initial_losses)
        run_set_metric(run, "initial_loss", totals->initial_loss / (double)swarm->initial_losses);
    if (swarm->final_losses)
        run_set_metric(run, "final_loss", totals->final_loss / (double)swarm->final_losses);
    run_set_metric(run, "train_time_s", train_time_s);
    run_set_metric(run, "samples_per_s",
                   ratio_of((double)(totals->steps * swarm->params->trainer.batch_size), train_time_s));
    run_set_metric(run, "steps", (double)totals->steps);
    run_set_metric(run, "failed_steps", (double)totals->failed_steps);
    run_set_metric(run, "expert_failure_rate",
                   ratio_of((double)totals->counts.failed_calls, (double)totals->counts.calls));
    run_set_latencies(run, "step", &swarm->steps_s);
    run_set_latencies(run, "beam_search", &swarm->searches_s);
}

static void end(void *state)
{
    struct swarm *swarm = state;
    scheduler_cancel(&swarm->run->env->thread_context->scheduler, &swarm->start_next);
    samples_free(&swarm->steps_s);
    samples_free(&swarm->searches_s);
    arena_free(&swarm->arena);
    free(swarm->participants);
    free(swarm);
}

static bool prepare(void *untyped, uint32_t *peer_count, const char **faulty_key, struct error *error)
{
    struct mixture_params *params = untyped;
    *peer_count = (uint32_t)(params->num_servers + params->num_trainers);
    if (!trainer_params_prepare(&params->trainer, faulty_key, error))
        return false;
    *faulty_key = "num_servers";
    return params->num_servers <= grid_cells(&params->trainer.grid) ||
           FAIL(error, "the grid %s has %zu experts, so some of %u servers would have none; raise grid_size",
                params->trainer.grid_size, grid_cells(&params->trainer.grid), (unsigned)params->num_servers);
}

static struct requirements requirements(const void *untyped)
{
    const struct mixture_params *params = untyped;
    const struct trainer_params *trainer = &params->trainer;
    struct expert_spec spec = {EXPERT_FFN, trainer->hid_dim};
    double rows = (double)(trainer->batch_size * trainer->k_best) * (double)params->num_trainers;
    return (struct requirements){
        .state_bytes = BYTES_PER_PEER * (double)(params->num_servers + params->num_trainers),
        .tensor_bytes = 3 * (double)grid_cells(&trainer->grid) * (double)expert_parameter_bytes(&spec) +
                        32 * rows * (double)trainer->hid_dim,
        .flops = 4 * rows * (double)trainer->num_steps * expert_cost(&spec, FORWARD, 1, 1).flops,
        .prefers_bytes = true,
        .to_shorten = "--num_steps 100 shortens it"};
}

static bool is_fault_exempt(const void *params, uint32_t peer)
{
    return peer >= ((const struct mixture_params *)params)->num_servers;
}

const struct workload MIXTURE_WORKLOAD = {
    .name = "mixture",
    .phases = "join|train",
    .params = PARAMS,
    .params_size = sizeof(struct mixture_params),
    .metrics = METRICS,
    .needs_device = true,
    .prepare = prepare,
    .requirements = requirements,
    .is_fault_exempt = is_fault_exempt,
    .begin = begin,
    .peer_lost = peer_lost,
    .peer_stopped = peer_stopped,
    .peer_back = start_participant,
    .on_message = on_message,
    .merge = merge,
    .report = report,
    .end = end,
};
