// Keeps the runs that the database could not take in a file for `results import`, as a line of JSON each.
#pragma once

#include <jansson.h>
#include <stdbool.h>

// Appends the record to the file `*path`. If that is NULL or fails, it starts a new file in the first folder that takes
// it: the database's, the current one, the home folder, $TMPDIR, /var/tmp or /tmp. Then it replaces `*path`, which the
// caller frees. Returns false if no folder takes the record.
bool unsaved_runs_add(char **path, const char *database_path, const json_t *record);
