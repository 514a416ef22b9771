// Tracks which runs of a sweep have been made, so that an interrupted sweep can be resumed.
#pragma once

#include "results/database.h"

// Resumes the latest unfinished sweep with this digest whose process has ended. Starts a new sweep if there is none, or
// if `afresh`.
bool sweep_claim(sqlite3 *database, const char *digest, bool afresh, int64_t *id, struct error *error);
// Returns the record of that run of the sweep, JSON null if the run has not completed yet, or NULL on failure.
json_t *sweep_find_run(sqlite3 *database, int64_t id, size_t index, struct error *error);
bool sweep_release(sqlite3 *database, int64_t id, bool finished, struct error *error);
