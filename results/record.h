// Saves and loads the record of a run. A record is one JSON object: the columns of `runs` (with `run_id` for `id`), and
// the objects `params`, `metrics`, `units`, `samples` and `series`.
#pragma once

#include "results/database.h"

// Sets `started_at` to now and `uuid` to a new one, unless the record has them.
void record_stamp(json_t *record);
// Inserts the record within the caller's transaction, and sets its `run_id`. `added` is false if a run with that uuid
// was there already.
bool record_insert(sqlite3 *database, json_t *record, bool *added, struct error *error);
// Inserts the record in a transaction of its own.
bool record_save(sqlite3 *database, json_t *record, struct error *error);
// Returns a new record, or NULL on failure. The samples and series are loaded only with `details`.
json_t *record_load(sqlite3 *database, int64_t id, bool details, struct error *error);
// Prints any JSON value as one line on standard output.
void record_print_json(const json_t *record);
