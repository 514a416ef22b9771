#include "scenarios/runner/ranks.h"

#include "base/json.h"
#include "scenarios/runner/ledger.h"
#include "scenarios/runner/run.h"

#define STATS_TIMEOUT_NS (30 * NS_PER_S)
#define STATS_TIMEOUT_IF_INTERRUPTED_NS (2 * NS_PER_S)

struct stats_merge {
    json_t *values;
    size_t next;
    bool is_receiving; // true on rank 0; false on a rank that sends its values
};

static struct scheduler *scheduler_of(struct run *run)
{
    return &run->env->thread_context->scheduler;
}

void ranks_send(struct run *run, uint32_t rank, json_t *message)
{
    if (run_env_is_spread(run->env))
        run->env->ops->send_message(run->env, rank, message);
    json_decref(message);
}

static void send_to_workload(struct run *run, uint32_t rank, json_t *message)
{
    if (rank != run->env->rank && run_env_is_spread(run->env))
        ranks_send(run, rank, json_pack("{s:O}", "workload", message));
    // A workload may send from within `begin`, when there is no state yet to deliver to.
    if ((rank == run->env->rank || rank == ALL_OTHER_RANKS) && !run->finished && run->state)
        run->scenario->workload->on_message(run->state, message);
    json_decref(message);
}

void run_send_to_rank_zero(struct run *run, json_t *message)
{
    send_to_workload(run, 0, message);
}

void run_send_to_host_of(struct run *run, uint32_t peer, json_t *message)
{
    send_to_workload(run, run_env_rank_of(run->env, run->scenario, peer), message);
}

void run_send_to_all(struct run *run, json_t *message)
{
    send_to_workload(run, ALL_OTHER_RANKS, message);
}

static void deliver_messages(struct task *task)
{
    struct run *run = CONTAINER_OF(task, struct run, ranks.delivery);
    for (size_t i = 0; i < json_array_size(run->ranks.inbox); i++)
        send_to_workload(run, 0, json_incref(json_array_get(run->ranks.inbox, i)));
    json_array_clear(run->ranks.inbox);
}

void run_send_to_other_side(struct run *run, json_t *message)
{
    if (run_env_is_spread(run->env)) {
        ranks_send(run, run_is_local(run, 0) ? ALL_OTHER_RANKS : run_env_rank_of(run->env, run->scenario, 0),
                   json_pack("{s:o}", "workload", message));
        return;
    }
    json_array_append_new(run->ranks.inbox, message);
    scheduler_soon(scheduler_of(run), &run->ranks.delivery);
}

bool message_get_peer(const struct run *run, const json_t *message, const char *key, uint32_t *peer)
{
    const json_t *number = json_object_get(message, key);
    *peer = (uint32_t)json_integer_value(number);
    return json_is_integer(number) && *peer < run->scenario->peer_count;
}

// On a sending rank, appends `own` and returns NAN. On rank 0, returns the other rank's next value, or NAN.
static double next_value(struct stats_merge *merge, double own)
{
    if (!merge->is_receiving)
        json_array_append_new(merge->values, json_plain_number(own));
    const json_t *value = merge->is_receiving ? json_array_get(merge->values, merge->next++) : NULL;
    return json_is_number(value) ? json_number_value(value) : NAN;
}

void merge_count(struct stats_merge *merge, uint64_t *count)
{
    double other = next_value(merge, (double)*count);
    *count += other > 0 && other < 0x1p63 ? (uint64_t)other : 0;
}

void merge_sum(struct stats_merge *merge, double *sum)
{
    double other = next_value(merge, *sum);
    *sum += isnan(other) ? 0 : other;
}

void merge_max(struct stats_merge *merge, double *most)
{
    *most = fmax(*most, next_value(merge, *most));
}

void merge_samples(struct stats_merge *merge, struct samples *samples)
{
    json_t *list = merge->is_receiving ? json_array_get(merge->values, merge->next++) : json_array();
    for (size_t i = 0; merge->is_receiving && i < json_array_size(list); i++)
        samples_add(samples, json_number_value(json_array_get(list, i)));
    for (size_t i = 0; !merge->is_receiving && i < samples->values.count; i++)
        json_array_append_new(list, json_real(samples->values.items[i]));
    if (!merge->is_receiving)
        json_array_append_new(merge->values, list);
}

static void merge_workload_stats(struct run *run, json_t *values, bool is_receiving)
{
    struct stats_merge merge = {values, .is_receiving = is_receiving};
    if (!values)
        return;
    ledger_merge(run->ledger, &merge);
    if (run->state && run->scenario->workload->merge)
        run->scenario->workload->merge(run->state, &merge);
}

static void report_workload(struct run *run)
{
    if (run->state)
        run->scenario->workload->report(run->state);
}

static void send_stats(struct run *run)
{
    json_t *pooled = json_array();
    merge_workload_stats(run, pooled, false);
    report_workload(run);
    ranks_send(run, 0,
               json_pack("{s:O, s:O, s:O, s:O, s:o, s:o, s:b}", "metrics", run->metrics, "details", run->details,
                         "samples", run->samples, "series", run->rates, "pooled", pooled, "notes",
                         json_text(buffer_text(&run->notes)), "interrupted", run->status == RUN_INTERRUPTED));
}

static bool is_common(const char *name)
{
    const struct metric_spec *metric = COMMON_METRICS;
    while (metric->name && strcmp(metric->name, name) != 0)
        metric++;
    return metric->name != NULL;
}

// Merges another rank's results. The common metrics are summed, except io_threads, which takes the maximum. A
// workload's own metric is copied only if rank 0 does not have it.
static void merge_rank_results(struct run *run, const json_t *stats)
{
    json_t *details = json_object_get(stats, "details"), *value;
    const char *name, *bottleneck = json_text_at(details, "bottleneck"), *notes = json_text_at(stats, "notes");
    json_object_foreach (json_object_get(stats, "metrics"), name, value) {
        const json_t *own = json_object_get(run->metrics, name);
        if (strcmp(name, "bottleneck_share") == 0 && bottleneck)
            run_offer_bottleneck(run, json_number_value(value), "%s", bottleneck);
        else if (strcmp(name, "io_threads") == 0)
            run_set_metric(run, name, MAX(json_number_value(own), json_number_value(value)));
        else if (!own || is_common(name))
            run_set_metric(run, name, json_number_value(own) + json_number_value(value));
    }
    if (json_text_at(details, "device")) {
        json_object_set(run->details, "device", json_object_get(details, "device"));
        json_object_set(run->details, "precision", json_object_get(details, "precision"));
    }
    json_object_update_missing(run->samples, json_object_get(stats, "samples"));
    json_object_update_missing(run->rates, json_object_get(stats, "series"));
    buffer_print(&run->notes, "%s", notes ? notes : "");
}

static void finish_if_all_reported(struct run *run)
{
    json_t *all = run->ranks.stats;
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        if (json_is_null(json_array_get(all, rank)))
            return;
    if (run->over)
        return;
    run->over = true;
    scheduler_cancel(scheduler_of(run), &run->ranks.deadline);
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        merge_workload_stats(run, json_object_get(json_array_get(all, rank), "pooled"), true);
    report_workload(run);
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        merge_rank_results(run, json_array_get(all, rank));
    ledger_report(run->ledger);
}

static void give_up_on_stats(struct task *task)
{
    struct run *run = CONTAINER_OF(task, struct run, ranks.deadline);
    for (uint32_t rank = 1; rank < run->env->rank_count; rank++) {
        struct error cause;
        error_set(&cause, "rank %u does not hand in its figures", rank);
        run_lose_rank(run, rank, cause.message);
    }
}

void ranks_finish(struct run *run)
{
    // Other ranks keep their peers up until rank 0 exits, because peers that are still working may need them.
    if (!run_is_rank_zero(run)) {
        send_stats(run);
        return;
    }
    ranks_send(run, ALL_OTHER_RANKS, json_pack("{s:b}", "end", true));
    if (run_env_is_spread(run->env))
        scheduler_after(scheduler_of(run), &run->ranks.deadline,
                        run->status == RUN_INTERRUPTED ? STATS_TIMEOUT_IF_INTERRUPTED_NS : STATS_TIMEOUT_NS);
    finish_if_all_reported(run);
}

static void receive_stats(struct run *run, uint32_t rank, json_t *stats)
{
    const char *error = json_text_at(json_object_get(stats, "details"), "error");
    json_array_set_new(run->ranks.stats, rank, stats);
    if (json_is_true(json_object_get(stats, "interrupted")) && run->status == RUN_OK)
        run->status = RUN_INTERRUPTED;
    if (error)
        run_fail(run, "%s", error);
    run_finish(run);
    finish_if_all_reported(run);
}

void run_lose_rank(struct run *run, uint32_t rank, const char *cause)
{
    if (run_is_rank_zero(run) ? !json_is_null(json_array_get(run->ranks.stats, rank)) : run->finished) {
        run->over |= !run_is_rank_zero(run);
        return;
    }
    json_object_set_new(run->details, "lost_rank", json_integer(rank));
    run_fail(run, "%s", cause);
    if (run_is_rank_zero(run))
        receive_stats(run, rank, json_object());
    run->over |= !run_is_rank_zero(run);
}

// The remaining pause is sent as a duration, because the clocks of two machines cannot be compared.
void ranks_send_progress(struct run *run)
{
    struct ranks *ranks = &run->ranks;
    if (run_is_rank_zero(run) ||
        (ranks->reported_items == run->progress.done && ranks->reported_advanced_ns == run->advanced_ns))
        return;
    ranks_send(run, 0,
               json_pack("{s:I, s:i, s:f}", "advanced", (json_int_t)(run->progress.done - ranks->reported_items), "in",
                         run->phase, "rests_s", to_seconds(MAX(run->advanced_ns - run_now_ns(run), 0))));
    ranks->reported_items = run->progress.done;
    ranks->reported_advanced_ns = run->advanced_ns;
}

static void on_progress(struct run *run, const json_t *message)
{
    bool is_current = json_integer_value(json_object_get(message, "in")) == run->phase;
    double pause_s = json_number_value(json_object_get(message, "rests_s"));
    run_advance(run, is_current ? (uint64_t)json_integer_value(json_object_get(message, "advanced")) : 0);
    run->advanced_ns = MAX(run->advanced_ns, time_after(run_now_ns(run), to_ns(MAX(pause_s, 0))));
}

void run_receive_message(struct run *run, uint32_t from_rank, const json_t *message)
{
    if (json_object_get(message, "metrics") && run_is_rank_zero(run))
        receive_stats(run, from_rank, json_deep_copy(message));
    else if (run->finished)
        return;
    else if (json_object_get(message, "end"))
        run_finish(run);
    else if (json_object_get(message, "phase"))
        run_enter_phase(run, (int)json_integer_value(json_object_get(message, "phase")));
    else if (json_object_get(message, "advanced"))
        on_progress(run, message);
    else if (json_object_get(message, "peer_event"))
        run_peer_on_message(run, message);
    else if (json_object_get(message, "workload") && run->scenario->workload->on_message)
        run->scenario->workload->on_message(run->state, json_object_get(message, "workload"));
}

void ranks_init(struct run *run)
{
    run->ranks = (struct ranks){.delivery.run = deliver_messages,
                                .deadline.run = give_up_on_stats,
                                .inbox = json_array(),
                                .stats = json_array()};
    for (uint32_t rank = 0; rank < run->env->rank_count; rank++)
        json_array_append_new(run->ranks.stats, json_null());
}

void ranks_free(struct run *run)
{
    scheduler_cancel(scheduler_of(run), &run->ranks.delivery);
    json_decref(run->ranks.inbox);
    json_decref(run->ranks.stats);
}
