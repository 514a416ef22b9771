#include "results/cohort.h"

#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

// Comparing more runs would take long and show nothing new.
#define SIDE_MAX_RUNS 5000
#define SELECTOR_KINDS "runs|label|commit|backend|scenario|workload|param"

static bool matches_any(sqlite3 *database, const char *kind, const char *value)
{
    struct error ignored;
    struct filter filter = {.limit = 1};
    json_t *rows = filter_add(&filter, kind, value, &ignored) ? filter_select(&filter, database, "", &ignored) : NULL;
    bool found = json_array_size(rows) > 0;
    json_decref(rows);
    filter_free(&filter);
    return found;
}

static bool add_terms(struct filter *filter, const char *selector, struct error *error)
{
    char *copy = duplicate_text(selector), *rest = copy;
    bool added = true;
    for (char *value; added && (value = strsep(&rest, "+"));) {
        const char *kind = strsep(&value, ":");
        int index = text_choice_index(SELECTOR_KINDS, kind);
        added = value && index >= 0 && span_equal(text_choice_at(SELECTOR_KINDS, index), span_of_text(kind))
                    ? filter_add(filter, kind, value, error)
                    : FAIL(error, "no run, label, commit or backend is called \"%s\"", selector);
    }
    free(copy);
    return added;
}

static bool add_selector(struct filter *filter, sqlite3 *database, const char *selector, struct error *error)
{
    static const char *const KINDS[] = {"runs", "label", "backend", "commit"};
    for (size_t i = 0; i < COUNT_OF(KINDS); i++)
        if ((strcmp(KINDS[i], "commit") != 0 || strlen(selector) >= 4) && matches_any(database, KINDS[i], selector))
            return filter_add(filter, KINDS[i], selector, error);
    return add_terms(filter, selector, error);
}

struct cohort_metric *cohort_find_metric(const struct cohort *cohort, const char *name)
{
    for (size_t i = 0; i < cohort->metrics.count; i++)
        if (strcmp(cohort->metrics.items[i].name, name) == 0)
            return &cohort->metrics.items[i];
    return NULL;
}

static bool add_metrics(struct cohort *cohort, sqlite3_stmt *statement, int64_t id)
{
    sqlite3_bind_int64(statement, 1, id);
    for (size_t row = 0; sqlite3_step(statement) == SQLITE_ROW; row++) {
        const char *name = (const char *)sqlite3_column_text(statement, 0);
        bool is_at_same_index = row < cohort->metrics.count && strcmp(cohort->metrics.items[row].name, name) == 0;
        struct cohort_metric *metric =
            is_at_same_index ? &cohort->metrics.items[row] : cohort_find_metric(cohort, name);
        if (!metric) {
            metric = ARRAY_APPEND(cohort->metrics);
            *metric = (struct cohort_metric){duplicate_text(name),
                                             unit_named((const char *)sqlite3_column_text(statement, 2))};
        }
        samples_add(&metric->samples, sqlite3_column_double(statement, 1));
    }
    return sqlite3_reset(statement) == SQLITE_OK;
}

// `positions` maps a backend and its settings to the index of their cohort.
static struct cohort *cohort_for(struct side *side, json_t *positions, const json_t *row)
{
    struct buffer key = {0};
    buffer_print(&key, "%s %s", json_text_at(row, "backend"), json_text_at(row, "settings"));
    if (!json_object_get(positions, buffer_text(&key))) {
        json_object_set_new(positions, buffer_text(&key), json_integer((json_int_t)side->cohorts.count));
        *ARRAY_APPEND(side->cohorts) = (struct cohort){duplicate_text(json_text_at(row, "settings")),
                                                       duplicate_text(json_text_at(row, "backend"))};
    }
    struct cohort *cohort = &side->cohorts.items[json_integer_value(json_object_get(positions, buffer_text(&key)))];
    buffer_free(&key);
    return cohort;
}

static bool sort_into_cohorts(struct side *side, sqlite3 *database, const json_t *rows, struct error *error)
{
    sqlite3_stmt *statement;
    bool sorted = sqlite3_prepare_v2(database, "SELECT name, value, unit FROM metrics WHERE run_id = ?", -1, &statement,
                                     NULL) == SQLITE_OK;
    json_t *positions = json_object();
    for (size_t i = 0; sorted && i < json_array_size(rows); i++) {
        const json_t *row = json_array_get(rows, i);
        struct cohort *cohort = cohort_for(side, positions, row);
        bool is_ok = strcmp(json_text_at(row, "status"), "ok") == 0;
        cohort->last_id = row_id(row);
        cohort->ok_runs += is_ok;
        cohort->failed_runs += !is_ok;
        // A simulated result does not depend on the machine.
        if (strcmp(cohort->backend, "sim") != 0) {
            json_object_set_new(side->machines, json_text_at(row, "machine"), json_true());
            json_object_set_new(side->devices, json_text_at(row, "device"), json_true());
        }
        sorted = !is_ok || add_metrics(cohort, statement, row_id(row));
    }
    if (!sorted)
        database_fail(database, error);
    sqlite3_finalize(statement);
    json_decref(positions);
    return sorted;
}

bool side_load(struct side *side, sqlite3 *database, const char *selector, const struct filter *common,
               struct error *error)
{
    *side = (struct side){.machines = json_object(), .devices = json_object()};
    struct filter filter = filter_copy(common);
    filter.limit = filter.limit > 0 ? filter.limit : SIDE_MAX_RUNS;
    json_t *rows = !add_selector(&filter, database, selector, error)
                       ? NULL
                       : filter_select(&filter, database,
                                       ", backend, status, machine, device, workload || ' ' || ifnull(scenario, '') || "
                                       "' ' || iif(security = 'none', 'security=none ', '') ||"
                                       " ifnull((SELECT settings FROM run_settings WHERE run_id = id), '') AS settings",
                                       error);
    side->is_truncated = (double)json_array_size(rows) == filter.limit;
    bool loaded = rows && (json_array_size(rows) > 0 || FAIL(error, "no run matches \"%s\"", selector)) &&
                  sort_into_cohorts(side, database, rows, error);
    json_decref(rows);
    filter_free(&filter);
    return loaded;
}

void side_free(struct side *side)
{
    for (struct cohort *cohort = side->cohorts.items; cohort < side->cohorts.items + side->cohorts.count; cohort++) {
        for (size_t i = 0; i < cohort->metrics.count; i++) {
            free(cohort->metrics.items[i].name);
            samples_free(&cohort->metrics.items[i].samples);
        }
        free(cohort->metrics.items);
        free(cohort->settings);
        free(cohort->backend);
    }
    free(side->cohorts.items);
    json_decref(side->machines);
    json_decref(side->devices);
}
