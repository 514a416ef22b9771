#include "cli/common/command.h"

#include "base/command_name.h"
#include "base/log.h"
#include "base/text.h"
#include "base/text_table.h"
#include "cli/common/explain.h"
#include "cli/common/plan_executor.h"
#include "results/version.h"
#include "scenarios/loader/presets.h"
#include "scenarios/runner/child_process.h"
#include "scenarios/runner/trace.h"
#include "scenarios/workloads/workload.h"

static const char FLAGS_HELP[] =
    "  --scenario FILE      a scenario file, or else the built-in one of that name\n"
    "  --preset NAME        a built-in scenario; --list names them\n"
    "  --seed N             default 1\n"
    "  --PARAMETER VALUE    any parameter of the workload, such as --num_peers 64\n"
    "  --set KEY=VALUE      any other key, such as network.rtt=50ms\n"
    "  --repeat N           N runs, with consecutive seeds\n"
    "  --sweep KEY=A,B,C    a run for each value; several sweeps make a grid\n"
    "  --jobs N             runs at a time (sim only; default: one for each core)\n"
    "  --shard I/N          only every Nth run, from the Ith (from 0); default: the Slurm array's index\n"
    "  --best METRIC        what the best row of a sweep is chosen by\n"
    "  --fresh              do not take up an unfinished sweep\n"
    "  --label TEXT         a name for these runs, for `results compare`\n"
    "  --db FILE            default $APIARY_DB, else results.db\n"
    "  --json               one line of JSON for each run, and nothing else on standard output\n"
    "  --trace FILE         a timeline for Perfetto; --trace_peers 0,5-9 chooses its peers\n"
    "  --trace_size SIZE    the most that the trace may take, or unlimited; default 10 MB\n";

static const char RANKS_HELP[] =
    "  --rendezvous H:PORT  under srun, mpirun or torchrun: where rank 0 waits; default $MASTER_ADDR:$MASTER_PORT\n"
    "  --rank_timeout TIME  for a rank to arrive, and of its silence; default 60 s\n";

static void print_parameters(const struct workload *workload)
{
    struct text_table text_table = {.columns = 2};
    printf("\nParameters of the %s workload, and their defaults:\n", workload->name);
    for (const struct field *field = workload->params; field->name; field++) {
        if (field->type == FIELD_OTHER)
            continue;
        // A long default would push all meanings to the right.
        bool is_long = field->fallback && strlen(field->fallback) > 12;
        text_table_add(&text_table, "--%s %s", field->name, field->fallback && !is_long ? field->fallback : "");
        text_table_add(&text_table, "%s%s%s", field->help ? field->help : "", is_long ? "; default " : "",
                       is_long ? field->fallback : "");
    }
    text_table_print(&text_table, stdout, "  ");
}

static void print_help(const struct run_backend *backend, const char *usage, const struct command_options *options)
{
    struct scenario scenario = {0};
    struct error ignored;
    command_name_printf("%s%s%s", usage, backend->takes_ranks ? RANKS_HELP : "", FLAGS_HELP);
    if (options->preset || options->scenario_path)
        scenario_load(&scenario, &(struct scenario_source){options->preset, options->scenario_path}, &ignored);
    if (scenario.workload)
        print_parameters(scenario.workload);
    else
        printf("\nAfter --preset or --scenario, --help lists that workload's parameters.\n");
    scenario_free(&scenario);
    printf("\nExit status: 0 done; 1 a run failed or missed an expectation; 2 bad input; 130 interrupted.\n");
}

// The first line of each preset file is a comment that describes the preset.
static void list_presets(void)
{
    struct text_table text_table = {.columns = 2};
    for (const struct preset *preset = PRESETS; preset->name; preset++) {
        const char *line = preset->text + strspn(preset->text, "# ");
        text_table_add(&text_table, "%s", preset->name);
        text_table_add(&text_table, "%.*s", (int)strcspn(line, "\n"), line);
    }
    text_table_print(&text_table, stdout, "");
}

static int plan_and_execute(const struct run_backend *backend, const struct command_options *options, char **arguments)
{
    struct error error;
    struct plan plan;
    struct recorder recorder = {0};
    bool is_rank_zero = options->env.launch.rank == 0;
    if (options->jobs > 1 && !backend->runs_in_parallel)
        log_info("--jobs has no effect here: real runs side by side would slow each other");
    bool ready =
        plan_make(&plan, options, backend, arguments, &error) &&
        (!options->trace_path ||
         trace_create_file(&plan.points[0].scenario, options->trace_path, options->trace_peers, &error)) &&
        (!is_rank_zero || recorder_open(&recorder, database_path(options->database_path), &caught_signal, &error));
    int status = !ready         ? log_exit(EXIT_BAD_INPUT, &error)
                 : is_rank_zero ? plan_execute(&plan, &recorder)
                                : plan_execute_as_follower(&plan);
    recorder_close(&recorder);
    plan_free(&plan);
    return status;
}

static int plan_and_explain(const struct run_backend *backend, const struct command_options *options, char **arguments)
{
    struct error error;
    struct plan plan;
    bool succeeded = plan_make(&plan, options, backend, arguments, &error) && explain_plan(&plan, stdout, &error);
    plan_free(&plan);
    return succeeded ? EXIT_DONE : log_exit(EXIT_BAD_INPUT, &error);
}

int command_main(const struct run_backend *backend, const char *usage, char **arguments)
{
    struct command_options options;
    struct error error;
    int status = EXIT_DONE;
    if (!command_options_parse(&options, backend, arguments, &error))
        status = log_exit(EXIT_BAD_INPUT, &error);
    else if (options.help)
        print_help(backend, usage, &options);
    else if (options.version)
        printf("Apiary %s (%s)\n", APIARY_VERSION, APIARY_COMMIT);
    else if (options.list)
        list_presets();
    else if (options.explain)
        status = plan_and_explain(backend, &options, arguments);
    else
        status = plan_and_execute(backend, &options, arguments);
    command_options_free(&options);
    return status;
}
