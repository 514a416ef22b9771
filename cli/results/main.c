// The program `results`: parses the command line, opens the database and dispatches to a subcommand.
#include "base/command_name.h"
#include "base/log.h"
#include "base/standard_output.h"
#include "base/text.h"
#include "results/commands.h"
#include "results/version.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char FILTERS_HELP[] =
    "\nFilters: --backend sim|real  --workload NAME  --scenario NAME  --label TEXT  --commit HASH\n"
    "  --status ok|failed|interrupted  --since 2025-01-31  --param NAME=VALUE  --runs 1-5,8\n"
    "  --limit N (the newest N; 0 for all)\n";

static const struct command {
    const char *name, *operands, *purpose, *details, *flags;
    int (*run)(const struct invocation *invocation);
    size_t least_operands, most_operands;
    double limit;
    enum database_mode mode;
} COMMANDS[] = {
    {"list", "[FILTERS] [--json]", "the newest runs", "  results list --backend real --param num_peers=32\n",
     "db|json|" FILTER_FLAGS, results_list, .limit = 50},
    {"show", "[RUN] [--json|--toml]", "one run, and the command that repeats it",
     "  results show 12\n\nRUN is a number, or \"last\", the default. --toml prints its whole scenario.\n",
     "db|json|toml", results_show, 0, 1},
    {"compare", "A B [FILTERS] [--json]", "how B differs from A",
     "  results compare before after --fail-if-worse 5%\n  results compare sim real --scenario dht_32peers\n\n"
     "A and B are runs (3, or 1-5), labels, backends or commits, or terms such as label:x+backend:sim.\n"
     "  --metric A,B*          only these metrics\n"
     "  --fail-if-worse 5%     exit with status 1 if a metric of B is worse by more than that\n",
     "db|json|metric|fail_if_worse|" FILTER_FLAGS, results_compare, 2, 2},
    {"query", "SQL [--csv|--json]", "read-only SQL",
     "  results query 'select * from metric_summary'\n\nTables: runs, params, metrics, samples, series.\n"
     "Views: run_metrics, run_settings, metric_summary, sim_vs_real, failures.\n",
     "db|json|csv", results_query, 1, 1},
    {"export", "[FILTERS] [--json]", "runs as CSV, or as lines of JSON", "  results export --label night >night.csv\n",
     "db|json|csv|" FILTER_FLAGS, results_export},
    {"import", "[FILE]", "add runs from lines of JSON", "  ssh node results export --json | results import\n", "db",
     results_import, 0, 1, .mode = DATABASE_WRITE},
    {"merge", "DATABASE...", "add the runs of other databases, each once",
     "  results merge node1.db node2.db --db all.db\n", "db", results_merge, 1, SIZE_MAX, .mode = DATABASE_WRITE},
    {"report", "[FILE] [FILTERS]", "one HTML file with a table and charts",
     "  results report night.html --label night\n\nFILE, or --output FILE, is report.html by default; - is standard "
     "output.\n",
     "db|output|" FILTER_FLAGS, results_report, 0, 1, .limit = 1000},
};

static void print_help(const struct command *command, FILE *output)
{
    const char *prefix = command_name_prefix("");
    if (command) {
        command_name_printf("%sresults %s %s: %s\n\n%s%s", prefix, command->name, command->operands, command->purpose,
                            command->details, strstr(command->flags, FILTER_FLAGS) ? FILTERS_HELP : "");
    } else {
        fprintf(output,
                "Reads the database of runs. Each command has its own --help.\n\n  %sresults compare sim real "
                "--scenario dht_32peers\n\n",
                prefix);
        for (size_t i = 0; i < COUNT_OF(COMMANDS); i++)
            fprintf(output, "  %sresults %-8s %-24s %s\n", prefix, COMMANDS[i].name, COMMANDS[i].operands,
                    COMMANDS[i].purpose);
    }
    fprintf(output, "\n--db FILE names the database; the default is $APIARY_DB, else results.db.\n");
}

static bool find_command(const char *name, const struct command **command, struct error *error)
{
    struct suggestion suggestion = {.typed = name};
    for (*command = COMMANDS; *command < COMMANDS + COUNT_OF(COMMANDS); ++*command) {
        if (strcmp((*command)->name, name) == 0)
            return true;
        suggestion_offer(&suggestion, span_of_text((*command)->name));
    }
    error_set(error, "there is no command \"%s\"", name);
    suggestion_append(&suggestion, "", error);
    return false;
}

static bool read_flag(const struct command *command, struct invocation *invocation, struct arguments *arguments,
                      struct error *error)
{
    const char *flags = command ? command->flags : "db|help|version";
    int index = text_choice_index(flags, arguments->name);
    if (index < 0 || !span_equal(text_choice_at(flags, index), span_of_text(arguments->name)))
        return arguments_reject(arguments, flags, error);
    if (is_filter_flag(arguments))
        return filter_read(&invocation->filter, arguments, error);
    if (arguments_is(arguments, "fail_if_worse"))
        return arguments_quantity(arguments, UNIT_FRACTION, 0, 1, &invocation->tolerance, error);
    if (arguments_is(arguments, "db"))
        return arguments_path(arguments, &invocation->database_path, error);
    if (arguments_is(arguments, "metric") || arguments_is(arguments, "output"))
        return arguments_text(arguments, arguments_is(arguments, "metric") ? &invocation->metrics : &invocation->output,
                              error);
    return arguments_switch(arguments,
                            arguments_is(arguments, "json")  ? &invocation->json
                            : arguments_is(arguments, "csv") ? &invocation->csv
                                                             : &invocation->toml,
                            error);
}

static int run_command(const struct command *command, struct invocation *invocation)
{
    struct error error;
    if (invocation->operands.count < command->least_operands || invocation->operands.count > command->most_operands) {
        log_error("too %s arguments; it is: %sresults %s %s",
                  invocation->operands.count < command->least_operands ? "few" : "many", command_name_prefix(""),
                  command->name, command->operands);
        return EXIT_BAD_INPUT;
    }
    invocation->database_path = database_path(invocation->database_path);
    if (!(invocation->database = database_open(invocation->database_path, command->mode, &error)))
        return log_exit(EXIT_BAD_INPUT, &error);
    return command->run(invocation);
}

static int dispatch(struct arguments arguments, struct invocation *invocation)
{
    const struct command *command = NULL;
    struct error error;
    while (arguments_next(&arguments)) {
        if (arguments_is_help(&arguments)) {
            print_help(command, stdout);
            return EXIT_DONE;
        }
        if (arguments_is(&arguments, "version")) {
            printf("Apiary %s (%s)\n", APIARY_VERSION, APIARY_COMMIT);
            return EXIT_DONE;
        }
        if (arguments.name[0] && !read_flag(command, invocation, &arguments, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
        if (!arguments.name[0] && command)
            *ARRAY_APPEND(invocation->operands) = arguments.typed;
        else if (!arguments.name[0] && !find_command(arguments.typed, &command, &error))
            return log_exit(EXIT_BAD_INPUT, &error);
        else if (!arguments.name[0])
            invocation->filter.limit = command->limit;
    }
    if (command)
        return run_command(command, invocation);
    print_help(NULL, stderr);
    return EXIT_BAD_INPUT;
}

int main(int count, char **arguments)
{
    standard_output_watch();
    struct invocation invocation = {.tolerance = NAN};
    int status = dispatch((struct arguments){.rest = arguments + (count > 0)}, &invocation);
    sqlite3_close(invocation.database);
    filter_free(&invocation.filter);
    free(invocation.operands.items);
    return standard_output_finish(status);
}
