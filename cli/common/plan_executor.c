#include "cli/common/plan_executor.h"

#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/common/summary.h"
#include "results/record.h"
#include "results/sweeps.h"
#include "scenarios/runner/child.h"

#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

// How long an interrupted run may take to hand in what it has measured.
#define GRACE_NS (4 * NS_PER_S)
#define POLL_MS 100

struct slot {
    struct child child;
    size_t run;
};

struct campaign {
    const struct plan *plan;
    sqlite3 *database;
    int64_t sweep_id; // 0 for a single run
    json_t **records; // by run; once reported, only the status and the metrics stay
    struct slot *slots;
    size_t slot_count, running, next_to_start, next_to_report, resumed;
    struct progress progress;
    int64_t kill_at_ns;
    bool failed, incomplete;
    bool lost_rank; // no later run could start
};

static bool is_single(const struct campaign *campaign)
{
    return campaign->plan->run_count == 1;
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

static void add_outcome(struct campaign *campaign, size_t run, json_t *outcome)
{
    json_t *record = campaign->records[run], *value;
    const struct workload *workload = plan_scenario(campaign->plan, run).workload;
    const char *name;
    campaign->lost_rank |= json_object_get(outcome, "lost_rank") != NULL;
    json_object_update_new(record, outcome);
    json_object_foreach (json_object_get(record, "metrics"), name, value)
        json_object_set_new(json_object_get(record, "units"), name,
                            json_string(unit_name(workload_metric(workload, name)->unit)));
    if (campaign->sweep_id)
        json_object_update_new(record, json_pack("{s:I, s:I}", "sweep_id", (json_int_t)campaign->sweep_id,
                                                 "sweep_index", (json_int_t)run));
    campaign->progress.done++;
}

static struct run_options options_of_run(const struct plan *plan, size_t run)
{
    return (struct run_options){.trace_path = plan->options->trace_path,
                                .trace_peers = plan->options->trace_peers,
                                .progress_bar = plan->run_count == 1 && isatty(STDERR_FILENO),
                                .quiet = run != plan->options->shard.index,
                                .interrupted = &caught_signal};
}

static void start_next(struct campaign *campaign, struct slot *slot)
{
    const struct plan *plan = campaign->plan;
    size_t run = campaign->next_to_start;
    campaign->next_to_start += plan->options->shard.count;
    struct error error;
    json_t *earlier = campaign->sweep_id ? sweep_find_run(campaign->database, campaign->sweep_id, run, &error) : NULL;
    if (json_is_object(earlier)) {
        campaign->records[run] = earlier;
        campaign->progress.total--;
        campaign->resumed++;
        return;
    }
    struct scenario scenario = plan_scenario(plan, run);
    struct run_options options = options_of_run(plan, run);
    campaign->records[run] = plan_record(plan, run);
    slot->run = run;
    if (child_start(&slot->child, plan->backend, &scenario, &plan->options->env, &options, &error))
        campaign->running++;
    else
        add_outcome(campaign, run, json_pack("{s:s, s:o}", "status", "failed", "error", json_text(error.message)));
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

static void report(struct campaign *campaign, size_t run)
{
    const struct plan *plan = campaign->plan;
    json_t *record = campaign->records[run];
    struct error error;
    bool saved = json_is_integer(json_object_get(record, "run_id")) || record_save(campaign->database, record, &error);
    const char *status = json_text_at(record, "status"), *cause = json_text_at(record, "error");
    if (plan->options->json || cause || !saved)
        progress_hide(&campaign->progress);
    if (plan->options->json)
        print_json(record);
    else if (is_single(campaign) || !saved)
        summary_print_run(record, plan_scenario(plan, run).workload, stdout);
    fflush(stdout);
    if (cause && is_single(campaign))
        log_error("%s", cause);
    else if (cause)
        log_error("run %lld: %s", json_integer_value(json_object_get(record, "run_id")), cause);
    if (!saved)
        log_error("the run was not recorded in %s: %s", database_path(plan->options->database_path), error.message);
    campaign->failed |= !saved || strcmp(status, "ok") != 0;
    campaign->incomplete |= !saved || strcmp(status, "interrupted") == 0;
    campaign->records[run] = json_pack("{s:s, s:O}", "status", status, "metrics", json_object_get(record, "metrics"));
    json_decref(record);
}

static void pass_on_signal(struct campaign *campaign)
{
    int64_t now_ns = machine_monotonic_ns();
    if (!caught_signal || (campaign->kill_at_ns && now_ns < campaign->kill_at_ns))
        return;
    for (size_t i = 0; i < campaign->slot_count; i++)
        if (campaign->slots[i].child.process)
            kill(campaign->slots[i].child.process, campaign->kill_at_ns ? SIGKILL : SIGINT);
    campaign->kill_at_ns = now_ns + GRACE_NS;
}

static void await_children(struct campaign *campaign)
{
    struct pollfd *waits = NEW_ARRAY(struct pollfd, campaign->slot_count);
    for (size_t i = 0; i < campaign->slot_count; i++)
        waits[i] = (struct pollfd){campaign->slots[i].child.process ? campaign->slots[i].child.output : -1, POLLIN};
    poll(waits, campaign->slot_count, POLL_MS);
    for (size_t i = 0; i < campaign->slot_count; i++) {
        json_t *outcome = waits[i].revents ? child_read(&campaign->slots[i].child) : NULL;
        if (outcome) {
            campaign->running--;
            add_outcome(campaign, campaign->slots[i].run, outcome);
        }
    }
    free(waits);
}

static void make_runs(struct campaign *campaign)
{
    size_t run_count = campaign->plan->run_count;
    do {
        if (campaign->running)
            await_children(campaign);
        pass_on_signal(campaign);
        for (struct slot *slot = campaign->slots; slot < campaign->slots + campaign->slot_count; slot++)
            while (!slot->child.process && campaign->next_to_start < run_count && !caught_signal &&
                   !campaign->lost_rank)
                start_next(campaign, slot);
        for (; campaign->next_to_report < campaign->next_to_start &&
               json_text_at(campaign->records[campaign->next_to_report], "status");
             campaign->next_to_report += campaign->plan->options->shard.count)
            report(campaign, campaign->next_to_report);
        if (!is_single(campaign) && isatty(STDERR_FILENO))
            progress_draw(&campaign->progress);
    } while (campaign->running);
    progress_hide(&campaign->progress);
    campaign->incomplete |= campaign->next_to_report < run_count;
}

static void close_sweep(struct campaign *campaign)
{
    struct error error;
    if (!sweep_release(campaign->database, campaign->sweep_id, !campaign->incomplete, &error))
        log_warning("the end of the sweep was not recorded: %s", error.message);
    if (campaign->resumed)
        log_note("%zu of the %zu runs come from an earlier start of this sweep; --fresh makes them all anew",
                 campaign->resumed, campaign->plan->run_count);
    struct shard shard = campaign->plan->options->shard;
    if (campaign->incomplete)
        log_note("the sweep is incomplete%s",
                 campaign->plan->options->env.launch.rank_count > 1 ? "" : "; the same command takes it up again");
    if (shard.count > 1)
        log_note("this is shard %u/%u, with %zu of the %zu runs; `results merge` joins the shards' databases",
                 shard.index, shard.count, count_own_runs(campaign->plan), campaign->plan->run_count);
    summary_print_sweep(campaign->plan, campaign->records, campaign->plan->options->json ? stderr : stdout);
}

int campaign_run(const struct plan *plan, sqlite3 *database)
{
    struct campaign campaign = {.plan = plan, .database = database, .slot_count = count_slots(plan)};
    campaign.next_to_start = campaign.next_to_report = plan->options->shard.index;
    if (!is_single(&campaign)) {
        struct buffer digest = {0};
        struct error error;
        plan_digest(plan, &digest);
        bool claimed = sweep_claim(database, buffer_text(&digest), plan->options->fresh, &campaign.sweep_id, &error);
        buffer_free(&digest);
        if (!claimed)
            return log_exit(EXIT_BAD_INPUT, &error);
    }
    campaign.records = NEW_ARRAY(json_t *, plan->run_count);
    campaign.slots = NEW_ARRAY(struct slot, campaign.slot_count);
    progress_begin(&campaign.progress, span_of_text("runs"), count_own_runs(plan), "runs");
    child_catch_signals();
    make_runs(&campaign);
    if (!is_single(&campaign))
        close_sweep(&campaign);
    for (size_t i = 0; i < plan->run_count; i++)
        json_decref(campaign.records[i]);
    free(campaign.records);
    free(campaign.slots);
    return caught_signal ? 128 + caught_signal : campaign.failed ? EXIT_FAILED : EXIT_DONE;
}

// The lead reports a run that fails. Were this rank to fail too, a launcher would end the lead before it has recorded.
int campaign_follow(const struct plan *plan)
{
    struct slot slot = {0};
    struct campaign campaign = {.plan = plan, .slots = &slot, .slot_count = 1};
    child_catch_signals();
    for (size_t run = plan->options->shard.index; run < plan->run_count && !caught_signal;
         run += plan->options->shard.count) {
        struct scenario scenario = plan_scenario(plan, run);
        struct run_options options = options_of_run(plan, run);
        struct error error;
        if (!child_start(&slot.child, plan->backend, &scenario, &plan->options->env, &options, &error))
            return log_exit(EXIT_FAILED, &error);
        json_t *outcome = NULL;
        for (; !outcome; pass_on_signal(&campaign))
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
