#include "cli/sim/explore.h"

#include "base/arguments.h"
#include "base/command_name.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/text_table.h"
#include "cli/common/shard.h"
#include "scenarios/runner/child_process.h"
#include "sim/explore/random_scenario.h"
#include "sim/explore/shrink.h"

#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>

#define DEFAULT_RUNS 1000
// Hundreds of times as long as a seed normally takes, even under a sanitizer.
#define RUN_LIMIT_S 20
#define FINDINGS_MAX 8
#define WORKLOADS_MAX 32
#define PROGRESS_PERIOD_NS (10 * NS_PER_S)
#define EXIT_INTERRUPTED 130
#define FLAGS "runs|for|seed|workload|jobs|shard|output|stop_early|print|scenario|json|help"

static const char HELP[] =
    "Hunts for protocol bugs. Each seed draws a workload, a network and faults, and runs under checkers.\n"
    "\n"
    "  sim explore --runs 20000\n"
    "\n"
    "  --runs N             how many seeds (default 1000)\n"
    "  --for TIME           or for how long, such as 10min\n"
    "  --seed N             the first seed (default 1)\n"
    "  --workload A,B       draw only some of these:\n"
    "    %s\n"
    "    %s\n"
    "  --jobs N             runs at a time (default: one for each core)\n"
    "  --shard I/N          only every Nth seed, from the Ith; within a Slurm array, this task's\n"
    "  --output FOLDER      for the shrunk scenarios (default: the current one)\n"
    "  --stop_early         end at the first violation\n"
    "  --print              print the scenario of --seed, and run nothing\n"
    "  --scenario FILE...   replay these under the checkers, and draw nothing\n"
    "  --json               one line of JSON, and nothing else on standard output\n"
    "\n"
    "Exit status: 0 no violation; 1 some; 2 bad input; 130 interrupted.\n";

struct finding {
    uint64_t seed;
    int workload;
    struct violation violation;
    const char *path;
};

struct exploration {
    double runs, duration_s, first_seed, jobs;
    uint32_t workloads; // a bit mask of the workloads to draw from
    struct shard shard;
    const char *folder;
    ARRAY(const char *) scenarios;
    bool stops_early, prints, json, help;

    uint64_t finished, violations, gave_up;
    uint64_t runs_by_workload[WORKLOADS_MAX], runs_by_mark[MARK_COUNT];
    ARRAY(struct finding) findings;
    struct arena arena;
};

static bool read_workloads(struct exploration *exploration, struct arguments *arguments, struct error *error)
{
    const char *list;
    if (!arguments_text(arguments, &list, error))
        return false;
    char *rest = arena_text(&exploration->arena, span_of_text(list));
    for (char *name; (name = strsep(&rest, ","));) {
        int index;
        if (!text_choose(draw_workload_names(), text_trim(name), &index, error))
            return FAIL_WITHIN(error, "--workload");
        exploration->workloads |= 1U << index;
    }
    return true;
}

static bool read_flag(struct exploration *exploration, struct arguments *arguments, const char **shard,
                      struct error *error)
{
    if (arguments_is_help(arguments))
        return exploration->help = true;
    if (arguments_is(arguments, "runs"))
        return arguments_quantity(arguments, UNIT_COUNT, 1, 1e15, &exploration->runs, error);
    if (arguments_is(arguments, "for"))
        return arguments_quantity(arguments, UNIT_SECONDS, 1e-3, 1e9, &exploration->duration_s, error);
    if (arguments_is(arguments, "seed"))
        return arguments_quantity(arguments, UNIT_COUNT, 0, 1e15, &exploration->first_seed, error);
    if (arguments_is(arguments, "jobs"))
        return arguments_quantity(arguments, UNIT_COUNT, 1, 1000, &exploration->jobs, error);
    if (arguments_is(arguments, "workload"))
        return read_workloads(exploration, arguments, error);
    if (arguments_is(arguments, "shard") || arguments_is(arguments, "output"))
        return arguments_text(arguments, arguments_is(arguments, "shard") ? shard : &exploration->folder, error);
    if (arguments_is(arguments, "stop_early"))
        return arguments_switch(arguments, &exploration->stops_early, error);
    if (arguments_is(arguments, "print") || arguments_is(arguments, "json"))
        return arguments_switch(arguments, arguments_is(arguments, "json") ? &exploration->json : &exploration->prints,
                                error);
    if (!arguments_is(arguments, "scenario"))
        return arguments_reject(arguments, FLAGS, error);
    bool read;
    do
        read = arguments_text(arguments, ARRAY_APPEND(exploration->scenarios), error);
    while (read && arguments_has_value(arguments));
    return read;
}

static bool read_flags(struct exploration *exploration, char **words, struct error *error)
{
    const char *shard = NULL;
    for (struct arguments arguments = {.rest = words}; arguments_next(&arguments);)
        if (!read_flag(exploration, &arguments, &shard, error))
            return false;
    if (exploration->scenarios.count && (isfinite(exploration->runs) || isfinite(exploration->duration_s) ||
                                         exploration->workloads || exploration->prints))
        return FAIL(error,
                    "--scenario replays files as they are, so --runs, --for, --workload and --print do not apply");
    if (isinf(exploration->runs) && isinf(exploration->duration_s))
        exploration->runs = DEFAULT_RUNS;
    exploration->workloads = exploration->workloads ? exploration->workloads : UINT32_MAX;
    return shard_choose(&exploration->shard, shard, error) && folder_create(exploration->folder, error);
}

static const char *name_among(struct exploration *exploration, const char *names, int index)
{
    return arena_text(&exploration->arena, text_choice_at(names, index));
}

static const char *invariant_of(struct exploration *exploration, const struct finding *finding)
{
    return name_among(exploration, INVARIANT_NAMES, (int)finding->violation.invariant);
}

// Counts a finished run. For each pair of workload and broken invariant, only the lowest seed is kept.
static void take_verdict(struct exploration *exploration, struct finding finding, const struct verdict *verdict)
{
    exploration->finished++;
    exploration->gave_up += verdict->gave_up;
    for (size_t mark = 0; mark < MARK_COUNT; mark++)
        exploration->runs_by_mark[mark] += verdict->marks[mark] > 0;
    if (!finding.path)
        exploration->runs_by_workload[finding.workload]++;
    finding.violation = verdict->violation;
    if (!finding.violation.invariant)
        return;
    exploration->violations++;
    for (size_t i = 0; !finding.path && i < exploration->findings.count; i++) {
        struct finding *known = &exploration->findings.items[i];
        if (known->workload == finding.workload && known->violation.invariant == finding.violation.invariant) {
            *known = finding.seed < known->seed ? finding : *known;
            return;
        }
    }
    if (finding.path || exploration->findings.count < FINDINGS_MAX)
        *ARRAY_APPEND(exploration->findings) = finding;
    if (!finding.path)
        log_info("seed %" PRIu64 " breaks %s: %s", finding.seed, invariant_of(exploration, &finding),
                 finding.violation.what.message);
}

struct job_slot {
    struct checked_run checked_run;
    struct finding finding;
};

static void start_seed(struct exploration *exploration, struct job_slot *slot, uint64_t seed)
{
    struct buffer text = {0};
    struct scenario scenario;
    struct verdict unloadable = {.violation.invariant = INVARIANT_WORKLOAD_CHECK};
    slot->finding = (struct finding){seed, random_scenario_write(&text, seed, exploration->workloads)};
    if (checked_run_load(&scenario, "drawn.toml", buffer_text(&text), &unloadable.violation.what))
        checked_run_start(&slot->checked_run, &scenario, RUN_LIMIT_S);
    else
        take_verdict(exploration, slot->finding, &unloadable);
    scenario_free(&scenario);
    buffer_free(&text);
}

static bool must_stop(const struct exploration *exploration)
{
    return caught_signal || (exploration->stops_early && exploration->violations);
}

static void explore_seeds(struct exploration *exploration)
{
    size_t jobs = (size_t)exploration->jobs, running = 1;
    struct job_slot *slots = NEW_ARRAY(struct job_slot, jobs);
    struct pollfd *outputs = NEW_ARRAY(struct pollfd, jobs);
    int64_t started_ns = machine_monotonic_ns(), reported_ns = started_ns;
    for (uint64_t next = 0; running > 0 && !must_stop(exploration);) {
        int64_t now_ns = machine_monotonic_ns();
        running = 0;
        for (size_t i = 0; i < jobs; i++) {
            for (; !slots[i].checked_run.process && (double)next < exploration->runs &&
                   to_seconds(now_ns - started_ns) < exploration->duration_s;
                 next++)
                if (shard_has(exploration->shard, next))
                    start_seed(exploration, &slots[i], (uint64_t)exploration->first_seed + next);
            outputs[i] = (struct pollfd){slots[i].checked_run.process ? slots[i].checked_run.output : -1, POLLIN};
            running += slots[i].checked_run.process != 0;
        }
        poll(outputs, jobs, running ? 1000 : 0);
        struct verdict verdict;
        for (size_t i = 0; i < jobs && !caught_signal; i++)
            if (outputs[i].revents && checked_run_read(&slots[i].checked_run, &verdict))
                take_verdict(exploration, slots[i].finding, &verdict);
        if (now_ns - reported_ns > PROGRESS_PERIOD_NS) {
            reported_ns = now_ns;
            log_info("%" PRIu64 " runs so far, and %" PRIu64 " violations", exploration->finished,
                     exploration->violations);
        }
    }
    for (size_t i = 0; i < jobs; i++)
        checked_run_abandon(&slots[i].checked_run);
    free(slots);
    free(outputs);
}

static void shrink_and_save(struct exploration *exploration, struct finding *finding)
{
    struct buffer text = {0}, heading = {0};
    struct error error;
    log_info("shrinking seed %" PRIu64, finding->seed);
    random_scenario_write(&text, finding->seed, exploration->workloads);
    shrink(&text, &finding->violation, RUN_LIMIT_S);
    const char *what = finding->violation.what.message;
    buffer_print(&heading, "# Breaks %s: %.*s\n", invariant_of(exploration, finding), (int)strcspn(what, "\n"), what);
    const char *path =
        arena_print(&exploration->arena, "%s/violation-%" PRIu64 ".toml", exploration->folder, finding->seed);
    if (file_replace(path, (struct span[]){buffer_span(&heading), buffer_span(&text)}, 2, &error))
        finding->path = path;
    else
        log_error("%s; this is the scenario:\n%s", error.message, buffer_text(&text));
    buffer_free(&text);
    buffer_free(&heading);
}

// The first pass only loads the files, so that bad input is refused before any run. The second pass runs them.
static bool replay_files(struct exploration *exploration, struct error *error)
{
    bool loaded = true;
    for (int runs = 0; runs < 2; runs++) {
        for (size_t i = 0; loaded && i < exploration->scenarios.count && !must_stop(exploration); i++) {
            struct scenario scenario;
            struct verdict verdict;
            const char *path = exploration->scenarios.items[i];
            if ((loaded = checked_run_load(&scenario, path, NULL, error)) && runs) {
                checked_run_execute(&scenario, 0, &verdict);
                if (!caught_signal)
                    take_verdict(exploration, (struct finding){scenario.seed, .path = path}, &verdict);
            }
            scenario_free(&scenario);
        }
    }
    return loaded;
}

static const char *replay_command(struct exploration *exploration, const struct finding *finding)
{
    struct buffer command = {0};
    buffer_print(&command, "%ssim explore ", command_name_prefix(""));
    if (finding->path) {
        buffer_print(&command, "--scenario ");
        text_append_shell_word(&command, finding->path);
    } else {
        buffer_print(&command, "--runs 1 --seed %" PRIu64 " --workload %s", finding->seed,
                     name_among(exploration, draw_workload_names(), finding->workload));
    }
    const char *kept = arena_text(&exploration->arena, buffer_span(&command));
    buffer_free(&command);
    return kept;
}

static void print_json(struct exploration *exploration, double wall_time_s)
{
    json_t *workloads = json_object(), *marks = json_object(), *findings = json_array();
    for (int i = 0; text_choice_at(draw_workload_names(), i).data; i++)
        json_object_set_new(workloads, name_among(exploration, draw_workload_names(), i),
                            json_integer((json_int_t)exploration->runs_by_workload[i]));
    for (enum mark mark = 0; mark < MARK_COUNT; mark++)
        json_object_set_new(marks, MARK_TEXTS[mark], json_integer((json_int_t)exploration->runs_by_mark[mark]));
    for (size_t i = 0; i < exploration->findings.count; i++) {
        const struct finding *finding = &exploration->findings.items[i];
        json_array_append_new(findings, json_pack("{s:I, s:s, s:o, s:o, s:o}", "seed", (json_int_t)finding->seed,
                                                  "invariant", invariant_of(exploration, finding), "message",
                                                  json_text(finding->violation.what.message), "scenario",
                                                  json_text(finding->path), "replay",
                                                  json_text(replay_command(exploration, finding))));
    }
    json_t *all = json_pack("{s:I, s:I, s:I, s:b, s:f, s:o, s:o, s:o}", "runs", (json_int_t)exploration->finished,
                            "violations", (json_int_t)exploration->violations, "gave_up",
                            (json_int_t)exploration->gave_up, "leaks_checked", checked_run_finds_leaks(), "wall_time_s",
                            wall_time_s, "workloads", workloads, "rare_branches", marks, "findings", findings);
    struct buffer line = {0};
    json_append(&line, all);
    puts(buffer_text(&line));
    buffer_free(&line);
    json_decref(all);
}

static void print_summary(struct exploration *exploration, double wall_time_s)
{
    struct text_table text_table = {.columns = 2};
    size_t reached = 0;
    for (enum mark mark = 0; mark < MARK_COUNT; mark++) {
        reached += exploration->runs_by_mark[mark] > 0;
        if (exploration->scenarios.count && !exploration->runs_by_mark[mark])
            continue;
        text_table_add(&text_table, "%s", MARK_TEXTS[mark]);
        text_table_add(&text_table, "%" PRIu64, exploration->runs_by_mark[mark]);
    }
    printf("Reached %zu of %d rare branches, each in this many runs:\n", reached, MARK_COUNT);
    text_table_print(&text_table, stdout, "  ");
    for (size_t i = 0; i < exploration->findings.count; i++) {
        const struct finding *finding = &exploration->findings.items[i];
        printf("\nSeed %" PRIu64 " breaks %s: %s\n  %s\n", finding->seed, invariant_of(exploration, finding),
               finding->violation.what.message, replay_command(exploration, finding));
    }
    printf("\n%" PRIu64 " run%s in %s, and %" PRIu64 " violation%s.\n", exploration->finished,
           exploration->finished == 1 ? "" : "s", unit_format(UNIT_SECONDS, wall_time_s).text, exploration->violations,
           exploration->violations == 1 ? "" : "s");
    if (exploration->gave_up)
        printf("In %" PRIu64 ", a benchmark ended early because faults kept a peer from joining.\n",
               exploration->gave_up);
}

static int explore(struct exploration *exploration)
{
    int64_t started_ns = machine_monotonic_ns();
    struct error error;
    if (!checked_run_finds_leaks())
        log_warning("leaks are not looked for: that needs a build with jemalloc or AddressSanitizer");
    child_catch_signals();
    if (!exploration->scenarios.count)
        explore_seeds(exploration);
    else if (!replay_files(exploration, &error))
        return log_exit(EXIT_BAD_INPUT, &error);
    for (size_t i = 0; i < exploration->findings.count; i++)
        if (!exploration->findings.items[i].path)
            shrink_and_save(exploration, &exploration->findings.items[i]);
    (exploration->json ? print_json : print_summary)(exploration, to_seconds(machine_monotonic_ns() - started_ns));
    return exploration->violations ? EXIT_FAILED : caught_signal ? EXIT_INTERRUPTED : EXIT_DONE;
}

int explore_main(char **arguments)
{
    struct exploration exploration = {INFINITY, INFINITY, 1, machine_cores(), .folder = "."};
    struct error error;
    struct buffer text = {0};
    int status = EXIT_DONE;
    if (!read_flags(&exploration, arguments, &error)) {
        status = log_exit(EXIT_BAD_INPUT, &error);
    } else if (exploration.help) {
        buffer_print(&text, "%s", draw_workload_names());
        for (char *bar; (bar = strchr(buffer_text(&text), '|'));)
            *bar = ' ';
        char *trials = strstr(buffer_text(&text), " dht_trial");
        *trials = 0;
        command_name_printf(HELP, buffer_text(&text), trials + 1);
    } else if (exploration.prints) {
        random_scenario_write(&text, (uint64_t)exploration.first_seed, exploration.workloads);
        fputs(buffer_text(&text), stdout);
    } else {
        status = explore(&exploration);
    }
    buffer_free(&text);
    free(exploration.scenarios.items);
    free(exploration.findings.items);
    arena_free(&exploration.arena);
    return status;
}
