// `results compare`: compares the metrics of two sets of runs, and can fail on a regression (--fail-if-worse).
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "results/cells.h"
#include "results/cohort.h"
#include "results/commands.h"
#include "results/mann_whitney.h"
#include "results/metric_info.h"
#include "results/record.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

#define SIGNIFICANCE 0.05

struct comparison {
    const struct invocation *invocation;
    size_t pairs, metrics_shown, regressions;
};

// Adds the keys of a scenario's TOML text as "table.key", with the entries of [[lists]] numbered. [params] is skipped,
// since the record has the parameters already.
static void add_scenario_keys(json_t *settings, const char *scenario)
{
    char *copy = duplicate_text(scenario ? scenario : ""), *rest = copy, table[64] = "", list[48] = "";
    int position = 0;
    for (char *line; (line = strsep(&rest, "\n"));) {
        char *equals = strstr(line, " = "), key[160];
        const char *name = line + strspn(line, "[");
        int length = (int)strcspn(name, "]");
        if (name == line + 2) {
            position = (int)strlen(list) == length && strncmp(list, name, (size_t)length) == 0 ? position + 1 : 0;
            snprintf(list, sizeof list, "%.*s", length, name);
            snprintf(table, sizeof table, "%s.%d.", list, position);
        } else if (name == line + 1) {
            snprintf(table, sizeof table, "%.*s.", length, name);
        } else if (equals && strcmp(table, "params.") != 0) {
            snprintf(key, sizeof key, "%s%.*s", table, (int)(equals - line), line);
            json_t *value = json_loads(equals + 3, JSON_DECODE_ANY, NULL);
            json_object_set_new(settings, key, value ? value : json_text(equals + 3));
        }
    }
    json_object_del(settings, "seed");
    free(copy);
}

static json_t *settings_of(sqlite3 *database, const struct cohort *cohort)
{
    static const char *const RUN_COLUMNS[] = {"backend", "workload", "precision", "security", "git_commit"};
    struct error ignored;
    json_t *record = record_load(database, cohort->last_id, false, &ignored), *settings = json_object();
    for (size_t i = 0; i < COUNT_OF(RUN_COLUMNS); i++)
        if (json_text_at(record, RUN_COLUMNS[i]))
            json_object_set(settings, RUN_COLUMNS[i], json_object_get(record, RUN_COLUMNS[i]));
    add_scenario_keys(settings, json_text_at(record, "effective_scenario"));
    json_object_update_missing(settings, json_object_get(record, "params"));
    if (cohort->ok_runs + cohort->failed_runs == 1)
        json_object_set(settings, "seed", json_object_get(record, "seed"));
    json_decref(record);
    return settings;
}

// Returns an object that maps each setting that differs to [A's value, B's value].
static json_t *list_differences(sqlite3 *database, const struct cohort *a, const struct cohort *b)
{
    json_t *of_a = settings_of(database, a), *of_b = settings_of(database, b), *all = json_copy(of_a),
           *differences = json_object(), *value;
    const char *name;
    json_object_update(all, of_b);
    json_object_foreach (all, name, value)
        if (!json_equal(json_object_get(of_a, name), json_object_get(of_b, name)))
            json_object_set_new(differences, name,
                                json_pack("[O?, O?]", json_object_get(of_a, name), json_object_get(of_b, name)));
    json_decref(of_a);
    json_decref(of_b);
    json_decref(all);
    return differences;
}

static bool is_listed(const char *patterns, const char *name)
{
    char *copy = duplicate_text(patterns), *rest = copy;
    bool listed = false;
    for (const char *pattern; !listed && (pattern = strsep(&rest, ","));)
        listed = fnmatch(pattern, name, 0) == 0;
    free(copy);
    return listed;
}

static double divide(double b, double a)
{
    return a == b ? 1 : b / a;
}

static json_t *compare_metric(const struct invocation *invocation, struct cohort_metric *a, struct cohort_metric *b)
{
    double of_a = samples_median(&a->samples), of_b = samples_median(&b->samples), ratio = divide(of_b, of_a);
    bool has_spread = a->samples.values.count > 1 || b->samples.values.count > 1;
    double p = MIN(a->samples.values.count, b->samples.values.count) >= MANN_WHITNEY_MIN_SAMPLES
                   ? mann_whitney_p(&a->samples, &b->samples)
                   : NAN;
    int direction = metric_direction(a->name);
    const char *verdict = of_a == of_b                       ? "same"
                          : p > SIGNIFICANCE                 ? "unclear"
                          : direction == 0                   ? "differs"
                          : (of_b > of_a) == (direction > 0) ? "better"
                                                             : "worse";
    // --fail-if-worse ignores the metrics that one stall of the machine can decide, unless --metric names them.
    bool is_gated = invocation->metrics ||
                    !(metric_is_of_process(a->name) || is_listed("*_max_s,*_p99_s,server_startup*", a->name));
    return json_pack(
        "{s:o, s:o, s:s, s:o, s:o, s:o, s:o, s:s, s:b}", "a", json_plain_number(of_a), "b", json_plain_number(of_b),
        "unit", unit_name(a->unit), "ratio", json_plain_number(ratio), "ratio_low",
        json_plain_number(has_spread ? divide(samples_quantile(&b->samples, 0.25), samples_quantile(&a->samples, 0.75))
                                     : NAN),
        "ratio_high",
        json_plain_number(has_spread ? divide(samples_quantile(&b->samples, 0.75), samples_quantile(&a->samples, 0.25))
                                     : NAN),
        "p", json_plain_number(p), "verdict", verdict, "fails_gate",
        is_gated && strcmp(verdict, "worse") == 0 && fabs(ratio - 1) > invocation->tolerance);
}

static struct short_text format_at(const json_t *object, const char *key, enum unit unit)
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? unit_format(unit, json_number_value(value)) : (struct short_text){"-"};
}

static void print_pair(const json_t *pair, const struct cohort *a, const struct cohort *b, bool is_one_of_several)
{
    struct text_table text_table = {.columns = 3};
    const char *name;
    json_t *value;
    if (is_one_of_several)
        printf("== %s\n", a->settings);
    printf("A: %zu ok, %zu not; B: %zu ok, %zu not\n\n", a->ok_runs, a->failed_runs, b->ok_runs, b->failed_runs);
    json_object_foreach (json_object_get(pair, "differences"), name, value) {
        for (int i = 0; text_table.cells.count < text_table.columns; i++)
            text_table_add(&text_table, "%.*s", (int)text_choice_at("differs|A|B", i).size,
                           text_choice_at("differs|A|B", i).data);
        text_table_add(&text_table, "%s", name);
        cell_add_to_table(&text_table, json_array_get(value, 0));
        cell_add_to_table(&text_table, json_array_get(value, 1));
    }
    text_table_print(&text_table, stdout, "");
    puts(json_object_size(json_object_get(pair, "differences")) ? "" : "No parameter differs.\n");
    static const char *const TITLES[] = {"metric", "A", "B", "B/A", "spread", "p", "B is"};
    text_table = (struct text_table){.columns = COUNT_OF(TITLES)};
    for (size_t i = 0; i < COUNT_OF(TITLES); i++)
        text_table_add(&text_table, "%s", TITLES[i]);
    json_object_foreach (json_object_get(pair, "metrics"), name, value) {
        if (json_number_value(json_object_get(value, "a")) == 0 && json_number_value(json_object_get(value, "b")) == 0)
            continue;
        text_table_add(&text_table, "%s", name);
        text_table_add(&text_table, "%s", format_at(value, "a", unit_named(json_text_at(value, "unit"))).text);
        text_table_add(&text_table, "%s", format_at(value, "b", unit_named(json_text_at(value, "unit"))).text);
        text_table_add(&text_table, "%s", format_at(value, "ratio", UNIT_NUMBER).text);
        if (json_is_null(json_object_get(value, "ratio_low")))
            text_table_add(&text_table, "-");
        else
            text_table_add(&text_table, "%s to %s", format_at(value, "ratio_low", UNIT_NUMBER).text,
                           format_at(value, "ratio_high", UNIT_NUMBER).text);
        text_table_add(&text_table, "%s", format_at(value, "p", UNIT_NUMBER).text);
        text_table_add(&text_table, "%s%s", json_text_at(value, "verdict"),
                       json_is_true(json_object_get(value, "fails_gate")) ? ", past the limit" : "");
    }
    text_table_print(&text_table, stdout, "");
    if (is_one_of_several)
        putchar('\n');
}

static void compare_pair(struct comparison *comparison, const struct cohort *a, const struct cohort *b,
                         bool is_one_of_several)
{
    const struct invocation *invocation = comparison->invocation;
    json_t *metrics = json_object();
    for (struct cohort_metric *metric = a->metrics.items; metric < a->metrics.items + a->metrics.count; metric++) {
        struct cohort_metric *other = cohort_find_metric(b, metric->name);
        if (!other || (invocation->metrics && !is_listed(invocation->metrics, metric->name)))
            continue;
        json_t *result = compare_metric(invocation, metric, other);
        comparison->regressions += json_is_true(json_object_get(result, "fails_gate"));
        comparison->metrics_shown++;
        json_object_set_new(metrics, metric->name, result);
    }
    if (b->failed_runs * (a->ok_runs + a->failed_runs) > a->failed_runs * (b->ok_runs + b->failed_runs)) {
        log_warning("a larger share of B's runs than of A's did not end well: %s", b->settings);
        comparison->regressions += !isnan(invocation->tolerance);
    }
    json_t *pair = json_pack("{s:s, s:[I, I], s:o, s:o}", "settings", a->settings, "runs", (json_int_t)a->ok_runs,
                             (json_int_t)b->ok_runs, "differences", list_differences(invocation->database, a, b),
                             "metrics", metrics);
    if (invocation->json)
        record_print_json(pair);
    else
        print_pair(pair, a, b, is_one_of_several);
    json_decref(pair);
    comparison->pairs++;
}

static void warn_if_mixed(const char *things, json_t *of_a, json_t *of_b)
{
    json_t *all = json_copy(of_a), *value;
    json_object_update(all, of_b);
    struct buffer list = {0};
    const char *name;
    json_object_foreach (all, name, value)
        buffer_print(&list, "\n  %s: %s",
                     !json_object_get(of_b, name)   ? "A"
                     : !json_object_get(of_a, name) ? "B"
                                                    : "both",
                     name);
    if (json_object_size(all) > 1)
        log_warning("the %s differ:%s", things, buffer_text(&list));
    buffer_free(&list);
    json_decref(all);
}

static bool has_backend(const struct side *side, const char *backend)
{
    for (size_t i = 0; i < side->cohorts.count; i++)
        if (strcmp(side->cohorts.items[i].backend, backend) == 0)
            return true;
    return false;
}

// If each side has one cohort, those two are compared whatever their settings. Otherwise cohorts with equal settings
// are paired.
static bool compare_sides(struct comparison *comparison, const struct side *a, const struct side *b,
                          struct error *error)
{
    bool are_single = a->cohorts.count == 1 && b->cohorts.count == 1;
    warn_if_mixed("machines", a->machines, b->machines);
    warn_if_mixed("devices", a->devices, b->devices);
    if (a->is_truncated || b->is_truncated)
        log_info("only the newest runs of each side are compared; --limit takes more");
    for (const struct cohort *x = a->cohorts.items; x < a->cohorts.items + a->cohorts.count; x++) {
        bool keeps_backend = has_backend(b, x->backend);
        for (const struct cohort *y = b->cohorts.items; y < b->cohorts.items + b->cohorts.count; y++)
            if (are_single ||
                (strcmp(x->settings, y->settings) == 0 && (!keeps_backend || strcmp(x->backend, y->backend) == 0)))
                compare_pair(comparison, x, y, !are_single);
    }
    if (comparison->pairs == 0)
        return FAIL(error,
                    "A has runs of %zu settings and B of %zu, and none is in both; narrow them down, as with "
                    "--scenario or --param",
                    a->cohorts.count, b->cohorts.count);
    if (comparison->pairs < MAX(a->cohorts.count, b->cohorts.count))
        log_warning("A has runs of %zu settings and B of %zu; only the %zu in both were compared", a->cohorts.count,
                    b->cohorts.count, comparison->pairs);
    return comparison->metrics_shown > 0 || comparison->regressions > 0 ||
           FAIL(error, "the runs that ended well have no metric in common%s",
                comparison->invocation->metrics ? " that --metric names" : "");
}

int results_compare(const struct invocation *invocation)
{
    struct error error;
    struct comparison comparison = {invocation};
    struct side a = {0}, b = {0};
    bool compared = side_load(&a, invocation->database, invocation->operands.items[0], &invocation->filter, &error) &&
                    side_load(&b, invocation->database, invocation->operands.items[1], &invocation->filter, &error) &&
                    compare_sides(&comparison, &a, &b, &error);
    side_free(&a);
    side_free(&b);
    if (!compared)
        return log_exit(EXIT_BAD_INPUT, &error);
    if (comparison.regressions == 0)
        return EXIT_DONE;
    fflush(stdout);
    log_error("B is worse than A by more than %s", unit_format(UNIT_FRACTION, invocation->tolerance).text);
    return EXIT_FAILED;
}
