#include "scenarios/runner/ranks.h"

#include "base/json.h"
#include "scenarios/runner/run.h"

#define FIGURES_TIMEOUT_NS (30 * NS_PER_S)
#define FIGURES_TIMEOUT_IF_INTERRUPTED_NS (2 * NS_PER_S)

struct pool_of_figures {
    json_t *values;
    size_t next;
    bool is_taking; // else giving
};

static struct scheduler *scheduler_of(struct run *run)
{
    return &run->env->thread_context->scheduler;
}

void ranks_send(struct run *run, uint32_t rank, json_t *note)
{
    if (run_env_is_spread(run->env))
        run->env->ops->send_note(run->env, rank, note);
    json_decref(note);
}

static void tell(struct run *run, uint32_t rank, json_t *note)
{
    if (rank != run->env->rank && run_env_is_spread(run->env))
        ranks_send(run, rank, json_pack("{s:O}", "workload", note));
    // A workload may tell from within `begin`, before it can hear.
    if ((rank == run->env->rank || rank == ALL_OTHER_RANKS) && !run->finished && run->state)
        run->scenario->workload->hear(run->state, note);
    json_decref(note);
}

void run_tell_lead(struct run *run, json_t *note)
{
    tell(run, 0, note);
}

void run_tell_host_of(struct run *run, uint32_t peer, json_t *note)
{
    tell(run, run_env_rank_of(run->env, run->scenario, peer), note);
}

void run_tell_all(struct run *run, json_t *note)
{
    tell(run, ALL_OTHER_RANKS, note);
}

static void deliver_notes(struct task *task)
{
    struct run *run = CONTAINER_OF(task, struct run, ranks.delivery);
    for (size_t i = 0; i < json_array_size(run->ranks.inbox); i++)
        tell(run, 0, json_incref(json_array_get(run->ranks.inbox, i)));
    json_array_clear(run->ranks.inbox);
}

void run_tell(struct run *run, json_t *note)
{
    if (run_env_is_spread(run->env)) {
        ranks_send(run, run_is_local(run, 0) ? ALL_OTHER_RANKS : run_env_rank_of(run->env, run->scenario, 0),
                   json_pack("{s:o}", "workload", note));
        return;
    }
    json_array_append_new(run->ranks.inbox, note);
    scheduler_soon(scheduler_of(run), &run->ranks.delivery);
}

bool note_peer(const struct run *run, const json_t *note, const char *key, uint32_t *peer)
{
    const json_t *number = json_object_get(note, key);
    *peer = (uint32_t)json_integer_value(number);
    return json_is_integer(number) && *peer < run->scenario->peer_count;
}

// Gives the other process's value, or NAN.
static double exchange(struct pool_of_figures *pool, double own)
{
    if (!pool->is_taking)
        json_array_append_new(pool->values, json_plain_number(own));
    const json_t *value = pool->is_taking ? json_array_get(pool->values, pool->next++) : NULL;
    return json_is_number(value) ? json_number_value(value) : NAN;
}

void pool_count(struct pool_of_figures *pool, uint64_t *count)
{
    double other = exchange(pool, (double)*count);
    *count += other > 0 && other < 0x1p63 ? (uint64_t)other : 0;
}

void pool_sum(struct pool_of_figures *pool, double *sum)
{
    double other = exchange(pool, *sum);
    *sum += isnan(other) ? 0 : other;
}

void pool_max(struct pool_of_figures *pool, double *most)
{
    *most = fmax(*most, exchange(pool, *most));
}

void pool_samples(struct pool_of_figures *pool, struct samples *samples)
{
    json_t *list = pool->is_taking ? json_array_get(pool->values, pool->next++) : json_array();
    for (size_t i = 0; pool->is_taking && i < json_array_size(list); i++)
        samples_add(samples, json_number_value(json_array_get(list, i)));
    for (size_t i = 0; !pool->is_taking && i < samples->values.count; i++)
        json_array_append_new(list, json_real(samples->values.items[i]));
    if (!pool->is_taking)
        json_array_append_new(pool->values, list);
}

static void pool_figures(struct run *run, json_t *values, bool is_taking)
{
    if (run->state && run->scenario->workload->pool && values)
        run->scenario->workload->pool(run->state, &(struct pool_of_figures){values, .is_taking = is_taking});
}

static void report_workload(struct run *run)
{
    if (run->state)
        run->scenario->workload->report(run->state);
}

static void hand_in_figures(struct run *run)
{
    json_t *pooled = json_array();
    pool_figures(run, pooled, false);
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

// The counts and sizes that every run has add up, but io_threads is the most of any process. Of the workload's own
// metrics, the lead takes those that it lacks.
static void take_figures(struct run *run, const json_t *figures)
{
    json_t *details = json_object_get(figures, "details"), *value;
    const char *name, *bottleneck = json_text_at(details, "bottleneck"), *notes = json_text_at(figures, "notes");
    json_object_foreach (json_object_get(figures, "metrics"), name, value) {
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
    json_object_update_missing(run->samples, json_object_get(figures, "samples"));
    json_object_update_missing(run->rates, json_object_get(figures, "series"));
    buffer_print(&run->notes, "%s", notes ? notes : "");
}

static void conclude_if_all_are_in(struct run *run)
{
    json_t *all = run->ranks.figures;
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        if (json_is_null(json_array_get(all, rank)))
            return;
    if (run->over)
        return;
    run->over = true;
    scheduler_cancel(scheduler_of(run), &run->ranks.deadline);
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        pool_figures(run, json_object_get(json_array_get(all, rank), "pooled"), true);
    report_workload(run);
    for (size_t rank = 1; rank < json_array_size(all); rank++)
        take_figures(run, json_array_get(all, rank));
}

static void give_up_on_figures(struct task *task)
{
    struct run *run = CONTAINER_OF(task, struct run, ranks.deadline);
    for (uint32_t rank = 1; rank < run->env->rank_count; rank++) {
        struct error cause;
        error_set(&cause, "rank %u does not hand in its figures", rank);
        run_lose_rank(run, rank, cause.message);
    }
}

void ranks_conclude(struct run *run)
{
    // The others keep their peers up until the lead has gone, so that nobody who is still at work misses one.
    if (!run_is_lead(run)) {
        hand_in_figures(run);
        return;
    }
    ranks_send(run, ALL_OTHER_RANKS, json_pack("{s:b}", "end", true));
    if (run_env_is_spread(run->env))
        scheduler_after(scheduler_of(run), &run->ranks.deadline,
                        run->status == RUN_INTERRUPTED ? FIGURES_TIMEOUT_IF_INTERRUPTED_NS : FIGURES_TIMEOUT_NS);
    conclude_if_all_are_in(run);
}

static void keep_figures(struct run *run, uint32_t rank, json_t *figures)
{
    const char *error = json_text_at(json_object_get(figures, "details"), "error");
    json_array_set_new(run->ranks.figures, rank, figures);
    if (json_is_true(json_object_get(figures, "interrupted")) && run->status == RUN_OK)
        run->status = RUN_INTERRUPTED;
    if (error)
        run_fail(run, "%s", error);
    run_finish(run);
    conclude_if_all_are_in(run);
}

void run_lose_rank(struct run *run, uint32_t rank, const char *cause)
{
    if (run_is_lead(run) ? !json_is_null(json_array_get(run->ranks.figures, rank)) : run->finished) {
        run->over |= !run_is_lead(run);
        return;
    }
    json_object_set_new(run->details, "lost_rank", json_integer(rank));
    run_fail(run, "%s", cause);
    if (run_is_lead(run))
        keep_figures(run, rank, json_object());
    run->over |= !run_is_lead(run);
}

// A duration, since the clocks of two machines have nothing in common.
void ranks_tell_progress(struct run *run)
{
    struct ranks *ranks = &run->ranks;
    if (run_is_lead(run) || (ranks->told_things == run->progress.done && ranks->told_advanced_ns == run->advanced_ns))
        return;
    ranks_send(run, 0,
               json_pack("{s:I, s:i, s:f}", "advanced", (json_int_t)(run->progress.done - ranks->told_things), "in",
                         run->phase, "rests_s", to_seconds(MAX(run->advanced_ns - run_now_ns(run), 0))));
    ranks->told_things = run->progress.done;
    ranks->told_advanced_ns = run->advanced_ns;
}

static void hear_progress(struct run *run, const json_t *note)
{
    bool is_current = json_integer_value(json_object_get(note, "in")) == run->phase;
    double rests_s = json_number_value(json_object_get(note, "rests_s"));
    run_advance(run, is_current ? (uint64_t)json_integer_value(json_object_get(note, "advanced")) : 0);
    run->advanced_ns = MAX(run->advanced_ns, time_after(run_now_ns(run), to_ns(MAX(rests_s, 0))));
}

void run_hear(struct run *run, uint32_t from_rank, const json_t *note)
{
    if (json_object_get(note, "metrics") && run_is_lead(run))
        keep_figures(run, from_rank, json_deep_copy(note));
    else if (run->finished)
        return;
    else if (json_object_get(note, "end"))
        run_finish(run);
    else if (json_object_get(note, "phase"))
        run_enter_phase(run, (int)json_integer_value(json_object_get(note, "phase")));
    else if (json_object_get(note, "advanced"))
        hear_progress(run, note);
    else if (json_object_get(note, "cast"))
        run_peer_hear(run, note);
    else if (json_object_get(note, "workload") && run->scenario->workload->hear)
        run->scenario->workload->hear(run->state, json_object_get(note, "workload"));
}

void ranks_init(struct run *run)
{
    run->ranks = (struct ranks){.delivery.run = deliver_notes,
                                .deadline.run = give_up_on_figures,
                                .inbox = json_array(),
                                .figures = json_array()};
    for (uint32_t rank = 0; rank < run->env->rank_count; rank++)
        json_array_append_new(run->ranks.figures, json_null());
}

void ranks_free(struct run *run)
{
    scheduler_cancel(scheduler_of(run), &run->ranks.delivery);
    json_decref(run->ranks.inbox);
    json_decref(run->ranks.figures);
}
