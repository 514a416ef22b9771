// `results export`, `results import` and `results merge`: move runs out of and into a database.
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "results/cells.h"
#include "results/commands.h"
#include "results/record.h"

#include <stdlib.h>

struct import_counts {
    size_t added, known;
};

// Returns the CSV columns. Each has a `name`, and a `part` ("params" or "metrics") unless it is a column of `runs`.
static json_t *list_columns(sqlite3 *database, const json_t *runs, struct error *error)
{
    static const char *const RUN_COLUMNS[] = {"run_id",  "started_at", "backend",   "workload",    "scenario",
                                              "seed",    "status",     "label",     "fingerprint", "git_commit",
                                              "machine", "device",     "precision", "security",    "bottleneck"};
    struct buffer ids = {0};
    json_append(&ids, runs);
    json_t *columns = json_array();
    json_t *names =
        database_query(database,
                       "WITH chosen AS (SELECT json_extract(value, '$.id') FROM json_each(?))"
                       " SELECT 'params' AS part, name FROM params WHERE run_id IN chosen"
                       " UNION SELECT 'metrics', name FROM metrics WHERE run_id IN chosen ORDER BY part DESC, name",
                       json_pack("[s]", buffer_text(&ids)), error);
    buffer_free(&ids);
    for (size_t i = 0; i < COUNT_OF(RUN_COLUMNS); i++)
        json_array_append_new(columns, json_pack("{s:s}", "name", RUN_COLUMNS[i]));
    if (json_array_extend(columns, names) != 0) {
        json_decref(columns);
        columns = NULL;
    }
    json_decref(names);
    return columns;
}

// Prints the header row if `record` is NULL.
static void print_csv_row(const json_t *columns, const json_t *record)
{
    size_t i;
    json_t *column;
    json_array_foreach (columns, i, column) {
        const char *part = json_text_at(column, "part");
        const json_t *holder = part ? json_object_get(record, part) : record;
        cell_print_csv(record ? json_object_get(holder, json_text_at(column, "name")) : json_object_get(column, "name"),
                       i == 0);
    }
    putchar('\n');
}

int results_export(const struct invocation *invocation)
{
    struct error error;
    json_t *runs = filter_select(&invocation->filter, invocation->database, "", &error);
    json_t *columns = runs && !invocation->json ? list_columns(invocation->database, runs, &error) : NULL;
    bool exported = runs && (invocation->json || columns);
    if (columns)
        print_csv_row(columns, NULL);
    for (size_t i = 0; exported && i < json_array_size(runs); i++) {
        json_t *record = record_load(invocation->database, row_id(json_array_get(runs, i)), invocation->json, &error);
        exported = record != NULL;
        if (record && invocation->json)
            record_print_json(record);
        else if (record)
            print_csv_row(columns, record);
        json_decref(record);
    }
    json_decref(runs);
    json_decref(columns);
    return exported ? EXIT_DONE : log_exit(EXIT_FAILED, &error);
}

// Takes ownership of the record. Its sweep id is dropped, since it means nothing in another database.
static bool import_record(sqlite3 *database, json_t *record, struct import_counts *counts, struct error *error)
{
    bool added = false;
    json_object_del(record, "sweep_id");
    record_stamp(record);
    bool imported = record_insert(database, record, &added, error);
    counts->added += added;
    counts->known += !added;
    json_decref(record);
    return imported;
}

static bool check_record(const json_t *record, struct error *error)
{
    static const char *const REQUIRED[] = {"backend", "workload", "status"};
    int index;
    for (size_t i = 0; i < COUNT_OF(REQUIRED); i++)
        if (!json_text_at(record, REQUIRED[i]))
            return FAIL(error, "a run is an object with a text under \"%s\"", REQUIRED[i]);
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, "metrics"), name, value)
        if (!json_is_number(value))
            return FAIL(error, "the metric %s is not a number", name);
    return text_choose("ok|failed|interrupted", json_text_at(record, "status"), &index, error) ||
           FAIL_WITHIN(error, "status");
}

static bool import_line(sqlite3 *database, const char *line, struct import_counts *counts, struct error *error)
{
    json_error_t problem;
    json_t *record = json_loads(line, 0, &problem);
    if (!record)
        return FAIL(error, "this is not one line of JSON: %s", problem.text);
    if (check_record(record, error))
        return import_record(database, record, counts, error);
    json_decref(record);
    return false;
}

static bool import_text(sqlite3 *database, const char *name, char *text, struct import_counts *counts,
                        struct error *error)
{
    size_t number = 1;
    for (char *line; (line = strsep(&text, "\n")); number++)
        if (line[strspn(line, " \t\r")] && !import_line(database, line, counts, error))
            return FAIL_WITHIN(error, "%s:%zu", name, number);
    return true;
}

static int finish_import(const struct invocation *invocation, bool succeeded, const struct import_counts *counts,
                         struct error *error)
{
    if (!database_end(invocation->database, succeeded, error)) {
        error_append(error, "; nothing was added");
        return log_exit(EXIT_BAD_INPUT, error);
    }
    log_info("added %zu run%s to %s; %zu were there already", counts->added, counts->added == 1 ? "" : "s",
             invocation->database_path, counts->known);
    return EXIT_DONE;
}

// Reads all input first, so that a slow pipe does not hold the database's lock.
int results_import(const struct invocation *invocation)
{
    const char *path = invocation->operands.count && strcmp(invocation->operands.items[0], "-") != 0
                           ? invocation->operands.items[0]
                           : "/dev/stdin";
    struct error error;
    struct import_counts counts = {0};
    struct buffer text = {0};
    bool imported = buffer_read_file(&text, path, 8 * GIB, &error);
    text_decode_file(&text);
    imported = imported && database_begin(invocation->database, &error) &&
               import_text(invocation->database, path, buffer_text(&text), &counts, &error);
    buffer_free(&text);
    return finish_import(invocation, imported, &counts, &error);
}

static bool merge_one(sqlite3 *database, const char *path, struct import_counts *counts, struct error *error)
{
    sqlite3 *source = database_open(path, DATABASE_READ, error);
    if (source && strcmp(sqlite3_db_filename(source, "main"), sqlite3_db_filename(database, "main")) == 0) {
        sqlite3_close(source);
        return true;
    }
    json_t *runs = source ? filter_select(&(struct filter){0}, source, "", error) : NULL;
    bool merged = runs != NULL;
    for (size_t i = 0; merged && i < json_array_size(runs); i++) {
        json_t *record = record_load(source, row_id(json_array_get(runs, i)), true, error);
        merged = record && import_record(database, record, counts, error);
    }
    json_decref(runs);
    sqlite3_close(source);
    return merged;
}

int results_merge(const struct invocation *invocation)
{
    struct error error;
    struct import_counts counts = {0};
    // Spilling the cache would take the exclusive lock, which blocks readers, and the target may also be one of the
    // sources.
    bool merged = database_execute(invocation->database, "PRAGMA cache_spill = false", NULL, &error) &&
                  database_begin(invocation->database, &error);
    for (size_t i = 0; merged && i < invocation->operands.count; i++)
        merged = merge_one(invocation->database, invocation->operands.items[i], &counts, &error);
    return finish_import(invocation, merged, &counts, &error);
}
