#include "results/database.h"

#include "base/json.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

// "Apia", in the file's header.
#define APPLICATION_ID 1097886049
#define TEXT_OF(number) #number
#define NUMBER_TEXT(number) TEXT_OF(number)

// Step n brings a database from version n to n + 1. A step that has been released never changes.
static const char *const MIGRATIONS[SCHEMA_VERSION] = {
    "PRAGMA application_id = " NUMBER_TEXT(
        APPLICATION_ID) ";"
                        "CREATE TABLE sweeps (id INTEGER PRIMARY KEY, digest TEXT NOT NULL, owner TEXT, finished "
                        "INTEGER NOT NULL DEFAULT 0);"
                        "CREATE INDEX unfinished_sweeps ON sweeps (digest) WHERE NOT finished;"
                        "CREATE TABLE runs (id INTEGER PRIMARY KEY, started_at TEXT NOT NULL, backend TEXT NOT NULL, "
                        "workload TEXT NOT NULL,"
                        " scenario TEXT, seed INTEGER, status TEXT NOT NULL, fingerprint TEXT, label TEXT, git_commit "
                        "TEXT, version TEXT,"
                        " machine TEXT, device TEXT, security TEXT, payload TEXT, bottleneck TEXT, error TEXT, notes "
                        "TEXT,"
                        " sweep_id INTEGER REFERENCES sweeps, sweep_index INTEGER, swept TEXT, uuid TEXT NOT NULL "
                        "UNIQUE,"
                        " command TEXT, effective_scenario TEXT);"
                        "CREATE INDEX runs_by_label ON runs (label);"
                        "CREATE INDEX runs_by_commit ON runs (git_commit);"
                        "CREATE INDEX runs_by_sweep ON runs (sweep_id, sweep_index);"
                        "CREATE TABLE params (run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, value, unit "
                        "TEXT NOT NULL,"
                        " PRIMARY KEY (run_id, name)) WITHOUT ROWID;"
                        "CREATE TABLE metrics (run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, value REAL "
                        "NOT NULL,"
                        " unit TEXT NOT NULL, PRIMARY KEY (run_id, name)) WITHOUT ROWID;"
                        "CREATE TABLE samples (run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, rank "
                        "INTEGER NOT NULL,"
                        " value REAL NOT NULL, PRIMARY KEY (run_id, name, rank)) WITHOUT ROWID;"
                        "CREATE TABLE series (run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, time_s REAL "
                        "NOT NULL,"
                        " value REAL NOT NULL, PRIMARY KEY (run_id, name, time_s)) WITHOUT ROWID;"
                        "CREATE VIEW run_metrics AS SELECT id AS run_id, started_at, backend, workload, scenario, "
                        "label, seed, status,"
                        " git_commit, name, value, unit FROM runs JOIN metrics ON run_id = id;"
                        "CREATE VIEW run_settings AS SELECT id AS run_id, (SELECT group_concat(name || '=' || value, ' "
                        "') FROM"
                        " (SELECT name, value FROM params WHERE run_id = id ORDER BY name)) AS settings FROM runs;"
                        "CREATE VIEW metric_summary AS SELECT backend, workload, scenario, label, settings, name, "
                        "unit, count(*) AS runs,"
                        " avg(value) AS mean, min(value) AS least, max(value) AS most FROM run_metrics JOIN "
                        "run_settings USING (run_id)"
                        " WHERE status = 'ok' GROUP BY backend, workload, scenario, label, settings, name;"
                        "CREATE VIEW sim_vs_real AS WITH means AS (SELECT workload, scenario, settings, name, unit,"
                        " avg(CASE backend WHEN 'sim' THEN value END) AS sim, avg(CASE backend WHEN 'real' THEN value "
                        "END) AS real"
                        " FROM run_metrics JOIN run_settings USING (run_id) WHERE status = 'ok' GROUP BY workload, "
                        "scenario, settings, name)"
                        " SELECT *, sim / real AS ratio FROM means WHERE sim IS NOT NULL AND real IS NOT NULL;"
                        "CREATE VIEW failures AS SELECT run_id, substr(name, 10) AS reason, value AS count FROM metrics"
                        " WHERE name GLOB 'failures_*' AND value > 0;",
    "ALTER TABLE runs ADD COLUMN precision TEXT;",
};

const char *database_path(const char *given)
{
    const char *variable = getenv("APIARY_DB");
    return given ? given : variable && *variable ? variable : "results.db";
}

bool database_fail(sqlite3 *database, struct error *error)
{
    int code = sqlite3_errcode(database), system_code = sqlite3_system_errno(database);
    error_set(error, "%s", sqlite3_errmsg(database));
    if ((code == SQLITE_CANTOPEN || code == SQLITE_IOERR) && system_code)
        error_append(error, " (%s)", strerror(system_code));
    return false;
}

void statement_bind(sqlite3_stmt *statement, int index, const json_t *value)
{
    if (json_is_string(value))
        sqlite3_bind_text(statement, index, json_string_value(value), -1, SQLITE_STATIC);
    else if (json_is_integer(value) || json_is_boolean(value))
        sqlite3_bind_int64(statement, index, json_is_true(value) ? 1 : json_integer_value(value));
    else if (json_is_real(value))
        sqlite3_bind_double(statement, index, json_real_value(value));
    else
        sqlite3_bind_null(statement, index);
}

json_t *statement_column(sqlite3_stmt *statement, int column)
{
    switch (sqlite3_column_type(statement, column)) {
    case SQLITE_INTEGER:
        return json_integer(sqlite3_column_int64(statement, column));
    case SQLITE_FLOAT:
        return json_plain_number(sqlite3_column_double(statement, column));
    default:
        return json_text((const char *)sqlite3_column_text(statement, column));
    }
}

json_t *database_query(sqlite3 *database, const char *sql, json_t *values, struct error *error)
{
    sqlite3_stmt *statement;
    json_t *rows = json_array();
    int code = sqlite3_prepare_v2(database, sql, -1, &statement, NULL);
    for (size_t i = 0; code == SQLITE_OK && i < json_array_size(values); i++)
        statement_bind(statement, (int)i + 1, json_array_get(values, i));
    while ((code == SQLITE_OK || code == SQLITE_ROW) && (code = sqlite3_step(statement)) == SQLITE_ROW) {
        json_t *row = json_object();
        for (int column = 0; column < sqlite3_column_count(statement); column++)
            json_object_set_new(row, sqlite3_column_name(statement, column), statement_column(statement, column));
        json_array_append_new(rows, row);
    }
    if (code != SQLITE_DONE) {
        database_fail(database, error);
        json_decref(rows);
        rows = NULL;
    }
    sqlite3_finalize(statement);
    json_decref(values);
    return rows;
}

bool database_execute(sqlite3 *database, const char *sql, json_t *values, struct error *error)
{
    json_t *rows = database_query(database, sql, values, error);
    bool succeeded = rows != NULL;
    json_decref(rows);
    return succeeded;
}

bool database_begin(sqlite3 *database, struct error *error)
{
    return database_execute(database, "BEGIN IMMEDIATE", NULL, error);
}

bool database_end(sqlite3 *database, bool succeeded, struct error *error)
{
    if (succeeded && database_execute(database, "COMMIT", NULL, error))
        return true;
    sqlite3_exec(database, "ROLLBACK", NULL, NULL, NULL);
    return false;
}

// The version is 0 for a database that is still empty.
static bool read_version(sqlite3 *database, int *version, struct error *error)
{
    json_t *rows = database_query(database,
                                  "SELECT user_version AS version, application_id AS id, (SELECT count(*) FROM"
                                  " sqlite_master) AS objects FROM pragma_user_version, pragma_application_id",
                                  NULL, error);
    int id = 0, objects = 0;
    if (!rows)
        return false;
    json_unpack(rows, "[{s:i, s:i, s:i}]", "version", version, "id", &id, "objects", &objects);
    json_decref(rows);
    if ((id != APPLICATION_ID && (id != 0 || objects > 0 || *version != 0)) || *version < 0)
        return FAIL(error, "this is an SQLite database, but not one of Apiary's results");
    return *version <= SCHEMA_VERSION ||
           FAIL(error, "its schema has version %d, and this Apiary knows versions up to %d; use a newer Apiary",
                *version, SCHEMA_VERSION);
}

// Brings the schema up to date. It writes even if no migration is due, and then rolls back, to prove that the file and
// its folder are writable.
static bool migrate(sqlite3 *database, struct error *error)
{
    int version = 0;
    bool succeeded = database_begin(database, error) && read_version(database, &version, error);
    for (int step = version; succeeded && step < SCHEMA_VERSION; step++)
        succeeded =
            sqlite3_exec(database, MIGRATIONS[step], NULL, NULL, NULL) == SQLITE_OK || database_fail(database, error);
    succeeded =
        succeeded && database_execute(database, "PRAGMA user_version = " NUMBER_TEXT(SCHEMA_VERSION), NULL, error);
    bool is_current = succeeded && version == SCHEMA_VERSION;
    return database_end(database, succeeded && !is_current, error) || is_current;
}

static bool set_up(sqlite3 *database, enum database_mode mode, struct error *error)
{
    int version = 0;
    if (!read_version(database, &version, error))
        return false;
    if (mode == DATABASE_WRITE)
        return migrate(database, error);
    if (version == 0)
        return FAIL(error, "it holds no runs yet");
    return (version == SCHEMA_VERSION || migrate(database, error)) &&
           database_execute(database, "PRAGMA query_only = true", NULL, error);
}

sqlite3 *database_open(const char *path, enum database_mode mode, struct error *error)
{
    return database_open_waiting(path, mode, NULL, NULL, error);
}

sqlite3 *database_open_waiting(const char *path, enum database_mode mode, int (*wait)(void *context, int attempts),
                               void *context, struct error *error)
{
    struct stat status;
    bool exists = stat(path, &status) == 0;
    sqlite3 *database = NULL;
    // Prefix a relative path with "./", since SQLite gives "", ":memory:" and "file:..." special meanings.
    char *plain_path = sqlite3_mprintf("%s%s", path[0] == '/' ? "" : "./", path);
    // A reader also opens the file for writing, if permitted, so that it can roll back the transaction of a killed
    // writer.
    int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX | (mode == DATABASE_WRITE ? SQLITE_OPEN_CREATE : 0);
    bool opened;
    if (!exists && mode == DATABASE_READ)
        opened = FAIL(error, "%s; a run of sim or real creates it, and --db names another", strerror(errno));
    else if (exists && !S_ISREG(status.st_mode))
        opened = FAIL(error, "this is not a regular file");
    else if (exists && status.st_size == 1) // SQLite would take a one-byte file for an empty database
        opened = FAIL(error, "file is not a database");
    else if (sqlite3_open_v2(plain_path, &database, flags, NULL) != SQLITE_OK ||
             (wait ? sqlite3_busy_handler(database, wait, context)
                   : sqlite3_busy_timeout(database, DATABASE_TIMEOUT_MS)) != SQLITE_OK)
        opened = database_fail(database, error);
    else
        opened = set_up(database, mode, error);
    sqlite3_free(plain_path);
    if (opened)
        return database;
    sqlite3_close(database);
    error_prefix(error, "cannot use the database %s", path);
    return NULL;
}
