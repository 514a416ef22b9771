#include "cli/common/options.h"

#include "base/arguments.h"
#include "base/text.h"
#include "cli/common/launcher.h"
#include "results/key_names.h"
#include "scenarios/loader/sections.h"
#include "scenarios/runner/trace.h"
#include "scenarios/workloads/workload.h"

#include <stdlib.h>

const char COMMAND_FLAGS[] =
    "scenario|preset|list|seed|set|repeat|sweep|jobs|fresh|best|db|label|json|trace|trace_peers|trace_size|"
    "explain|stock|profile|colocated|io_threads|shard|rendezvous|rank_timeout|device|precision|security|increase_file_"
    "limit|help|"
    "version";

static bool is_boolean_parameter(const char *key)
{
    for (int i = 0; text_choice_at(WORKLOAD_NAMES, i).data; i++) {
        const struct field *field = fields_find(WORKLOADS[i]->params, key);
        if (field && field->type == FIELD_BOOL)
            return true;
    }
    const struct field *field = fields_find(SCENARIO_FIELDS, key);
    return field && field->type == FIELD_BOOL;
}

static bool read_parameter(struct command_options *options, struct arguments *arguments, struct error *error)
{
    const char *key = arena_print(&options->arena, "%s", arguments->name), *value = "true";
    const char *flag = arena_print(&options->arena, "--%s", key);
    if (strncmp(key, "no_", 3) == 0 && is_boolean_parameter(key + 3) && !arguments->inline_value) {
        key += 3;
        value = "false";
    } else if (arguments_has_value(arguments) || !is_boolean_parameter(key)) {
        bool is_known = false;
        for (int i = 0; text_choice_at(WORKLOAD_NAMES, i).data; i++)
            is_known |= fields_find(WORKLOADS[i]->params, key) != NULL;
        if (!arguments_text(arguments, &value, error))
            return (is_known || arguments_is(arguments, "seed") || arguments_is(arguments, "profile") ||
                    arguments_is(arguments, "io_threads"))
                       ? false
                       : arguments_reject(arguments, COMMAND_FLAGS, error);
    }
    *ARRAY_APPEND(options->overrides) = (struct override){key, value, flag, true};
    return true;
}

static bool read_assignment(struct command_options *options, struct arguments *arguments, struct override *assignment,
                            struct error *error)
{
    const char *text;
    if (!arguments_text(arguments, &text, error))
        return false;
    size_t key_length = strcspn(text, "=");
    if (key_length == 0 || !text[key_length])
        return FAIL(error, "--%s takes key=value, as in --%s network.rtt=50ms; \"%s\" is not that", arguments->name,
                    arguments->name, text);
    char *key = text_trim(arena_text(&options->arena, span_of(text, key_length)));
    for (char *letter = key; *letter && *letter != '.'; letter++)
        *letter = *letter == '-' ? '_' : *letter;
    *assignment = (struct override){key, text + key_length + 1, arena_print(&options->arena, "--%s", arguments->name)};
    return true;
}

static bool read_axis(struct command_options *options, struct arguments *arguments, struct error *error)
{
    struct override assignment;
    if (!read_assignment(options, arguments, &assignment, error))
        return false;
    for (size_t i = 0; i < options->axes.count; i++)
        if (strcmp(key_recorded_name(&options->arena, options->axes.items[i].key),
                   key_recorded_name(&options->arena, assignment.key)) == 0)
            return FAIL(error, "--sweep names %s twice", assignment.key);
    struct sweep_axis *axis = ARRAY_APPEND(options->axes);
    *axis = (struct sweep_axis){assignment.key, assignment.flag};
    char *rest = arena_print(&options->arena, "%s", assignment.value);
    for (char *value; (value = strsep(&rest, ","));) {
        *ARRAY_APPEND(axis->values) = value = text_trim(value);
        if (!*value)
            return FAIL(error, "--sweep %s=%s has an empty value", axis->key, assignment.value);
    }
    return true;
}

static bool read_trace_size(struct command_options *options, struct arguments *arguments, struct error *error)
{
    static const struct field FIELD = {QUANTITY_FIELD("trace_size", struct command_options, trace_bytes, UNIT_BYTES),
                                       .least = TRACE_LEAST_BYTES, .most = 1e15, .endless = true};
    const char *text;
    return arguments_text(arguments, &text, error) &&
           (field_parse(&FIELD, text, options, error) || FAIL_WITHIN(error, "--trace_size"));
}

static bool read_flag(struct command_options *options, struct arguments *arguments, struct error *error)
{
    const struct {
        const char *name, **text;
    } TEXTS[] = {
        {"scenario", &options->scenario_path},
        {"preset", &options->preset},
        {"db", &options->database_path},
        {"label", &options->label},
        {"best", &options->best},
        {"trace", &options->trace_path},
        {"trace_peers", &options->trace_peers},
        {"shard", &options->shard_flag},
        {"rendezvous", &options->rendezvous},
        {"device", &options->env.device},
        {"precision", &options->env.precision},
        {"security", &options->env.security},
    };
    bool ignored;
    const struct {
        const char *name;
        bool *value;
    } SWITCHES[] = {
        {"json", &options->json},       {"list", &options->list},          {"help", &options->help},
        {"h", &options->help},          {"version", &options->version},    {"fresh", &options->fresh},
        {"explain", &options->explain}, {"increase_file_limit", &ignored},
    };
    for (size_t i = 0; i < COUNT_OF(TEXTS); i++)
        if (arguments_is(arguments, TEXTS[i].name))
            return (text_choice_index("scenario|db|trace", TEXTS[i].name) >= 0 ? arguments_path : arguments_text)(
                arguments, TEXTS[i].text, error);
    for (size_t i = 0; i < COUNT_OF(SWITCHES); i++)
        if (arguments_is(arguments, SWITCHES[i].name))
            return arguments_switch(arguments, SWITCHES[i].value, error);
    if (arguments_is(arguments, "repeat"))
        return arguments_quantity(arguments, UNIT_COUNT, 1, 1e6, &options->repeat, error);
    if (arguments_is(arguments, "jobs"))
        return arguments_quantity(arguments, UNIT_COUNT, 1, 1024, &options->jobs, error);
    if (arguments_is(arguments, "rank_timeout"))
        return arguments_quantity(arguments, UNIT_SECONDS, 0.5, 1e6, &options->env.launch.timeout_s, error);
    if (arguments_is(arguments, "trace_size"))
        return read_trace_size(options, arguments, error);
    if (arguments_is(arguments, "set"))
        return read_assignment(options, arguments, ARRAY_APPEND(options->overrides), error);
    if (arguments_is(arguments, "sweep"))
        return read_axis(options, arguments, error);
    if (!arguments->name[0])
        return FAIL(error, "unexpected argument \"%s\"; a file goes after --scenario, and a preset after --preset",
                    arguments->typed);
    return read_parameter(options, arguments, error);
}

static bool read_cluster(struct command_options *options, const struct run_backend *backend, struct error *error)
{
    struct launch *launch = &options->env.launch;
    if (!backend->takes_ranks && options->rendezvous)
        return FAIL(error,
                    "--rendezvous belongs to `real`; a simulation runs in one process, and --shard divides a sweep");
    if (backend->takes_ranks && !launcher_read(launch, options->rendezvous, error))
        return false;
    // Never resume a sweep with several ranks: only rank 0 has the database, so the others could not know which runs to
    // skip.
    options->fresh |= launch->rank_count > 1;
    if (options->trace_path && launch->rank > 0)
        options->trace_path = arena_print(&options->arena, "%s.rank%u", options->trace_path, launch->rank);
    // A single run is not sharded unless --shard is given: each task of a Slurm array may be making its own run.
    options->shard = (struct shard){0, 1};
    return (!options->shard_flag && options->repeat == 1 && !options->axes.count) ||
           shard_choose(&options->shard, options->shard_flag, error);
}

bool command_options_parse(struct command_options *options, const struct run_backend *backend, char **argument_list,
                           struct error *error)
{
    *options = (struct command_options){.repeat = 1, .env.launch.timeout_s = 60};
    for (struct arguments arguments = {.rest = argument_list}; arguments_next(&arguments);)
        if (!read_flag(options, &arguments, error))
            return false;
    if (options->help || options->list || options->version)
        return true;
    if (options->explain && backend->takes_ranks)
        return FAIL(error, "--explain belongs to `sim`, which applies a scenario's hosts and links");
    if (options->scenario_path && options->preset)
        return FAIL(error, "give --scenario or --preset, and not both");
    if (!options->scenario_path && !options->preset)
        return FAIL(
            error,
            "say what to run, with --scenario FILE or --preset NAME; --list names the presets, and --help the flags");
    if ((options->trace_peers || options->trace_bytes > 0) && !options->trace_path)
        return FAIL(error, "--%s needs --trace FILE", options->trace_peers ? "trace_peers" : "trace_size");
    options->trace_bytes = options->trace_bytes > 0 ? options->trace_bytes : TRACE_DEFAULT_BYTES;
    if (options->trace_path && (options->repeat > 1 || options->axes.count))
        return FAIL(error, "--trace records one run, so it cannot go with --repeat or --sweep");
    return read_cluster(options, backend, error);
}

void command_options_free(struct command_options *options)
{
    for (size_t i = 0; i < options->axes.count; i++)
        free(options->axes.items[i].values.items);
    free(options->axes.items);
    free(options->overrides.items);
    arena_free(&options->arena);
}
