#include "cli/common/plan_executor.h"

#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/common/summary.h"
#include "results/record.h"
#include "results/sweeps.h"
#include "scenarios/runner/child_process.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

// How long an interrupted run gets to report its measurements before it is killed.
#define GRACE_NS (4 * NS_PER_S)
#define POLL_MS 100

struct slot {
    struct child child;
    size_t run;
};

struct executor {
    const struct plan *plan;
    struct recorder *recorder;
    int64_t sweep_id; // 0 for a single run, and for a sweep that found the database locked
    json_t **records; // indexed by run; once a run is reported, only its status and metrics are kept
    struct slot *slots;
    size_t slot_count, running, next_to_start, next_to_report, resumed;
    struct progress progress;
    int64_t kill_at_ns;
    bool failed, incomplete;
    bool lost_rank; // a rank has gone, so no later run could start
};

static bool is_single(const struct executor *executor)
{
    return executor->plan->run_count == 1;
}

static size_t count_own_runs(const struct plan *plan)
{
    struct shard shard = plan->options->shard;
    return (plan->run_count + shard.count - 1 - shard.index) / shard.count;
}

static size_t count_slots(const struct plan *plan)
{
    if (!plan->backend->runs_in_parallel)
        return 1;
    double wanted = plan->options->jobs > 0 ? plan->options->jobs : machine_cores();
    double fitting = floor((double)machine_memory_bytes() / MAX(plan->memory_bytes, 1));
    return (size_t)MAX(1, MIN(MIN(wanted, fitting), (double)plan->run_count));
}

static void add_outcome(struct executor *executor, size_t run, json_t *outcome)
{
    json_t *record = executor->records[run], *value;
    const struct workload *workload = plan_scenario(executor->plan, run).workload;
    const char *name;
    executor->lost_rank |= json_object_get(outcome, "lost_rank") != NULL;
    json_object_update_new(record, outcome);
    json_object_foreach (json_object_get(record, "metrics"), name, value)
        json_object_set_new(json_object_get(record, "units"), name,
                            json_string(unit_name(workload_metric(workload, name)->unit)));
    if (executor->sweep_id)
        json_object_update_new(record, json_pack("{s:I, s:I}", "sweep_id", (json_int_t)executor->sweep_id,
                                                 "sweep_index", (json_int_t)run));
    executor->progress.done++;
}

static struct run_options options_of_run(const struct plan *plan, size_t run)
{
    return (struct run_options){.trace_path = plan->options->trace_path,
                                .trace_peers = plan->options->trace_peers,
                                .trace_bytes = plan->options->trace_bytes,
                                .progress_bar = plan->run_count == 1 && isatty(STDERR_FILENO),
                                .quiet = run != plan->options->shard.index,
                                .interrupted = &caught_signal};
}

static void start_next(struct executor *executor, struct slot *slot)
{
    const struct plan *plan = executor->plan;
    size_t run = executor->next_to_start;
    executor->next_to_start += plan->options->shard.count;
    struct error error;
    json_t *earlier =
        executor->sweep_id ? sweep_find_run(executor->recorder->database, executor->sweep_id, run, &error) : NULL;
    if (json_is_object(earlier)) {
        executor->records[run] = earlier;
        executor->progress.total--;
        executor->resumed++;
        return;
    }
    struct scenario scenario = plan_scenario(plan, run);
    struct run_options options = options_of_run(plan, run);
    executor->records[run] = plan_record(plan, run);
    slot->run = run;
    if (child_start(&slot->child, plan->backend, &scenario, &plan->options->env, &options, &error))
        executor->running++;
    else
        add_outcome(executor, run, json_pack("{s:s, s:o}", "status", "failed", "error", json_text(error.message)));
}

static void print_json(const json_t *record)
{
    static const char *const KEYS[] = {"run_id",    "backend",     "workload", "scenario", "label",      "status",
                                       "seed",      "fingerprint", "params",   "metrics",  "bottleneck", "device",
                                       "precision", "security",    "payload",  "error",    "notes"};
    json_t *line = json_object();
    for (size_t i = 0; i < COUNT_OF(KEYS); i++) {
        json_t *value = json_object_get(record, KEYS[i]);
        json_object_set(line, KEYS[i], value ? value : json_null());
    }
    record_print_json(line);
    json_decref(line);
}

static void report(struct executor *executor, size_t run)
{
    const struct plan *plan = executor->plan;
    json_t *record = executor->records[run];
    struct error error;
    bool saved =
        json_is_integer(json_object_get(record, "run_id")) || recorder_save(executor->recorder, record, &error);
    const char *status = json_text_at(record, "status"), *cause = json_text_at(record, "error");
    if (plan->options->json || cause || !saved)
        progress_hide(&executor->progress);
    if (plan->options->json)
        print_json(record);
    else if (is_single(executor) || !saved)
        summary_print_run(record, plan_scenario(plan, run).workload, stdout);
    fflush(stdout);
    if (cause && is_single(executor))
        log_error("%s", cause);
    else if (cause)
        log_error("run %lld: %s", json_integer_value(json_object_get(record, "run_id")), cause);
    bool is_lost = !saved && !recorder_keep(executor->recorder, record, &error);
    executor->failed |= !saved || strcmp(status, "ok") != 0;
    executor->incomplete |= is_lost || strcmp(status, "interrupted") == 0;
    executor->records[run] = json_pack("{s:s, s:O}", "status", status, "metrics", json_object_get(record, "metrics"));
    json_decref(record);
}

static void forward_signal(struct executor *executor)
{
    int64_t now_ns = machine_monotonic_ns();
    if (!caught_signal || (executor->kill_at_ns && now_ns < executor->kill_at_ns))
        return;
    for (size_t i = 0; i < executor->slot_count; i++)
        if (executor->slots[i].child.process)
            kill(executor->slots[i].child.process, executor->kill_at_ns ? SIGKILL : SIGINT);
    executor->kill_at_ns = now_ns + GRACE_NS;
}

static void await_children(struct executor *executor)
{
    struct pollfd *waits = NEW_ARRAY(struct pollfd, executor->slot_count);
    for (size_t i = 0; i < executor->slot_count; i++)
        waits[i] = (struct pollfd){executor->slots[i].child.process ? executor->slots[i].child.output : -1, POLLIN};
    poll(waits, executor->slot_count, POLL_MS);
    for (size_t i = 0; i < executor->slot_count; i++) {
        json_t *outcome = waits[i].revents ? child_read(&executor->slots[i].child) : NULL;
        if (outcome) {
            executor->running--;
            add_outcome(executor, executor->slots[i].run, outcome);
        }
    }
    free(waits);
}

static void make_runs(struct executor *executor)
{
    size_t run_count = executor->plan->run_count;
    do {
        if (executor->running)
            await_children(executor);
        forward_signal(executor);
        for (struct slot *slot = executor->slots; slot < executor->slots + executor->slot_count; slot++)
            while (!slot->child.process && executor->next_to_start < run_count && !caught_signal &&
                   !executor->lost_rank)
                start_next(executor, slot);
        for (; executor->next_to_report < executor->next_to_start &&
               json_text_at(executor->records[executor->next_to_report], "status");
             executor->next_to_report += executor->plan->options->shard.count)
            report(executor, executor->next_to_report);
        if (!is_single(executor) && isatty(STDERR_FILENO))
            progress_draw(&executor->progress);
    } while (executor->running);
    progress_hide(&executor->progress);
    executor->incomplete |= executor->next_to_report < run_count;
}

static void finish_sweep(struct executor *executor)
{
    struct error error;
    if (executor->sweep_id &&
        !sweep_release(executor->recorder->database, executor->sweep_id, !executor->incomplete, &error))
        log_warning("the end of the sweep was not recorded: %s", error.message);
    if (executor->resumed)
        log_info("%zu of the %zu runs come from an earlier start of this sweep; --fresh makes them all anew",
                 executor->resumed, executor->plan->run_count);
    struct shard shard = executor->plan->options->shard;
    if (executor->incomplete)
        log_info("the sweep is incomplete%s", executor->plan->options->env.launch.rank_count > 1 || !executor->sweep_id
                                                  ? ""
                                                  : "; the same command takes it up again");
    if (shard.count > 1)
        log_info("this is shard %u/%u, with %zu of the %zu runs; `results merge` joins the shards' databases",
                 shard.index, shard.count, count_own_runs(executor->plan), executor->plan->run_count);
    summary_print_sweep(executor->plan, executor->records, executor->plan->options->json ? stderr : stdout);
}

// A locked database does not stop the sweep.
static bool claim_sweep(struct executor *executor, struct error *error)
{
    struct recorder *recorder = executor->recorder;
    struct buffer digest = {0};
    plan_digest(executor->plan, &digest);
    bool claimed = recorder->database && sweep_claim(recorder->database, buffer_text(&digest),
                                                     executor->plan->options->fresh, &executor->sweep_id, error);
    buffer_free(&digest);
    if (claimed || !recorder->has_timed_out)
        return claimed;
    executor->sweep_id = 0;
    log_warning("%s is locked, so this sweep starts afresh and cannot be taken up again", recorder->path);
    return true;
}

int plan_execute(const struct plan *plan, struct recorder *recorder)
{
    struct executor executor = {.plan = plan, .recorder = recorder, .slot_count = count_slots(plan)};
    executor.next_to_start = executor.next_to_report = plan->options->shard.index;
    struct error error;
    if (!is_single(&executor) && !claim_sweep(&executor, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    executor.records = NEW_ARRAY(json_t *, plan->run_count);
    executor.slots = NEW_ARRAY(struct slot, executor.slot_count);
    progress_begin(&executor.progress, span_of_text("runs"), count_own_runs(plan), "runs");
    child_catch_signals();
    make_runs(&executor);
    if (!is_single(&executor))
        finish_sweep(&executor);
    for (size_t i = 0; i < plan->run_count; i++)
        json_decref(executor.records[i]);
    free(executor.records);
    free(executor.slots);
    return caught_signal ? 128 + caught_signal : executor.failed ? EXIT_FAILED : EXIT_DONE;
}

// Rank 0 reports a failed run. If this rank exited with a failure too, the launcher would kill rank 0 before it had
// recorded the run.
int plan_execute_as_follower(const struct plan *plan)
{
    struct slot slot = {0};
    struct executor executor = {.plan = plan, .slots = &slot, .slot_count = 1};
    child_catch_signals();
    for (size_t run = plan->options->shard.index; run < plan->run_count && !caught_signal;
         run += plan->options->shard.count) {
        struct scenario scenario = plan_scenario(plan, run);
        struct run_options options = options_of_run(plan, run);
        struct error error;
        if (!child_start(&slot.child, plan->backend, &scenario, &plan->options->env, &options, &error))
            return log_exit(EXIT_FAILED, &error);
        json_t *outcome = NULL;
        for (; !outcome; forward_signal(&executor))
            if (poll(&(struct pollfd){slot.child.output, POLLIN}, 1, POLL_MS) > 0)
                outcome = child_read(&slot.child);
        bool is_cut_off = json_object_get(outcome, "lost_rank") || !json_object_get(outcome, "metrics");
        if (is_cut_off)
            log_error("rank %u stops: %s", plan->options->env.launch.rank, json_text_at(outcome, "error"));
        json_decref(outcome);
        if (is_cut_off && !caught_signal)
            return EXIT_FAILED;
    }
    return caught_signal ? 128 + caught_signal : EXIT_DONE;
}
