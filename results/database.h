// Opens the SQLite database of results, and runs statements on it. docs/results.md has the schema.
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <sqlite3.h>

#define SCHEMA_VERSION 2
// The wait for a lock: long enough for many writers on a slow disk to take their turns.
#define DATABASE_TIMEOUT_MS 120000

enum database_mode {
    DATABASE_READ,  // it must exist, and no statement can change it
    DATABASE_WRITE, // it is created if need be
};

// Returns `given` unless it is NULL, else $APIARY_DB, else "results.db".
const char *database_path(const char *given);
// A file that is not an Apiary database, or has a newer schema than this program knows, is refused and left unchanged.
sqlite3 *database_open(const char *path, enum database_mode mode, struct error *error);
// Like database_open, but `wait` is SQLite's busy handler, in place of DATABASE_TIMEOUT_MS, unless it is NULL.
sqlite3 *database_open_waiting(const char *path, enum database_mode mode, int (*wait)(void *context, int attempts),
                               void *context, struct error *error);

// Sets `error` from the database's last error. Always returns false.
bool database_fail(sqlite3 *database, struct error *error);
// Runs one statement. Takes ownership of `values`, which is an array of its parameters, or NULL. Returns a new array
// with an object for each row, or NULL on failure.
json_t *database_query(sqlite3 *database, const char *sql, json_t *values, struct error *error);
// Like database_query, but discards the rows.
bool database_execute(sqlite3 *database, const char *sql, json_t *values, struct error *error);
bool database_begin(sqlite3 *database, struct error *error);
// Commits if `succeeded`, and otherwise rolls back. Returns true if it committed.
bool database_end(sqlite3 *database, bool succeeded, struct error *error);

// Binds a number or a string as it is, a boolean as 0 or 1, and anything else as NULL.
void statement_bind(sqlite3_stmt *statement, int index, const json_t *value);
json_t *statement_column(sqlite3_stmt *statement, int column);
