// Reads a scenario's top-level keys and [params]. fields.c parses each key, and scenario.h lists the other tables.
#include "base/text.h"
#include "results/key_names.h"
#include "scenarios/loader/presets.h"
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"

#include <stdlib.h>
#include <unistd.h>

#define SEED_ALIAS "random_seed"
#define EXTENSION ".toml"

const struct field SCENARIO_FIELDS[] = {
    {"workload", FIELD_OTHER},
    {COUNT_FIELD("seed", struct scenario, seed), .fallback = "1"},
    {TYPED_FIELD("payload", FIELD_CHOICE, struct scenario, payload), .choices = PAYLOAD_MODES, .fallback = "auto"},
    {QUANTITY_FIELD("stall_timeout", struct scenario, stall_timeout_s, UNIT_SECONDS), .fallback = "10 min",
     .least = 0.1},
    {TYPED_FIELD("colocated", FIELD_BOOL, struct scenario, colocated), .fallback = "false"},
    {TYPED_FIELD("part_by_part", FIELD_BOOL, struct scenario, part_by_part), .fallback = "false"},
    {TYPED_FIELD("stock", FIELD_BOOL, struct scenario, stock), .fallback = "false"},
    {IO_THREADS_FIELD(struct scenario, io_threads)},
    {"profile", FIELD_OTHER},
    {"params", FIELD_OTHER},
    {"network", FIELD_OTHER},
    {"hosts", FIELD_OTHER},
    {"links", FIELD_OTHER},
    {"faults", FIELD_OTHER},
    {"expect", FIELD_OTHER},
    {0},
};

static const struct preset *find_preset(struct arena *arena, const char *name, struct error *error)
{
    size_t length = strlen(name);
    if (length > strlen(EXTENSION) && strcmp(name + length - strlen(EXTENSION), EXTENSION) == 0)
        length -= strlen(EXTENSION);
    struct suggestion suggestion = {.typed = arena_text(arena, span_of(name, length))};
    for (const struct preset *preset = PRESETS; preset->name; preset++) {
        if (setting_keys_equal(preset->name, suggestion.typed))
            return preset;
        suggestion_offer(&suggestion, span_of_text(preset->name));
    }
    error_set(error, "there is no preset \"%s\"", suggestion.typed);
    suggestion_append(&suggestion, "", error);
    return NULL;
}

static struct setting *read_tree(struct scenario *scenario, const struct scenario_source *source, struct error *error)
{
    struct arena *arena = &scenario->arena;
    const char *path = source->path, *text = source->text;
    if (path && (text || strchr(path, '/') || access(path, F_OK) == 0)) {
        scenario->name = arena_text(arena, span_of_text(path));
        text = text ? text : settings_read_file(arena, path, error);
        return text ? settings_parse(arena, scenario->name, text, error) : NULL;
    }
    const struct preset *preset = find_preset(arena, path ? path : source->preset, error);
    if (!preset && path)
        error_prefix(error, "%s: no such file", path);
    if (!preset)
        return NULL;
    scenario->name = preset->name;
    return settings_parse(arena, arena_print(arena, "%s" EXTENSION, preset->name), preset->text, error);
}

static bool read_workload(struct scenario *scenario, const struct setting *root, const struct workload *const *more,
                          struct error *error)
{
    const struct setting *name = setting_find(root, "workload");
    int index;
    if (!name)
        return FAIL(error, "%s:1: the key \"workload\" is missing; put it first, as in workload = \"dht\"",
                    root->origin);
    if (!setting_expect(name, SETTING_SCALAR, error))
        return false;
    for (; more && *more; more++) {
        if (strcmp((*more)->name, name->text) == 0) {
            scenario->workload = *more;
            return true;
        }
    }
    if (!text_choose(WORKLOAD_NAMES, name->text, &index, error))
        return setting_blame(name, error);
    scenario->workload = WORKLOADS[index];
    return true;
}

// hivemind's benchmarks have the seed among their parameters, so params.random_seed is copied to the top-level `seed`.
static bool lift_seed(struct arena *arena, struct setting *root, struct error *error)
{
    const struct setting *alias = setting_find(setting_find(root, "params"), SEED_ALIAS);
    if (alias && setting_find(root, "seed"))
        return FAIL_AT(alias, error, "this is another name for the seed, which is set already");
    return !alias || (setting_expect(alias, SETTING_SCALAR, error) &&
                      setting_override(arena, root, "seed", alias->text, alias->origin, error));
}

static bool apply_override(struct arena *arena, struct setting *root, const struct override *override,
                           struct error *error)
{
    const char *key = override->key;
    if (setting_keys_equal(key, SEED_ALIAS) || setting_keys_equal(key, "params." SEED_ALIAS))
        key = "seed";
    else if (!strchr(key, '.') && !fields_find(SCENARIO_FIELDS, key))
        key = arena_print(arena, "params.%s", key);
    // A parameter's second name prevails over its first, so a value that was given under it has to change as well.
    const char *second_name = key_second_name(key_recorded_name(arena, key));
    struct setting *params = setting_find(root, "params");
    if (second_name && setting_find(params, second_name) &&
        !setting_override(arena, params, second_name, override->value, override->flag, error))
        return false;
    // The flags --profile and --io_threads apply to every host, even in a group that sets its own value.
    bool is_for_all = override->is_parameter_flag && text_choice_index("profile|io_threads", key) >= 0;
    const struct setting *groups = is_for_all ? setting_find(root, "hosts") : NULL;
    SETTING_EACH (group, groups)
        if (setting_find(group, key) && !setting_override(arena, group, key, override->value, override->flag, error))
            return false;
    return setting_override(arena, root, key, override->value, override->flag, error);
}

static bool check_flag(const struct workload *workload, const struct override *override, const char *other_flags,
                       struct error *error)
{
    if (!override->is_parameter_flag || strchr(override->key, '.') || fields_find(workload->params, override->key) ||
        fields_find(SCENARIO_FIELDS, override->key) || setting_keys_equal(override->key, SEED_ALIAS))
        return true;
    struct suggestion suggestion = {.typed = override->key};
    for (const struct field *field = workload->params; field->name; field++)
        suggestion_offer(&suggestion, span_of_text(field->name));
    for (int i = 0; other_flags && text_choice_at(other_flags, i).data; i++)
        suggestion_offer(&suggestion, text_choice_at(other_flags, i));
    error_set(error, "--%s is neither a flag nor a parameter of the %s workload", override->key, workload->name);
    suggestion_append(&suggestion, "--", error);
    return false;
}

// Catches the most common mistake: a parameter above the [params] line, or a top-level key below it.
static bool check_placement(const struct workload *workload, const struct setting *root, struct error *error)
{
    SETTING_EACH (setting, root)
        if (!fields_find(SCENARIO_FIELDS, setting->key) && fields_find(workload->params, setting->key))
            return FAIL_AT(setting, error, "unknown key here: it belongs under [params]");
    const struct setting *params = setting_find(root, "params");
    SETTING_EACH (setting, params)
        if (setting->key && fields_find(SCENARIO_FIELDS, setting->key) && !fields_find(workload->params, setting->key))
            return FAIL_AT(setting, error, "unknown key here: it belongs above the first [table]");
    return true;
}

static bool join_lists(struct scenario *scenario, const struct setting *table, struct error *error)
{
    SETTING_EACH (list, table) {
        const struct field *field = list->key ? fields_find(scenario->workload->params, list->key) : NULL;
        if (!field || !field->is_list || list->kind != SETTING_LIST)
            continue;
        list->text = "";
        SETTING_EACH (item, list) {
            if (!setting_expect(item, SETTING_SCALAR, error))
                return false;
            list->text = arena_print(&scenario->arena, "%s%s%s", list->text, *list->text ? "," : "", item->text);
        }
        list->kind = SETTING_SCALAR;
        list->first = list->last = NULL;
    }
    return true;
}

static bool read_params(struct scenario *scenario, const struct setting *root, struct error *error)
{
    const struct workload *workload = scenario->workload;
    const struct setting *table = setting_find(root, "params");
    scenario->params = arena_zeroed(&scenario->arena, workload->params_size);
    fields_unset(workload->params, scenario->params);
    if (!join_lists(scenario, table, error) || !fields_read(workload->params, table, scenario->params, error))
        return false;
    const char *faulty_key = "";
    if (workload->prepare(scenario->params, &scenario->peer_count, &faulty_key, error))
        return true;
    return setting_blame(setting_find(table, faulty_key) ? setting_find(table, faulty_key) : root, error);
}

static bool check_hosts(const struct scenario *scenario, const struct setting *root, struct error *error)
{
    return !scenario->workload->check_hosts || scenario->workload->check_hosts(scenario, error) ||
           setting_blame(setting_find(root, "hosts"), error);
}

static void list_model_keys(struct scenario *scenario, const struct setting *root)
{
    static const char *const KEYS[][2] = {
        {"network", "[network]"}, {"hosts", "[[hosts]]"}, {"links", "[[links]]"}, {"profile", "profile"}};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        if (setting_find(root, KEYS[i][0]))
            buffer_print(&scenario->model_keys, "%s%s", scenario->model_keys.size ? ", " : "", KEYS[i][1]);
}

bool scenario_load(struct scenario *scenario, const struct scenario_source *source, struct error *error)
{
    *scenario = (struct scenario){.io_threads = UNSET_COUNT};
    struct setting *root = read_tree(scenario, source, error);
    if (!root || !lift_seed(&scenario->arena, root, error))
        return false;
    for (size_t i = 0; i < source->override_count; i++)
        if (!apply_override(&scenario->arena, root, &source->overrides[i], error))
            return false;
    // If `workload` is missing, check the keys first: it may just be mistyped.
    if ((!setting_find(root, "workload") && !fields_read(SCENARIO_FIELDS, root, scenario, error)) ||
        !read_workload(scenario, root, source->more_workloads, error))
        return false;
    for (size_t i = 0; i < source->override_count; i++)
        if (!check_flag(scenario->workload, &source->overrides[i], source->other_flags, error))
            return false;
    list_model_keys(scenario, root);
    return check_placement(scenario->workload, root, error) && fields_read(SCENARIO_FIELDS, root, scenario, error) &&
           stock_set_params(scenario, root, error) && read_params(scenario, root, error) &&
           topology_read(scenario, root, error) && stock_set_costs(scenario, error) &&
           check_hosts(scenario, root, error) && faults_read(scenario, root, error) &&
           expectations_read(scenario, root, error);
}

void scenario_write(const struct scenario *scenario, struct buffer *text)
{
    buffer_print(text, "workload = \"%s\"\n", scenario->workload->name);
    fields_write(SCENARIO_FIELDS, scenario, "\n", text);
    topology_write(&scenario->topology, text);
    buffer_print(text, "\n[params]\n");
    fields_write(scenario->workload->params, scenario->params, "\n", text);
    faults_write(scenario, text);
    expectations_write(scenario, text);
}

void scenario_free(struct scenario *scenario)
{
    for (size_t i = 0; i < scenario->faults.count; i++) {
        peer_set_free(&scenario->faults.items[i].named);
        peer_set_free(&scenario->faults.items[i].others);
        free(scenario->faults.items[i].trace.items);
    }
    free(scenario->faults.items);
    free(scenario->expectations.items);
    free(scenario->topology.groups.items);
    free(scenario->topology.regions.items);
    free(scenario->topology.links.items);
    buffer_free(&scenario->model_keys);
    buffer_free(&scenario->warnings);
    arena_free(&scenario->arena);
}
