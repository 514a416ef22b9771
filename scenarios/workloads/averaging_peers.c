// Drives the peers of the averaging workload. Each peer joins the DHT, then alternates between computing and averaging.
// Rank 0 counts the peers of all processes that the run still waits for.
#include "net/wire/pack.h"
#include "scenarios/runner/ledger.h"
#include "scenarios/workloads/admission.h"
#include "scenarios/workloads/averaging_bundling.h"
#include "scenarios/workloads/averaging_downloads.h"

#include <stdlib.h>

#define PREFIX "benchmark"
// In a grid, fast peers get ahead of slow ones until they meet them in a group.
#define ROUNDS_AHEAD_MAX 4

struct worker {
    struct swarm *swarm;
    struct dht *dht;
    struct averager *averager; // NULL until the peer has joined
    struct random random;
    struct task pause;               // the delay before it starts, and later its local computation
    struct value_sample values;      // a sample of its values between steps
    uint64_t turns, reported_rounds; // a turn is a step, or a round that the peer skipped
    int64_t working_since_ns;
    bool is_awaited;   // the run waits for it
    bool is_lingering; // searches without a group have used up its turns; it goes on only while others are awaited
    bool is_working, is_busy; // is_busy while the averager steps or downloads
    bool is_client, is_downloading, has_computed, has_had_group;
    bool is_out_of_sync; // it does not know when the others will average next
};

struct swarm {
    struct run *run;
    const struct averaging_params *params;
    struct worker *workers; // one for each peer, including the root
    struct model model;
    struct averaging_stats stats;
    struct download_watch downloads;
    uint32_t awaited, lingering, finished; // counted on rank 0 only
    uint64_t round_limit;
    uint64_t rounds_begun; // the highest count that any process reported at its deadline
    double longest_compute_s, reference_compute_s;
    double max_error;
    bool is_ending; // no peer is awaited any more
    bool is_settled;
    struct admission admission;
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

static const struct host_group *host_group_of(const struct worker *worker)
{
    return topology_group_of(&worker->swarm->run->scenario->topology, peer_number(worker));
}

static void record_activity(struct worker *worker, enum peer_activity activity)
{
    run_add_activity(worker->swarm->run, peer_number(worker), activity, 0);
}

static void set_awaited(struct worker *worker, bool is_awaited)
{
    if (is_awaited == worker->is_awaited)
        return;
    worker->is_awaited = is_awaited;
    run_send_to_rank_zero(worker->swarm->run, json_pack("{s:b}", "awaited", is_awaited));
}

static void set_lingering(struct worker *worker, bool is_lingering)
{
    if (is_lingering == worker->is_lingering)
        return;
    worker->is_lingering = is_lingering;
    run_send_to_rank_zero(worker->swarm->run, json_pack("{s:b}", "lingers", is_lingering));
}

static void stop_working(struct worker *worker)
{
    struct swarm *swarm = worker->swarm;
    scheduler_cancel(&swarm->run->env->thread_context->scheduler, &worker->pause);
    if (worker->is_working)
        swarm->stats.working_s += to_seconds(run_now_ns(swarm->run) - worker->working_since_ns);
    worker->is_working = false;
    ledger_set_working(swarm->run->ledger, peer_number(worker), false);
    set_awaited(worker, false);
    set_lingering(worker, false);
}

static void finish_work(struct worker *worker)
{
    stop_working(worker);
    run_send_to_rank_zero(worker->swarm->run, json_pack("{s:b}", "finished", true));
}

// The others may still need this peer for their rounds, however often it has searched in vain.
static void linger(struct worker *worker)
{
    set_lingering(worker, true);
    set_awaited(worker, false);
    run_send_to_rank_zero(worker->swarm->run, json_pack("{s:b}", "finished", true));
}

static void report_values_until(struct worker *worker, uint64_t end_round)
{
    stats_add_values(&worker->swarm->stats, &worker->values, worker->reported_rounds, end_round);
    worker->reported_rounds = MAX(worker->reported_rounds, end_round);
}

static double compute_time_of(const struct swarm *swarm, uint32_t peer)
{
    double own_s = topology_group_of(&swarm->run->scenario->topology, peer)->compute_time_s;
    return isnan(own_s) ? swarm->params->compute_time_s : own_s;
}

static void note_revision(struct worker *worker)
{
    if (!worker->is_client)
        download_watch_note_revision(&worker->swarm->downloads, peer_number(worker),
                                     averager_status(worker->averager).revision);
}

static void proceed(struct worker *worker);
static void download(struct worker *worker);

static void on_computed(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, pause);
    worker->has_computed = true;
    worker->swarm->stats.compute_s +=
        ledger_end_compute(worker->swarm->run->ledger, peer_number(worker), worker->swarm->reference_compute_s);
    if (!worker->is_busy)
        record_activity(worker, ACTIVITY_COMPUTE);
    proceed(worker);
}

static void compute(struct worker *worker)
{
    struct swarm *swarm = worker->swarm;
    double jitter_s = (2 * random_fraction(&worker->random) - 1) * swarm->params->compute_jitter_s;
    worker->pause.run = on_computed;
    ledger_begin_compute(swarm->run->ledger, peer_number(worker), &worker->pause,
                         MAX(compute_time_of(swarm, peer_number(worker)) + jitter_s, 0));
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct worker *worker = context;
    struct swarm *swarm = worker->swarm;
    if (!is_up(worker))
        return;
    stats_add_traffic(&swarm->stats, peer_number(worker), report, averager_status(worker->averager).encoded_bytes);
    if (host_group_of(worker)->auxiliary) {
        worker->is_busy = false;
        worker->turns++;
        proceed(worker);
        return;
    }
    struct value_sample after = model_sample(&swarm->model, peer_number(worker), worker->averager);
    struct error error;
    stats_add_step(&swarm->stats, peer_number(worker), report, averager_round(worker->averager),
                   !worker->has_had_group);
    worker->has_had_group |= report->member_count > 0;
    note_revision(worker);
    run_advance(swarm->run, 1);
    if (!model_check_step(&swarm->model, &worker->values, &after, report, &error)) {
        run_fail(swarm->run, "on peer %u, %s", peer_number(worker), error.message);
        return;
    }
    outcomes_add(&swarm->stats.outcomes, &swarm->run->peers[peer_number(worker)].world->self, report,
                 outcome_needs_digest(report) ? model_digest(&swarm->model, worker->averager) : 0);
    if (report->member_count)
        report_values_until(worker, averager_round(worker->averager) - 1);
    worker->values = after;
    report_values_until(worker, averager_round(worker->averager));
    worker->is_busy = false;
    worker->turns++;
    // A peer that is out of sync only follows. It stays so for one step only, or there might be no leader at all.
    worker->is_out_of_sync = report->member_count == 0 && !worker->is_out_of_sync && swarm->longest_compute_s > 0;
    if (report->must_download)
        download(worker);
    else
        proceed(worker);
}

// How much earlier than the last of the others this peer may begin its search. For a peer that is out of sync, that is
// a whole round of theirs.
static double head_start_s(const struct worker *worker)
{
    const struct swarm *swarm = worker->swarm;
    const struct averaging_params *params = swarm->params;
    if (worker->is_out_of_sync || host_group_of(worker)->auxiliary)
        return swarm->longest_compute_s + params->compute_jitter_s + params->round_timeout_s;
    double later_peers = worker->turns ? 0 : (double)(params->num_peers - 1 - peer_number(worker));
    double gain_s =
        swarm->longest_compute_s - compute_time_of(swarm, peer_number(worker)) + 2 * params->compute_jitter_s;
    return gain_s * (double)MIN(worker->turns + 1, ROUNDS_AHEAD_MAX) + later_peers * params->spawn_dtime_s;
}

static void step(struct worker *worker)
{
    const struct swarm *swarm = worker->swarm;
    const struct averaging_params *params = swarm->params;
    struct buffer value_sample = {0};
    worker->values.turn = (uint32_t)worker->turns;
    pack_binary(&value_sample, span_of(&worker->values, sizeof worker->values));
    worker->is_busy = true;
    worker->has_computed = false;
    // Its wait for the others' next step is deliberate, also if they have all finished.
    if (worker->is_out_of_sync)
        run_allow_pause(swarm->run, head_start_s(worker));
    averager_step(worker->averager,
                  &(struct step_request){.weight = 1,
                                         .user_data = buffer_span(&value_sample),
                                         .timeout_ns = to_ns(params->round_timeout_s + head_start_s(worker)),
                                         .only_follows = worker->is_out_of_sync,
                                         .done = on_stepped,
                                         .context = worker});
    buffer_free(&value_sample);
    if (params->overlap && !host_group_of(worker)->auxiliary &&
        averager_round(worker->averager) + 1 < swarm->round_limit)
        compute(worker);
}

static void proceed(struct worker *worker)
{
    struct swarm *swarm = worker->swarm;
    if (!is_up(worker) || worker->is_busy || task_is_scheduled(&worker->pause))
        return;
    // An auxiliary peer serves for as long as the run lasts, and the run does not wait for it.
    if (host_group_of(worker)->auxiliary) {
        step(worker);
        return;
    }
    if (averager_round(worker->averager) >= swarm->round_limit || swarm->is_ending)
        finish_work(worker);
    else if (worker->turns >= swarm->round_limit && !worker->is_lingering)
        linger(worker);
    if (!is_up(worker) || !worker->is_working)
        return;
    if (!worker->has_computed && !worker->is_out_of_sync) {
        compute(worker);
    } else if (random_fraction(&worker->random) >= swarm->params->sit_out_probability) {
        step(worker);
    } else {
        averager_skip_round(worker->averager);
        worker->turns++;
        worker->is_out_of_sync = true;
        worker->pause.run = on_computed;
        run_after_pause(swarm->run, &worker->pause, 0);
    }
}

static void start_working(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, pause);
    record_activity(worker, ACTIVITY_IDLE);
    worker->is_working = !host_group_of(worker)->auxiliary;
    ledger_set_working(worker->swarm->run->ledger, peer_number(worker), worker->is_working);
    worker->working_since_ns = run_now_ns(worker->swarm->run);
    proceed(worker);
}

static void on_downloaded(void *context, const struct download_report *report)
{
    const char *error = report->error;
    struct worker *worker = context;
    struct swarm *swarm = worker->swarm;
    if (!is_up(worker))
        return;
    download_watch_end(&swarm->downloads, peer_number(worker), report);
    note_revision(worker);
    record_activity(worker, error ? ACTIVITY_FAILED : ACTIVITY_DOWNLOAD);
    if (!error)
        ledger_settle_compute(swarm->run->ledger, peer_number(worker), false);
    run_advance(swarm->run, 0);
    worker->values = model_sample(&swarm->model, peer_number(worker), worker->averager);
    worker->reported_rounds = MAX(worker->reported_rounds, averager_round(worker->averager));
    worker->is_busy = worker->is_downloading = false;
    worker->is_out_of_sync = !error;
    proceed(worker);
}

static void download(struct worker *worker)
{
    worker->is_busy = worker->is_downloading = true;
    download_watch_begin(&worker->swarm->downloads, peer_number(worker));
    averager_download(worker->averager, &(struct download_request){on_downloaded, worker});
}

static void catch_up(struct worker *worker)
{
    record_activity(worker, ACTIVITY_DOWN);
    if (host_group_of(worker)->auxiliary) {
        proceed(worker);
        return;
    }
    worker->is_working = true;
    ledger_set_working(worker->swarm->run->ledger, peer_number(worker), true);
    worker->working_since_ns = run_now_ns(worker->swarm->run);
    download(worker);
}

static bool start_averager(struct worker *worker)
{
    const struct averaging_params *params = worker->swarm->params;
    char bits[GROUP_BITS_MAX + 1];
    averaging_initial_bits(params, peer_number(worker), bits);
    struct averager_options options = averager_default_options(PREFIX);
    options.target_group_size = params->target_group_size;
    options.initial_group_bits = bits;
    options.tags_rounds = params->tag_rounds;
    options.acts_as_stock = worker->swarm->run->scenario->stock;
    worker->is_client = dht_status(worker->dht).client;
    options.has_no_values = host_group_of(worker)->auxiliary;
    options.shares_state = !options.has_no_values;
    options.mode = options.has_no_values ? MODE_AUX : worker->is_client ? MODE_CLIENT : MODE_NODE;
    options.bandwidth = host_group_of(worker)->stated_bits_per_s;
    averaging_set_options(&options, params);
    options.bundling = averaging_bundling(worker->swarm->run, options.codec);
    worker->averager = model_start_averager(&worker->swarm->model, peer_number(worker), worker->dht, &options);
    if (worker->averager)
        worker->values = model_sample(&worker->swarm->model, peer_number(worker), worker->averager);
    return worker->averager != NULL;
}

static void on_joined(void *context, struct dht_joined joined)
{
    struct worker *worker = context;
    struct run *run = worker->swarm->run;
    bool is_root = peer_number(worker) == worker->swarm->params->num_peers;
    if (!is_up(worker))
        return;
    admission_end_joining(&worker->swarm->admission, peer_number(worker));
    if (joined.error) {
        run_warn(run, "peer %u cannot join: %s", peer_number(worker), joined.error);
        run_peer_stop(run, peer_number(worker));
        averaging_peer_lost(worker->swarm, peer_number(worker), true);
    } else if (!is_root && !start_averager(worker)) {
        run_fail(run, "there is no memory for the tensors of peer %u", peer_number(worker));
    } else if (!is_root && run->phase == PHASE_AVERAGE) {
        catch_up(worker);
    }
}

void averaging_start_peer(void *state, uint32_t peer)
{
    struct swarm *swarm = state;
    struct worker *worker = &swarm->workers[peer];
    struct world *world = run_peer_start(swarm->run, peer, true);
    if (!world)
        return;
    struct peer_id bootstrap;
    size_t bootstrap_count = admission_find_bootstrap(swarm->run, peer, &bootstrap);
    struct dht_options options = dht_default_options();
    worker->dht = dht_create(world, &options);
    worker->random = world_random(world, "workload");
    set_awaited(worker, peer < swarm->params->num_peers && !host_group_of(worker)->auxiliary);
    run_peer_join(swarm->run, peer, worker->dht, &bootstrap, bootstrap_count, on_joined, worker);
}

// When `duration` is over, the rounds that any peer has begun are completed, and no further one starts.
static void on_deadline(struct task *task)
{
    struct swarm *swarm = CONTAINER_OF(task, struct swarm, deadline);
    uint64_t begun = 0;
    for (struct worker *each = swarm->workers; each < swarm->workers + swarm->params->num_peers; each++)
        if (each->is_working)
            begun = MAX(begun, averager_round(each->averager) + 1);
    swarm->round_limit = swarm->rounds_begun;
    run_send_to_all(swarm->run, json_pack("{s:I}", "rounds_begun", (json_int_t)begun));
    if (run_is_rank_zero(swarm->run) && swarm->awaited == 0)
        run_finish(swarm->run);
}

static void start_all_working(struct swarm *swarm)
{
    struct run *run = swarm->run;
    const struct averaging_params *params = swarm->params;
    bool is_timed = !isnan(params->duration_s);
    swarm->round_limit = is_timed ? UINT64_MAX : params->num_rounds;
    if (is_timed)
        scheduler_after(&run->env->thread_context->scheduler, &swarm->deadline, to_ns(params->duration_s));
    for (uint32_t peer = 0; peer < params->num_peers; peer++) {
        struct worker *worker = &swarm->workers[peer];
        worker->pause.run = start_working;
        if (worker->averager && is_up(worker))
            run_after_pause(run, &worker->pause, peer * params->spawn_dtime_s);
    }
}

static void on_all_joined(struct admission *admission)
{
    struct swarm *swarm = CONTAINER_OF(admission, struct swarm, admission);
    struct run *run = swarm->run;
    const struct averaging_params *params = swarm->params;
    run_send_to_all(run, json_pack("{s:b}", "work", true));
    run_begin_phase(run, PHASE_AVERAGE, isnan(params->duration_s) ? swarm->model.holder_count * params->num_rounds : 0,
                    "steps");
}

// A lingering peer that is in a group ends its step first, so that the step is counted.
static void dismiss_lingering(struct swarm *swarm)
{
    swarm->is_ending = true;
    for (struct worker *each = swarm->workers; each < swarm->workers + swarm->params->num_peers; each++)
        if (each->is_lingering && !averager_status(each->averager).is_reducing)
            finish_work(each);
}

// A peer that is temporarily down keeps the run going only while no other peer has finished.
static void on_worker_ended(struct swarm *swarm, const json_t *message)
{
    swarm->finished += json_object_get(message, "finished") != NULL;
    if (swarm->awaited > 0 || swarm->run->phase != PHASE_AVERAGE ||
        !(swarm->finished || json_is_true(json_object_get(message, "lost_for_good"))))
        return;
    if (swarm->lingering == 0)
        run_finish(swarm->run);
    else if (!swarm->is_ending)
        run_send_to_all(swarm->run, json_pack("{s:b}", "dismiss", true));
}

void averaging_on_message(void *state, const json_t *message)
{
    struct swarm *swarm = state;
    const json_t *awaited = json_object_get(message, "awaited"), *begun = json_object_get(message, "rounds_begun");
    const json_t *lingers = json_object_get(message, "lingers");
    if (admission_on_message(&swarm->admission, message))
        return;
    if (json_object_get(message, "work")) {
        start_all_working(swarm);
    } else if (awaited) {
        swarm->awaited = json_is_true(awaited) ? swarm->awaited + 1 : swarm->awaited - 1;
    } else if (lingers) {
        swarm->lingering = json_is_true(lingers) ? swarm->lingering + 1 : swarm->lingering - 1;
    } else if (json_object_get(message, "dismiss")) {
        dismiss_lingering(swarm);
    } else if (begun) {
        swarm->rounds_begun = MAX(swarm->rounds_begun, (uint64_t)json_integer_value(begun));
        swarm->round_limit = MAX(swarm->round_limit, swarm->rounds_begun);
    } else {
        on_worker_ended(swarm, message);
    }
}

static void warn_of_stranding(struct run *run, const struct averaging_params *params)
{
    char bits[GROUP_BITS_MAX + 1];
    averaging_initial_bits(params, 0, bits);
    double keys = ldexp(1, (int)strlen(bits));
    if (2 * keys > (double)params->num_peers)
        run_warn(run,
                 "with %zu group bits, %u peers scatter over %.0f keys, and some will find no partner; fewer bits keep "
                 "them together",
                 strlen(bits), (unsigned)params->num_peers, keys);
}

void *averaging_begin(struct run *run)
{
    struct swarm *swarm = NEW(struct swarm);
    *swarm = (struct swarm){run,
                            run->scenario->params,
                            NEW_ARRAY(struct worker, run->scenario->peer_count),
                            .stats.run = run,
                            .max_error = NAN,
                            .deadline.run = on_deadline};
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++) {
        swarm->workers[peer].swarm = swarm;
        swarm->longest_compute_s = MAX(swarm->longest_compute_s, compute_time_of(swarm, peer));
    }
    swarm->reference_compute_s = ledger_reference_compute_s(run->scenario, swarm->params->compute_time_s);
    model_init(&swarm->model, run);
    download_watch_init(&swarm->downloads, &swarm->stats);
    if (run_is_rank_zero(run))
        warn_of_stranding(run, swarm->params);
    admission_begin(&swarm->admission, run, on_all_joined);
    return swarm;
}

void averaging_peer_lost(void *state, uint32_t peer, bool permanent)
{
    struct swarm *swarm = state;
    struct worker *worker = &swarm->workers[peer];
    admission_end_joining(&swarm->admission, peer);
    if (!permanent && run_peer_is_up(swarm->run, peer))
        return;
    if (worker->is_working) {
        record_activity(worker, worker->is_busy ? ACTIVITY_FAILED : ACTIVITY_COMPUTE);
        ledger_lose_step(swarm->run->ledger, peer);
        ledger_settle_compute(swarm->run->ledger, peer, false);
    }
    stop_working(worker);
    run_send_to_rank_zero(swarm->run, json_pack("{s:b}", "lost_for_good", permanent));
}

void averaging_peer_stopped(void *state, uint32_t peer)
{
    struct worker *worker = &((struct swarm *)state)->workers[peer];
    stop_working(worker);
    download_watch_forget(&worker->swarm->downloads, peer);
    model_free_averager(&worker->swarm->model, worker->averager);
    dht_free(worker->dht);
    *worker = (struct worker){state, .turns = worker->turns, .reported_rounds = worker->reported_rounds};
}

// Brings the statistics of this process's peers up to date. Later calls do nothing.
static void settle(struct swarm *swarm)
{
    if (swarm->is_settled)
        return;
    swarm->is_settled = true;
    const struct averager **idle = NEW_ARRAY(const struct averager *, swarm->params->num_peers);
    for (uint32_t peer = 0; peer < swarm->params->num_peers; peer++) {
        struct worker *worker = &swarm->workers[peer];
        stop_working(worker);
        if (!worker->averager || !run_peer_is_alive(swarm->run, peer) || host_group_of(worker)->auxiliary)
            continue;
        report_values_until(worker, swarm->stats.spreads.count);
        bool is_written = worker->is_downloading || averager_status(worker->averager).is_reducing;
        idle[peer] = is_written ? NULL : worker->averager;
    }
    if (swarm->run->status != RUN_INTERRUPTED)
        swarm->max_error = model_max_error(&swarm->model, idle, swarm->params->num_peers);
    free(idle);
    if (isinf(swarm->max_error))
        run_fail(swarm->run, "a peer's tensors end with a NaN or an infinity");
}

void averaging_merge(void *state, struct stats_merge *merge)
{
    struct swarm *swarm = state;
    settle(swarm);
    merge_max(merge, &swarm->max_error);
    stats_merge_ranks(&swarm->stats, merge);
}

void averaging_report(void *state)
{
    struct swarm *swarm = state;
    settle(swarm);
    if (!run_is_rank_zero(swarm->run))
        return;
    run_set_metric(swarm->run, "max_error", swarm->max_error);
    stats_report(&swarm->stats);
}

void averaging_end(void *state)
{
    struct swarm *swarm = state;
    admission_free(&swarm->admission);
    scheduler_cancel(&swarm->run->env->thread_context->scheduler, &swarm->deadline);
    download_watch_free(&swarm->downloads);
    stats_free(&swarm->stats);
    model_free(&swarm->model);
    free(swarm->workers);
    free(swarm);
}
