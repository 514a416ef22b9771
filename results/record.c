#include "results/record.h"

#include "base/json.h"
#include "base/memory.h"

#include <stdio.h>
#include <time.h>

#define UUID_BYTES 16

static const char *const COLUMNS[] = {
    "started_at", "backend", "workload", "scenario",    "seed",      "status",   "fingerprint", "label",
    "git_commit", "version", "machine",  "device",      "precision", "security", "payload",     "bottleneck",
    "error",      "notes",   "sweep_id", "sweep_index", "swept",     "uuid",     "command",     "effective_scenario",
};

void record_stamp(json_t *record)
{
    char text[2 * UUID_BYTES + 1];
    time_t now = time(NULL);
    struct tm calendar;
    strftime(text, sizeof text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &calendar));
    if (!json_text_at(record, "started_at"))
        json_object_set_new(record, "started_at", json_string(text));
    uint8_t bytes[UUID_BYTES];
    sqlite3_randomness(sizeof bytes, bytes);
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(text + 2 * i, 3, "%02x", bytes[i]);
    if (!json_text_at(record, "uuid"))
        json_object_set_new(record, "uuid", json_string(text));
}

static bool insert_run(sqlite3 *database, const json_t *record, struct error *error)
{
    struct buffer sql = {0};
    json_t *values = json_array();
    buffer_print(&sql, "INSERT INTO runs (");
    for (size_t i = 0; i < COUNT_OF(COLUMNS); i++) {
        json_t *value = json_object_get(record, COLUMNS[i]);
        json_array_append(values, value ? value : json_null());
        buffer_print(&sql, "%s%s", COLUMNS[i], i + 1 < COUNT_OF(COLUMNS) ? ", " : ") VALUES (");
    }
    for (size_t i = 0; i < COUNT_OF(COLUMNS); i++)
        buffer_print(&sql, i + 1 < COUNT_OF(COLUMNS) ? "?, " : "?) ON CONFLICT (uuid) DO NOTHING");
    bool inserted = database_execute(database, buffer_text(&sql), values, error);
    buffer_free(&sql);
    return inserted;
}

static bool step_once(sqlite3_stmt *statement)
{
    return sqlite3_step(statement) == SQLITE_DONE && sqlite3_reset(statement) == SQLITE_OK;
}

// Inserts the rows for one parameter, metric, sample list or series. The run id and the name are already bound.
typedef bool row_writer(sqlite3_stmt *statement, const json_t *value, const char *unit);

static bool write_value(sqlite3_stmt *statement, const json_t *value)
{
    statement_bind(statement, 3, value);
    return step_once(statement);
}

static bool write_quantity(sqlite3_stmt *statement, const json_t *value, const char *unit)
{
    sqlite3_bind_text(statement, 4, unit ? unit : "", -1, SQLITE_STATIC);
    return write_value(statement, value);
}

static bool write_samples(sqlite3_stmt *statement, const json_t *values, const char *unit)
{
    (void)unit;
    for (size_t i = 0; i < json_array_size(values); i++) {
        sqlite3_bind_int64(statement, 4, (int64_t)i);
        if (!write_value(statement, json_array_get(values, i)))
            return false;
    }
    return true;
}

static bool write_series(sqlite3_stmt *statement, const json_t *points, const char *unit)
{
    (void)unit;
    for (size_t i = 0; i < json_array_size(points); i++) {
        statement_bind(statement, 4, json_array_get(json_array_get(points, i), 0));
        if (!write_value(statement, json_array_get(json_array_get(points, i), 1)))
            return false;
    }
    return true;
}

static const struct part {
    const char *name, *insert, *select;
    row_writer *write;
    bool is_list;
} PARTS[] = {
    {"params", "INSERT INTO params VALUES (?, ?, ?, ?)", "SELECT name, value, unit FROM params WHERE run_id = ?",
     write_quantity},
    {"metrics", "INSERT INTO metrics VALUES (?, ?, ?, ?)", "SELECT name, value, unit FROM metrics WHERE run_id = ?",
     write_quantity},
    {"samples", "INSERT INTO samples (run_id, name, value, rank) VALUES (?, ?, ?, ?)",
     "SELECT name, value FROM samples WHERE run_id = ? ORDER BY name, rank", write_samples, true},
    {"series", "INSERT INTO series (run_id, name, value, time_s) VALUES (?, ?, ?, ?)",
     "SELECT name, value, time_s FROM series WHERE run_id = ? ORDER BY name, time_s", write_series, true},
};

static bool insert_part(sqlite3 *database, const struct part *part, const json_t *record, int64_t id,
                        struct error *error)
{
    sqlite3_stmt *statement;
    bool written = sqlite3_prepare_v2(database, part->insert, -1, &statement, NULL) == SQLITE_OK;
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, part->name), name, value) {
        if (!written)
            break;
        sqlite3_bind_int64(statement, 1, id);
        sqlite3_bind_text(statement, 2, name, -1, SQLITE_STATIC);
        written = part->write(statement, value, json_text_at(json_object_get(record, "units"), name));
    }
    if (!written)
        database_fail(database, error);
    sqlite3_finalize(statement);
    return written;
}

bool record_insert(sqlite3 *database, json_t *record, bool *added, struct error *error)
{
    if (!insert_run(database, record, error))
        return false;
    *added = sqlite3_changes(database) > 0;
    int64_t id = sqlite3_last_insert_rowid(database);
    for (size_t i = 0; *added && i < COUNT_OF(PARTS); i++)
        if (!insert_part(database, &PARTS[i], record, id, error))
            return false;
    json_object_set_new(record, "run_id", *added ? json_integer(id) : json_null());
    return true;
}

bool record_save(sqlite3 *database, json_t *record, struct error *error)
{
    bool added;
    if (database_end(database, database_begin(database, error) && record_insert(database, record, &added, error),
                     error))
        return true;
    json_object_set_new(record, "run_id", json_null());
    return false;
}

static bool load_part(sqlite3 *database, const struct part *part, json_t *record, int64_t id, struct error *error)
{
    json_t *rows = database_query(database, part->select, json_pack("[I]", (json_int_t)id), error), *row;
    if (!rows)
        return false;
    json_t *object = json_object();
    json_object_set_new(record, part->name, object);
    size_t i;
    json_array_foreach (rows, i, row) {
        const char *name = json_text_at(row, "name");
        json_t *value = json_object_get(row, "value"), *time = json_object_get(row, "time_s");
        json_object_set(json_object_get(record, "units"), name, json_object_get(row, "unit"));
        if (!json_object_get(object, name))
            json_object_set_new(object, name, part->is_list ? json_array() : json_incref(value));
        if (part->is_list)
            json_array_append_new(json_object_get(object, name),
                                  time ? json_pack("[O, O]", time, value) : json_incref(value));
    }
    json_decref(rows);
    return true;
}

json_t *record_load(sqlite3 *database, int64_t id, bool details, struct error *error)
{
    json_t *rows = database_query(database, "SELECT id AS run_id, * FROM runs WHERE id = ?",
                                  json_pack("[I]", (json_int_t)id), error);
    json_t *record = json_incref(json_array_get(rows, 0));
    if (rows && !record)
        error_set(error, "there is no run %lld; `results list` shows those that there are", (long long)id);
    json_decref(rows);
    json_object_del(record, "id");
    json_object_set_new(record, "units", json_object());
    for (size_t i = 0; record && i < COUNT_OF(PARTS); i++) {
        if ((details || !PARTS[i].is_list) && !load_part(database, &PARTS[i], record, id, error)) {
            json_decref(record);
            return NULL;
        }
    }
    return record;
}

void record_print_json(const json_t *record)
{
    struct buffer line = {0};
    json_append(&line, record);
    puts(buffer_text(&line));
    fflush(stdout);
    buffer_free(&line);
}
