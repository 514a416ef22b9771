#include "cli/common/plan.h"

#include "base/digest.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/text.h"
#include "results/key_names.h"
#include "results/record.h"
#include "results/version.h"
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

#include <stdlib.h>
#include <sys/stat.h>

#define POINTS_MAX 100000
#define RUNS_MAX 1000000

static json_t *describe_command(const struct plan *plan, char **arguments)
{
    struct buffer command = {0}, machine = {0};
    buffer_print(&command, "%s", plan->backend->name);
    for (; *arguments; arguments++) {
        buffer_append_byte(&command, ' ');
        text_append_shell_word(&command, *arguments);
    }
    machine_describe(&machine);
    json_t *common = json_pack("{s:o, s:s, s:s, s:o, s:o}", "label", json_text(plan->options->label), "git_commit",
                               APIARY_COMMIT, "version", APIARY_VERSION, "machine", json_text(buffer_text(&machine)),
                               "command", json_text(buffer_text(&command)));
    buffer_free(&command);
    buffer_free(&machine);
    return common;
}

static bool load_point(struct plan *plan, size_t index, const char *text, struct error *error)
{
    const struct command_options *options = plan->options;
    struct plan_point *point = &plan->points[index];
    for (size_t i = 0; i < options->overrides.count; i++)
        *ARRAY_APPEND(point->overrides) = options->overrides.items[i];
    size_t stride = plan->point_count;
    for (const struct sweep_axis *axis = options->axes.items; axis < options->axes.items + options->axes.count;
         axis++) {
        stride /= axis->values.count;
        *ARRAY_APPEND(point->overrides) =
            (struct override){axis->key, axis->values.items[index / stride % axis->values.count], axis->flag};
    }
    struct scenario_source source = {options->preset,        options->scenario_path, text,
                                     point->overrides.items, point->overrides.count, COMMAND_FLAGS};
    if (!scenario_load(&point->scenario, &source, error) ||
        !plan->backend->check(&point->scenario, &options->env, error))
        return false;
    plan->memory_bytes = MAX(plan->memory_bytes, plan->backend->memory_bytes(&point->scenario));
    if (!options->best || workload_metric(point->scenario.workload, options->best))
        return true;
    struct suggestion suggestion = {.typed = options->best};
    const struct metric_spec *lists[] = {point->scenario.workload->metrics, COMMON_METRICS};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct metric_spec *metric = lists[i]; metric->name; metric++)
            suggestion_offer(&suggestion, span_of_text(metric->name));
    error_set(error, "--best: the %s workload has no metric \"%s\"", point->scenario.workload->name, options->best);
    suggestion_append(&suggestion, "", error);
    return false;
}

bool plan_make(struct plan *plan, const struct command_options *options, const struct run_backend *backend,
               char **arguments, struct error *error)
{
    *plan = (struct plan){.options = options, .backend = backend, .repeat = (size_t)options->repeat};
    double points = 1;
    for (size_t i = 0; i < options->axes.count; i++)
        points *= (double)options->axes.items[i].values.count;
    if (points > POINTS_MAX || points * options->repeat > RUNS_MAX)
        return FAIL(error, "that is %.0f runs at %.0f points; one command makes %d runs at %d points at most",
                    points * options->repeat, points, RUNS_MAX, POINTS_MAX);
    plan->point_count = (size_t)points;
    plan->run_count = plan->point_count * plan->repeat;
    plan->points = NEW_ARRAY(struct plan_point, plan->point_count);
    plan->common = describe_command(plan, arguments);
    // A scenario that comes from a pipe can be read only once, so read it here for all points.
    struct arena arena = {0};
    struct stat status;
    const char *path = options->scenario_path, *text = NULL;
    bool loaded = !path || stat(path, &status) != 0 || !S_ISFIFO(status.st_mode) ||
                  (text = settings_read_file(&arena, path, error));
    for (size_t i = 0; loaded && i < plan->point_count; i++)
        loaded = load_point(plan, i, text, error);
    arena_free(&arena);
    return loaded;
}

struct scenario plan_scenario(const struct plan *plan, size_t run)
{
    struct scenario scenario = plan->points[run / plan->repeat].scenario;
    scenario.seed += run % plan->repeat;
    return scenario;
}

// Returns NULL if the field is unset.
static json_t *field_json(const struct field *field, const void *target)
{
    struct span text;
    switch (field->type) {
    case FIELD_QUANTITY:
    case FIELD_COUNT:
        return isfinite(field_number(field, target)) ? json_plain_number(field_number(field, target)) : NULL;
    case FIELD_BOOL:
        return json_boolean(*(const bool *)((const char *)target + field->offset));
    case FIELD_CHOICE:
    case FIELD_TEXT:
        text = field_text(field, target);
        return text.data ? json_stringn((const char *)text.data, text.size) : NULL;
    default:
        return NULL;
    }
}

// A quantity becomes a number in its base unit, so that a sweep over it can be sorted and plotted.
static json_t *override_json(const char *name, const struct override *override, json_t *units)
{
    const struct field *lists[] = {NETWORK_FIELDS, HOST_FIELDS,  LINK_FIELDS,
                                   PROFILE_FIELDS, FAULT_FIELDS, SCENARIO_FIELDS};
    const char *dot = strrchr(override->key, '.');
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        const struct field *field = fields_find(lists[i], dot ? dot + 1 : override->key);
        double value;
        struct error ignored;
        if (field && (field->type == FIELD_QUANTITY || field->type == FIELD_COUNT) &&
            unit_parse(field->unit, override->value, &value, &ignored)) {
            json_object_set_new(units, name, json_string(unit_name(field->unit)));
            return json_plain_number(value);
        }
    }
    return json_text(override->value);
}

// The seed and the workload have columns of their own. Runs that differ only in `stall_timeout` have the same setting.
static bool is_parameter(const char *name, bool is_swept)
{
    return text_choice_index("seed|workload", name) < 0 && (is_swept || strcmp(name, "stall_timeout") != 0);
}

static json_t *describe_params(const struct plan *plan, const struct plan_point *point, json_t *units)
{
    json_t *params = json_object();
    for (const struct field *field = point->scenario.workload->params; field->name; field++) {
        json_object_set_new(params, field->name, field_json(field, point->scenario.params));
        if (field->type == FIELD_QUANTITY || field->type == FIELD_COUNT)
            json_object_set_new(units, field->name, json_string(unit_name(field->unit)));
    }
    struct arena arena = {0};
    for (size_t i = 0; i < point->overrides.count; i++) {
        const struct override *override = &point->overrides.items[i];
        const char *name = key_recorded_name(&arena, override->key);
        bool is_swept = i >= plan->options->overrides.count;
        // A workload's parameter is there already, unless it has no finite value.
        if (fields_find(point->scenario.workload->params, name) ? is_swept && !json_object_get(params, name)
                                                                : is_parameter(name, is_swept))
            json_object_set_new(params, name, override_json(name, override, units));
    }
    arena_free(&arena);
    return params;
}

json_t *plan_record(const struct plan *plan, size_t run)
{
    struct scenario scenario = plan_scenario(plan, run);
    struct buffer text = {0};
    json_t *units = json_object();
    json_t *record =
        json_pack("{s:n, s:s, s:s, s:o, s:n, s:I, s:n, s:o, s:{}, s:o}", "run_id", "backend", plan->backend->name,
                  "workload", scenario.workload->name, "scenario", json_text(scenario.name), "status", "seed",
                  (json_int_t)scenario.seed, "fingerprint", "params",
                  describe_params(plan, &plan->points[run / plan->repeat], units), "metrics", "units", units);
    json_object_update(record, plan->common);
    struct arena arena = {0};
    for (size_t i = 0; i < plan->options->axes.count; i++)
        buffer_print(&text, "%s%s", i ? "," : "", key_recorded_name(&arena, plan->options->axes.items[i].key));
    arena_free(&arena);
    if (text.size)
        json_object_set_new(record, "swept", json_text(buffer_text(&text)));
    text.size = 0;
    scenario_write(&scenario, &text);
    json_object_set_new(record, "effective_scenario", json_text(buffer_text(&text)));
    buffer_free(&text);
    record_stamp(record);
    return record;
}

void plan_digest(const struct plan *plan, struct buffer *text)
{
    const struct command_options *options = plan->options;
    struct buffer part = {0};
    uint8_t digest[SHA256_BYTES] = {0};
    const char *words[] = {plan->backend->name, APIARY_COMMIT,          options->label,
                           options->env.device, options->env.precision, options->env.security};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        buffer_print(&part, "%s\n", words[i] ? words[i] : "");
    buffer_print(&part, "%zu %u/%u\n", plan->repeat, options->shard.index, options->shard.count);
    for (size_t i = 0; i < plan->point_count; i++) {
        scenario_write(&plan->points[i].scenario, &part);
        digest_sha256(digest, span_of(digest, sizeof digest), buffer_span(&part));
        part.size = 0;
    }
    buffer_free(&part);
    for (size_t i = 0; i < sizeof digest; i++)
        buffer_print(text, "%02x", digest[i]);
}

void plan_free(struct plan *plan)
{
    for (size_t i = 0; i < plan->point_count; i++) {
        scenario_free(&plan->points[i].scenario);
        free(plan->points[i].overrides.items);
    }
    free(plan->points);
    json_decref(plan->common);
}
