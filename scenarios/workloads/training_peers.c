// Drives the peers of the training workload. Each joins the DHT, and then takes local steps under its outer optimizer.
// Rank 0 counts the peers of all processes that the run still waits for.
#include "scenarios/runner/activity.h"
#include "scenarios/runner/ledger.h"
#include "scenarios/workloads/admission.h"
#include "scenarios/workloads/training_model.h"
#include "scenarios/workloads/training_stats.h"

#include <stdlib.h>

#define PHASE_TRAIN 1
// A dimension has 32 bits, so more ballast is split into several tensors.
#define BALLAST_TENSOR_MAX ((uint64_t)1 << 31)
// Ballast changes in one value of so many, or a joiner would hold all of it already.
#define BALLAST_STRIDE 1024

struct worker {
    struct swarm *swarm;
    struct dht *dht;
    struct diloco *diloco; // NULL until the peer has joined
    struct learner *learner;
    struct block *ballast; // NULL if it is a shadow, or there is none
    struct random random;
    struct task pause; // the delay before it starts, and later each local step
    int64_t working_since_ns;
    double loss;
    bool is_awaited, is_working, is_busy; // is_busy during an operation of its outer optimizer
};

struct swarm {
    struct run *run;
    const struct training_params *params;
    struct diloco_options options;
    struct worker *workers; // one for each peer, including the root
    struct training_task task;
    struct training_stats stats;
    struct admission admission;
    uint32_t awaited, finished; // counted on rank 0 only
    uint64_t step_limit;
    double reference_compute_s;
    bool is_settled;
    struct task deadline;
};

static uint32_t peer_number(const struct worker *worker)
{
    return (uint32_t)(worker - worker->swarm->workers);
}

static bool is_up(const struct worker *worker)
{
    return run_peer_is_up(worker->swarm->run, peer_number(worker)) && !worker->swarm->run->finished;
}

static void set_awaited(struct worker *worker, bool is_awaited)
{
    if (is_awaited != worker->is_awaited)
        run_send_to_rank_zero(worker->swarm->run, json_pack("{s:b}", "awaited", worker->is_awaited = is_awaited));
}

static void stop_working(struct worker *worker)
{
    struct run *run = worker->swarm->run;
    struct training_stats *stats = &worker->swarm->stats;
    scheduler_cancel(&run->env->thread_context->scheduler, &worker->pause);
    if (worker->is_working) {
        stats->working_s += to_seconds(run_now_ns(run) - worker->working_since_ns);
        stats->total_s = to_seconds(run_now_ns(run) - run->phase_started_ns);
    }
    worker->is_working = false;
    ledger_set_working(run->ledger, peer_number(worker), false);
    set_awaited(worker, false);
}

static void measure_loss(struct worker *worker)
{
    struct swarm *swarm = worker->swarm;
    uint64_t run_steps = diloco_status(worker->diloco).progress.run_steps;
    bool is_drawn = training_stats_wants_loss(&swarm->stats, run_steps);
    if (is_drawn || run_steps >= swarm->step_limit)
        worker->loss = learner_loss(worker->learner, &swarm->task);
    if (is_drawn)
        training_stats_add_loss(&swarm->stats, run_steps, worker->loss);
}

static void record_state(struct worker *worker, uint64_t sync_id)
{
    uint64_t hash = 0;
    size_t count;
    const struct part *parts = diloco_state_parts(worker->diloco, &count);
    for (const struct part *part = parts; part < parts + count; part++)
        if (!part->shadow && part->first == 0)
            hash = hash_bytes(hash, span_of(part_values(part), MIN(part->count, TASK_PARAMETERS) * sizeof(float)));
    struct diloco_status status = diloco_status(worker->diloco);
    training_stats_add_state(&worker->swarm->stats, peer_number(worker), &status.progress, hash, sync_id);
}

static void proceed(struct worker *worker);

static void on_done(void *context, const struct diloco_report *report)
{
    struct worker *worker = context;
    struct swarm *swarm = worker->swarm;
    if (!is_up(worker))
        return;
    if (report->outcome == DILOCO_BROKEN) {
        run_fail(swarm->run, "on peer %u, %s", peer_number(worker), report->cause);
        return;
    }
    worker->is_busy = false;
    training_stats_add(&swarm->stats, peer_number(worker), report);
    run_advance(swarm->run, 0);
    if (report->outcome == DILOCO_SYNCED || report->outcome == DILOCO_DOWNLOADED)
        record_state(worker, report->outcome == DILOCO_SYNCED ? report->sync_id : 0);
    if (report->outcome != DILOCO_NOTHING)
        measure_loss(worker);
    proceed(worker);
}

static void change_ballast(struct worker *worker)
{
    float *values = (float *)(void *)worker->ballast->data;
    for (size_t i = 0; i < training_ballast_count(worker->swarm->params); i += BALLAST_STRIDE)
        values[i] -= (float)(1e-3 * random_fraction(&worker->random));
}

static void on_computed(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, pause);
    struct swarm *swarm = worker->swarm;
    if (!is_up(worker))
        return;
    learner_step(worker->learner, &swarm->task, diloco_status(worker->diloco).progress.run_steps,
                 swarm->options.takes_adam ? 0 : swarm->params->learning_rate);
    if (worker->ballast && diloco_steps_until_due(worker->diloco) <= 1)
        change_ballast(worker);
    swarm->stats.steps++;
    swarm->stats.compute_s += ledger_end_compute(swarm->run->ledger, peer_number(worker), swarm->reference_compute_s);
    run_advance(swarm->run, 1);
    worker->is_busy = diloco_advance(worker->diloco, 1, on_done, worker);
    if (worker->is_busy)
        run_add_activity(swarm->run, peer_number(worker), ACTIVITY_COMPUTE, 0);
    else
        proceed(worker);
}

static void proceed(struct worker *worker)
{
    struct swarm *swarm = worker->swarm;
    const struct averaging_params *params = &swarm->params->averaging;
    if (diloco_status(worker->diloco).progress.run_steps < swarm->step_limit) {
        double own_s = topology_group_of(&swarm->run->scenario->topology, peer_number(worker))->compute_time_s;
        double jitter_s = (2 * random_fraction(&worker->random) - 1) * params->compute_jitter_s;
        worker->pause.run = on_computed;
        ledger_begin_compute(swarm->run->ledger, peer_number(worker), &worker->pause,
                             MAX((isnan(own_s) ? params->compute_time_s : own_s) + jitter_s, 0));
    } else if (!(worker->is_busy = diloco_finish_sync(worker->diloco, on_done, worker))) {
        measure_loss(worker);
        samples_add(&swarm->stats.final_losses, worker->loss);
        stop_working(worker);
        run_send_to_rank_zero(swarm->run, json_pack("{s:b}", "finished", true));
    }
}

static void start_working(struct worker *worker, enum peer_activity before)
{
    run_add_activity(worker->swarm->run, peer_number(worker), before, 0);
    worker->is_working = worker->is_busy = true;
    ledger_set_working(worker->swarm->run->ledger, peer_number(worker), true);
    worker->working_since_ns = run_now_ns(worker->swarm->run);
    measure_loss(worker);
    diloco_start(worker->diloco, on_done, worker);
}

static void on_spawned(struct task *task)
{
    start_working(CONTAINER_OF(task, struct worker, pause), ACTIVITY_IDLE);
}

// Each fragment has an equal share of the ballast, and of the small model. The caller frees the list.
static struct model_tensor *list_tensors(const struct worker *worker, size_t *count)
{
    ARRAY(struct model_tensor) tensors = {0};
    uint64_t ballast = training_ballast_count(worker->swarm->params), fragments = worker->swarm->options.fragment_count;
    for (unsigned i = 0; i < fragments; i++) {
        for (uint64_t first = i * ballast / fragments, end = (i + 1) * ballast / fragments; first < end;
             first += BALLAST_TENSOR_MAX)
            *ARRAY_APPEND(tensors) =
                (struct model_tensor){{.rank = 1, .shape = {(uint32_t)MIN(end - first, BALLAST_TENSOR_MAX)}},
                                      {worker->ballast ? worker->ballast->data + first * sizeof(float) : NULL},
                                      i,
                                      .is_shadow = !worker->ballast};
        uint64_t first = i * (uint64_t)TASK_PARAMETERS / fragments,
                 end = (i + 1) * (uint64_t)TASK_PARAMETERS / fragments;
        *ARRAY_APPEND(tensors) = (struct model_tensor){
            {.rank = 1, .shape = {(uint32_t)(end - first)}}, {worker->learner->parameters + first}, i};
    }
    *count = tensors.count;
    return tensors.items;
}

static bool create_optimizer(struct worker *worker, struct error *error)
{
    struct swarm *swarm = worker->swarm;
    size_t count, ballast_bytes = training_ballast_count(swarm->params) * sizeof(float);
    if (ballast_bytes && !swarm->run->env->shadow_payloads && !(worker->ballast = block_try_map(ballast_bytes)))
        return FAIL(error, "there is no memory for the model");
    worker->learner = NEW(struct learner);
    learner_init(worker->learner, &swarm->task, peer_number(worker));
    worker->loss = swarm->stats.initial_loss;
    struct diloco_options options = swarm->options;
    options.averager.mode = dht_status(worker->dht).client ? MODE_CLIENT : MODE_NODE;
    options.averager.bandwidth =
        topology_group_of(&swarm->run->scenario->topology, peer_number(worker))->stated_bits_per_s;
    struct model_tensor *tensors = list_tensors(worker, &count);
    worker->diloco = diloco_create(worker->dht, &options, tensors, count, error);
    free(tensors);
    if (worker->diloco)
        swarm->stats.message_bytes = diloco_status(worker->diloco).message_bytes;
    return worker->diloco != NULL;
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct worker *worker = context;
    struct run *run = worker->swarm->run;
    bool is_root = peer_number(worker) + 1 == run->scenario->peer_count;
    struct error error;
    if (!is_up(worker))
        return;
    admission_end_joining(&worker->swarm->admission, peer_number(worker));
    if (joined.error) {
        run_warn(run, "peer %u cannot join: %s", peer_number(worker), joined.error);
        run_peer_stop(run, peer_number(worker));
        training_peer_lost(worker->swarm, peer_number(worker), true);
    } else if (!is_root && !create_optimizer(worker, &error)) {
        run_fail(run, "on peer %u, %s", peer_number(worker), error.message);
    } else if (!is_root && run->phase == PHASE_TRAIN) {
        start_working(worker, ACTIVITY_DOWN);
    }
}

void training_start_peer(void *state, uint32_t peer)
{
    struct swarm *swarm = state;
    struct worker *worker = &swarm->workers[peer];
    struct world *world = run_peer_start(swarm->run, peer, true);
    if (!world)
        return;
    struct peer_id bootstrap;
    struct dht_options options = dht_default_options();
    worker->dht = dht_create(world, &options);
    worker->random = world_random(world, "workload");
    set_awaited(worker, peer + 1 < swarm->run->scenario->peer_count);
    run_peer_join(swarm->run, peer, worker->dht, &bootstrap, admission_find_bootstrap(swarm->run, peer, &bootstrap),
                  on_joined, worker);
}

static void on_deadline(struct task *task)
{
    run_finish(CONTAINER_OF(task, struct swarm, deadline)->run);
}

static void on_all_joined(struct admission *admission)
{
    struct swarm *swarm = CONTAINER_OF(admission, struct swarm, admission);
    const struct averaging_params *params = &swarm->params->averaging;
    bool is_timed = !isnan(params->duration_s);
    run_send_to_all(swarm->run, json_pack("{s:b}", "work", true));
    run_begin_phase(swarm->run, PHASE_TRAIN, is_timed ? 0 : params->num_peers * swarm->step_limit, "steps");
    if (is_timed)
        scheduler_after(&swarm->run->env->thread_context->scheduler, &swarm->deadline, to_ns(params->duration_s));
}

void training_on_message(void *state, const json_t *message)
{
    struct swarm *swarm = state;
    const json_t *awaited = json_object_get(message, "awaited");
    if (admission_on_message(&swarm->admission, message))
        return;
    if (awaited) {
        swarm->awaited = json_is_true(awaited) ? swarm->awaited + 1 : swarm->awaited - 1;
    } else if (json_object_get(message, "work")) {
        for (struct worker *each = swarm->workers; each < swarm->workers + swarm->params->averaging.num_peers; each++) {
            each->pause.run = on_spawned;
            if (each->diloco && is_up(each))
                run_after_pause(swarm->run, &each->pause, peer_number(each) * swarm->params->averaging.spawn_dtime_s);
        }
    } else {
        // A peer that is temporarily down keeps the run going only while no other peer has finished.
        swarm->finished += json_object_get(message, "finished") != NULL;
        if (swarm->awaited == 0 && swarm->run->phase == PHASE_TRAIN &&
            (swarm->finished || json_is_true(json_object_get(message, "lost_for_good"))))
            run_finish(swarm->run);
    }
}

void *training_begin(struct run *run)
{
    const struct training_params *params = run->scenario->params;
    struct swarm *swarm = NEW(struct swarm);
    *swarm = (struct swarm){run,
                            params,
                            training_options(params),
                            NEW_ARRAY(struct worker, run->scenario->peer_count),
                            .stats.run = run,
                            .step_limit = isnan(params->averaging.duration_s)
                                              ? params->averaging.num_rounds * params->sync_every
                                              : UINT64_MAX,
                            .deadline.run = on_deadline};
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        swarm->workers[peer].swarm = swarm;
    swarm->reference_compute_s = ledger_reference_compute_s(run->scenario, params->averaging.compute_time_s);
    swarm->options.averager.acts_as_stock = run->scenario->stock;
    training_task_init(&swarm->task, run->scenario->seed, params->averaging.num_peers);
    struct learner *untrained = NEW(struct learner);
    learner_init(untrained, &swarm->task, 0);
    swarm->stats.initial_loss = learner_loss(untrained, &swarm->task);
    free(untrained);
    admission_begin(&swarm->admission, run, on_all_joined);
    return swarm;
}

void training_peer_lost(void *state, uint32_t peer, bool permanent)
{
    struct swarm *swarm = state;
    struct worker *worker = &swarm->workers[peer];
    admission_end_joining(&swarm->admission, peer);
    if (!permanent && run_peer_is_up(swarm->run, peer))
        return;
    if (worker->is_working) {
        run_add_activity(swarm->run, peer, worker->is_busy ? ACTIVITY_FAILED : ACTIVITY_COMPUTE, 0);
        ledger_lose_step(swarm->run->ledger, peer);
        ledger_settle_compute(swarm->run->ledger, peer, false);
    }
    stop_working(worker);
    run_send_to_rank_zero(swarm->run, json_pack("{s:b}", "lost_for_good", permanent));
}

void training_peer_stopped(void *state, uint32_t peer)
{
    struct worker *worker = &((struct swarm *)state)->workers[peer];
    stop_working(worker);
    diloco_free(worker->diloco);
    dht_free(worker->dht);
    block_release(worker->ballast);
    free(worker->learner);
    *worker = (struct worker){state};
}

// Brings the statistics of this process's peers up to date. A job may be writing the model of a peer that is still
// working, so the curve's last point stands for that.
static void settle(struct swarm *swarm)
{
    for (uint32_t peer = 0; !swarm->is_settled && peer < swarm->params->averaging.num_peers; peer++) {
        struct worker *worker = &swarm->workers[peer];
        const json_t *points = json_object_get(swarm->run->rates, LOSS_SERIES);
        const json_t *latest = json_array_get(json_array_get(points, json_array_size(points) - 1), 1);
        if (worker->is_working && latest)
            samples_add(&swarm->stats.final_losses, json_number_value(latest));
        stop_working(worker);
    }
    swarm->is_settled = true;
}

void training_merge(void *state, struct stats_merge *merge)
{
    settle(state);
    training_stats_merge(&((struct swarm *)state)->stats, merge);
}

void training_report(void *state)
{
    struct swarm *swarm = state;
    settle(swarm);
    if (run_is_rank_zero(swarm->run))
        training_stats_report(&swarm->stats);
}

void training_end(void *state)
{
    struct swarm *swarm = state;
    scheduler_cancel(&swarm->run->env->thread_context->scheduler, &swarm->deadline);
    admission_free(&swarm->admission);
    training_stats_free(&swarm->stats);
    free(swarm->workers);
    free(swarm);
}
