// `results list` and `results show`.
#include "base/command_name.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "results/cells.h"
#include "results/commands.h"
#include "results/metric_info.h"
#include "results/record.h"

#include <errno.h>
#include <stdlib.h>

static void add_list_row(struct text_table *text_table, const json_t *record)
{
    static const char *const COLUMNS[] = {"run_id", "started_at", "backend", "scenario", "seed", "status", "label"};
    for (size_t i = 0; i < COUNT_OF(COLUMNS) && text_table->cells.count < text_table->columns; i++)
        text_table_add(text_table, "%s", COLUMNS[i]);
    if (text_table->cells.count < text_table->columns)
        text_table_add(text_table, "result");
    for (size_t i = 0; i < COUNT_OF(COLUMNS); i++)
        cell_add_to_table(text_table, json_object_get(record, COLUMNS[i]));
    const char *metric = record_main_metric(record);
    text_table_add(text_table, "%s %s", metric, record_format_metric(record, metric).text);
}

int results_list(const struct invocation *invocation)
{
    struct error error;
    json_t *rows = filter_select(&invocation->filter, invocation->database, "", &error), *record = rows;
    struct text_table text_table = {.columns = 8};
    size_t count = json_array_size(rows);
    for (size_t i = 0;
         i < count && (record = record_load(invocation->database, row_id(json_array_get(rows, i)), false, &error));
         i++) {
        if (invocation->json)
            record_print_json(record);
        else
            add_list_row(&text_table, record);
        json_decref(record);
    }
    json_decref(rows);
    text_table_print(&text_table, stdout, "");
    if (!record)
        return log_exit(EXIT_FAILED, &error);
    if (count == 0)
        log_info("no runs match");
    else if ((double)count == invocation->filter.limit)
        log_info("these are the newest %zu; --limit 0 shows all", count);
    return EXIT_DONE;
}

static void print_section(const char *title, const json_t *record, const char *part)
{
    struct text_table text_table = {.columns = 2};
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, part), name, value) {
        json_t *label = json_text(name);
        cell_add_to_table(&text_table, label);
        json_decref(label);
        if (strcmp(part, "metrics") == 0)
            text_table_add(&text_table, "%s", record_format_metric(record, name).text);
        else
            cell_add_to_table(&text_table, value);
    }
    printf("\n%s\n", title);
    text_table_print(&text_table, stdout, "  ");
}

// Appends the --device flag that selects the recorded devices, whose names look like "cuda:0 (...), cuda:2 (...)".
static void append_device_flag(struct buffer *command, const char *names)
{
    const char *gpu = strstr(names, "cuda:");
    buffer_print(command, " --device %s", gpu ? "cuda:" : "cpu");
    for (const char *separator = ""; gpu; gpu = strstr(gpu, "cuda:"), separator = ",") {
        gpu += strlen("cuda:");
        buffer_print(command, "%s%.*s", separator, (int)strspn(gpu, "0123456789"), gpu);
    }
}

// Prints a command that repeats the run. It reads the scenario from the database, since the original file may have
// changed or gone. The programs are named as this one was: after `apiary` or `./run`, within a folder, or alone.
static void print_repeat_command(const struct invocation *invocation, const json_t *record)
{
    const char *backend = json_text_at(record, "backend"), *security = json_text_at(record, "security");
    const char *device = json_text_at(record, "device"), *precision = json_text_at(record, "precision");
    if (!json_text_at(record, "effective_scenario") || text_choice_index("sim|real", backend) < 0)
        return;
    struct buffer command = {0};
    struct buffer folder = {0};
    const char *slash = strrchr(program_invocation_name, '/');
    if (slash) {
        buffer_append(&command, span_of(program_invocation_name, (size_t)(slash + 1 - program_invocation_name)));
        text_append_shell_word(&folder, buffer_text(&command));
        command.size = 0;
    }
    const char *prefix = command_name_prefix(buffer_text(&folder));
    buffer_print(&command, "%s%s --scenario <(%sresults show %lld --toml --db ", prefix, backend, prefix,
                 json_integer_value(json_object_get(record, "run_id")));
    text_append_shell_word(&command, invocation->database_path);
    buffer_print(&command, ")%s", security && strcmp(security, "none") == 0 ? " --security none" : "");
    if (device)
        append_device_flag(&command, device);
    if (precision && text_choice_index("tf32|bf16", precision) >= 0)
        buffer_print(&command, " --precision %s", precision);
    printf("\nTo repeat it\n  %s\n", buffer_text(&command));
    buffer_free(&folder);
    buffer_free(&command);
}

static void print_run(const struct invocation *invocation, const json_t *record)
{
    static const char *const RUN_COLUMNS[] = {"run_id",   "status",     "error",      "started_at", "backend",
                                              "workload", "scenario",   "seed",       "label",      "fingerprint",
                                              "payload",  "bottleneck", "device",     "precision",  "security",
                                              "machine",  "version",    "git_commit", "command"};
    struct text_table text_table = {.columns = 2};
    for (size_t i = 0; i < COUNT_OF(RUN_COLUMNS); i++) {
        if (!json_is_null(json_object_get(record, RUN_COLUMNS[i]))) {
            text_table_add(&text_table, "%s", RUN_COLUMNS[i]);
            cell_add_to_table(&text_table, json_object_get(record, RUN_COLUMNS[i]));
        }
    }
    const char *title = "notes";
    for (const char *rest = json_text_at(record, "notes"); rest && *rest; title = "") {
        size_t length = strcspn(rest, "\n");
        json_t *line = json_stringn_nocheck(rest, length);
        text_table_add(&text_table, "%s", title);
        cell_add_to_table(&text_table, line);
        json_decref(line);
        rest += length + (rest[length] == '\n');
    }
    text_table_print(&text_table, stdout, "");
    print_section("Parameters", record, "params");
    print_section("Metrics", record, "metrics");
    print_repeat_command(invocation, record);
}

static bool find_run(const struct invocation *invocation, int64_t *id, struct error *error)
{
    const char *name = invocation->operands.count ? invocation->operands.items[0] : "last";
    if (strcmp(name, "last") == 0) {
        json_t *rows = filter_select(&(struct filter){.limit = 1}, invocation->database, "", error);
        *id = row_id(json_array_get(rows, 0));
        json_decref(rows);
        return *id || FAIL(error, "the database holds no runs");
    }
    char *end;
    *id = strtoll(name, &end, 10);
    return (*name && !*end) || FAIL(error, "\"%s\" is neither the number of a run nor \"last\"", name);
}

int results_show(const struct invocation *invocation)
{
    struct error error;
    int64_t id;
    json_t *record =
        find_run(invocation, &id, &error) ? record_load(invocation->database, id, invocation->json, &error) : NULL;
    if (!record)
        return log_exit(EXIT_BAD_INPUT, &error);
    const char *scenario = json_text_at(record, "effective_scenario");
    bool shown = !invocation->toml || scenario ||
                 FAIL(&error, "run %lld is another program's, and has no scenario", (long long)id);
    if (invocation->json)
        record_print_json(record);
    else if (!invocation->toml)
        print_run(invocation, record);
    else if (scenario)
        fputs(scenario, stdout);
    json_decref(record);
    return shown ? EXIT_DONE : log_exit(EXIT_BAD_INPUT, &error);
}
