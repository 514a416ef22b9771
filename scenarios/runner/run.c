#include "scenarios/runner/run.h"

#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "scenarios/runner/faults.h"
#include "scenarios/runner/ledger.h"
#include "scenarios/runner/outcome.h"
#include "scenarios/runner/stall.h"
#include "scenarios/runner/trace.h"
#include "scenarios/runner/warning_text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#define LINE_MAX_BYTES 2048
#define KEPT_SAMPLES_MAX 256
// One look might fall between two long transfers, and find nothing moving.
#define LOOKS_PER_STALL 4

// Formats the arguments after `format` into an array.
#define FORMAT_INTO(line, format)                                                                                      \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        vsnprintf(line, sizeof(line), format, arguments);                                                              \
        va_end(arguments);                                                                                             \
    } while (0)

static struct scheduler *scheduler_of(struct run *run)
{
    return &run->env->thread_context->scheduler;
}

void run_set_metric(struct run *run, const char *name, double value)
{
    if (isfinite(value))
        json_object_set_new(run->metrics, name, json_real(value));
}

void run_set_latencies(struct run *run, const char *stem, struct samples *samples_s)
{
    static const struct {
        const char *name;
        double quantile;
    } QUANTILES[] = {{"p50", 0.5}, {"p99", 0.99}, {"max", 1}};
    for (size_t i = 0; i < COUNT_OF(QUANTILES); i++) {
        char name[64];
        snprintf(name, sizeof name, "%s_%s_s", stem, QUANTILES[i].name);
        run_set_metric(run, name, samples_quantile(samples_s, QUANTILES[i].quantile));
    }
    // samples_quantile has sorted the samples. If there are many, keep an evenly spaced subset with the minimum and
    // maximum.
    size_t count = samples_s->values.count, kept = MIN(count, KEPT_SAMPLES_MAX);
    json_t *values = json_array();
    for (size_t i = 0; i < kept; i++)
        json_array_append_new(values, json_real(samples_s->values.items[i * (count - 1) / MAX(kept - 1, 1)]));
    char name[64];
    snprintf(name, sizeof name, "%s_s", stem);
    json_object_set_new(run->samples, name, values);
}

static void close_series(struct run *run)
{
    json_t *rates = series_rates(&run->series, to_seconds(run->phase_started_ns - run->env->opened_ns));
    if (rates && run->progress.items) {
        char name[64];
        snprintf(name, sizeof name, "%.*s_%s_per_s", (int)run->progress.label.size, run->progress.label.data,
                 run->progress.items);
        json_object_set(run->rates, name, rates);
    }
    json_decref(rates);
    run->series = (struct series){0};
}

void run_set_detail(struct run *run, const char *name, const char *text)
{
    json_object_set_new(run->details, name, json_text(text));
}

void run_offer_bottleneck(struct run *run, double share, const char *format, ...)
{
    const json_t *best = json_object_get(run->metrics, "bottleneck_share");
    if (best && share <= json_number_value(best))
        return;
    char name[LINE_MAX_BYTES];
    FORMAT_INTO(name, format);
    run_set_metric(run, "bottleneck_share", MIN(share, 1));
    run_set_detail(run, "bottleneck", name);
}

void run_warn(struct run *run, const char *format, ...)
{
    char line[LINE_MAX_BYTES];
    FORMAT_INTO(line, format);
    struct buffer text = {0};
    warning_shorten(run, line, &text);
    buffer_print(&run->notes, "%s\n", buffer_text(&text));
    if (!run->options.quiet)
        log_warning("%s", buffer_text(&text));
    buffer_free(&text);
}

void run_note(struct run *run, const char *format, ...)
{
    char line[LINE_MAX_BYTES];
    FORMAT_INTO(line, format);
    buffer_print(&run->notes, "%s\n", line);
    progress_hide(&run->progress);
    if (!run->options.quiet)
        log_info("%s", line);
}

void run_fail(struct run *run, const char *format, ...)
{
    char line[LINE_MAX_BYTES];
    FORMAT_INTO(line, format);
    if (run->status == RUN_OK) {
        run->status = RUN_FAILED;
        run_set_detail(run, "error", line);
    }
    run_finish(run);
}

static void set_process_stats(struct run *run)
{
    const struct traffic *traffic = &run->env->thread_context->traffic;
    run_set_metric(run, "messages", (double)traffic->messages);
    run_set_metric(run, "bytes_sent", (double)traffic->bytes_sent);
    for (enum failure failure = FAILURE_NONE + 1; failure < FAILURE_COUNT; failure++) {
        char name[64];
        snprintf(name, sizeof name, "failures_%s", failure_name(failure));
        run_set_metric(run, name, (double)traffic->failures[failure]);
    }
    run_set_metric(run, "peers_struck", (double)faults_peers_struck(run->faults));
    run_set_metric(run, "io_threads", run->env->io_threads);
    run_set_metric(run, "peak_rss_bytes", (double)machine_peak_rss_bytes());
}

void run_finish(struct run *run)
{
    if (run->finished)
        return;
    run->finished = true;
    scheduler_cancel(scheduler_of(run), &run->watchdog);
    progress_hide(&run->progress);
    close_series(run);
    ledger_close(run->ledger);
    run->env->ops->report(run->env, run);
    faults_end(run->faults);
    set_process_stats(run);
    trace_flush(run->trace);
    ranks_finish(run);
}

void run_enter_phase(struct run *run, int phase)
{
    ranks_send_progress(run);
    trace_end_phase(run->trace);
    run->phase = phase;
    run->advanced_ns = run->phase_started_ns = run_now_ns(run);
    if (phase == 1)
        run->env->ops->start_measuring(run->env);
    if (run_is_rank_zero(run))
        faults_begin_phase(run->faults, phase);
}

void run_begin_phase(struct run *run, int phase, uint64_t total, const char *items)
{
    if (!run_is_rank_zero(run))
        return;
    ranks_send(run, ALL_OTHER_RANKS, json_pack("{s:i}", "phase", phase));
    close_series(run);
    progress_begin(&run->progress, text_choice_at(run->scenario->workload->phases, phase), total, items);
    run_enter_phase(run, phase);
}

void run_advance(struct run *run, uint64_t items)
{
    int64_t now_ns = run_now_ns(run);
    run->progress.done += items;
    if (items)
        series_add(&run->series, now_ns - run->phase_started_ns, items);
    run->advanced_ns = MAX(run->advanced_ns, now_ns);
}

void run_allow_pause(struct run *run, double duration_s)
{
    run->advanced_ns = MAX(run->advanced_ns, time_after(run_now_ns(run), to_ns(duration_s)));
}

void run_after_pause(struct run *run, struct task *task, double duration_s)
{
    int64_t end_ns = time_after(run_now_ns(run), to_ns(duration_s));
    run_allow_pause(run, duration_s);
    if (duration_s > 0)
        scheduler_at(scheduler_of(run), task, end_ns);
    else
        scheduler_soon(scheduler_of(run), task);
}

static void watch_for_stall(struct task *task)
{
    struct run *run = CONTAINER_OF(task, struct run, watchdog);
    int64_t timeout_ns = to_ns(run->scenario->stall_timeout_s);
    if ((run->env->ops->is_busy && run->env->ops->is_busy(run->env)) || faults_will_revive(run->faults))
        run_advance(run, 0);
    if (run_now_ns(run) < time_after(run->advanced_ns, timeout_ns)) {
        int64_t next_look_ns = time_after(run_now_ns(run), timeout_ns / LOOKS_PER_STALL);
        scheduler_at(scheduler_of(run), task, MIN(time_after(run->advanced_ns, timeout_ns), next_look_ns));
        return;
    }
    struct buffer waits = {0};
    struct span phase = text_choice_at(run->scenario->workload->phases, run->phase);
    stall_describe(run, &waits);
    run_fail(run, "the run has stalled: nothing has finished in the phase \"%.*s\" for %s (stall_timeout)%s",
             (int)phase.size, phase.data, unit_format(UNIT_SECONDS, run->scenario->stall_timeout_s).text,
             buffer_text(&waits));
    buffer_free(&waits);
}

void run_poll(struct run *run)
{
    if (run->finished)
        return;
    ranks_send_progress(run);
    if (run->options.interrupted && *run->options.interrupted) {
        run->status = RUN_INTERRUPTED;
        run_finish(run);
    } else if (run->options.progress_bar) {
        progress_draw(&run->progress);
    }
}

static void repeat_scenario_warnings(struct run *run)
{
    const struct buffer *warnings = &run->scenario->warnings;
    for (size_t start = 0, end = 0; run->env->models_network && end < warnings->size; end++) {
        if (warnings->data[end] != '\n')
            continue;
        run_warn(run, "%.*s", (int)(end - start), warnings->data + start);
        start = end + 1;
    }
}

json_t *run_execute(struct run *run, const struct scenario *scenario, struct run_env *env,
                    const struct run_options *options)
{
    *run = (struct run){
        .scenario = scenario,
        .env = env,
        .options = *options,
        .peers = NEW_ARRAY(struct run_peer, scenario->peer_count),
        .wall_started_ns = machine_monotonic_ns(),
        .watchdog.run = watch_for_stall,
        .metrics = json_object(),
        .details = json_object(),
        .samples = json_object(),
        .rates = json_object(),
    };
    ranks_init(run);
    run->options.progress_bar &= run_is_rank_zero(run);
    if (env->is_forked && !run_is_rank_zero(run))
        run->options.interrupted = NULL;
    if (run_is_rank_zero(run))
        scheduler_after(scheduler_of(run), &run->watchdog, to_ns(scenario->stall_timeout_s) / LOOKS_PER_STALL);
    run->faults = faults_create(run);
    run->ledger = ledger_create(run);
    repeat_scenario_warnings(run);
    struct error error;
    if (options->trace_path && !(run->trace = trace_open(run, &error)))
        run_fail(run, "%s", error.message);
    else
        run->state = scenario->workload->begin(run);
    env->ops->run_loop(env, run);
    run_set_metric(run, "wall_time_s", to_seconds(machine_monotonic_ns() - run->wall_started_ns));
    if (!trace_close(run->trace, &error))
        run_fail(run, "%s", error.message);
    run->trace = NULL;
    return outcome_of_run(run);
}

void run_destroy(struct run *run)
{
    scheduler_cancel(scheduler_of(run), &run->watchdog);
    ranks_free(run);
    run->destroying = true;
    run->over = run->living == 0;
    for (uint32_t peer = 0; peer < run->scenario->peer_count; peer++)
        run_peer_stop(run, peer);
    run->env->ops->run_loop(run->env, run);
    if (run->state)
        run->scenario->workload->end(run->state);
    faults_free(run->faults);
    ledger_free(run->ledger);
    run->env->ops->close(run->env);
    json_decref(run->metrics);
    json_decref(run->details);
    json_decref(run->samples);
    json_decref(run->rates);
    buffer_free(&run->notes);
    free(run->peers);
}
