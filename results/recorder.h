// Records the runs of `sim` and `real`, so that no finished run is lost: what the database cannot take goes into a file
// for `results import`. It tells the user of every such case itself.
#pragma once

#include "results/database.h"

#include <signal.h>
#include <time.h>

struct recorder {
    const char *path;
    sqlite3 *database;  // NULL while a lock has kept it from being opened
    char *unsaved_path; // the file that the latest unsaved run went to
    const volatile sig_atomic_t *interrupted;

    // The wait for another process's lock.
    int64_t timeout_ns, wait_started_ns, changed_ns;
    struct timespec modified;
    bool has_timed_out; // since the last run was saved; until the next one is, nothing waits again
};

// Fails if the database is unusable, but not if it is only locked. A wait ends early once `*interrupted` is set. The
// recorder must stay in place. Call recorder_close after a failure too.
bool recorder_open(struct recorder *recorder, const char *path, const volatile sig_atomic_t *interrupted,
                   struct error *error);
// Sets the record's `run_id`. Returns false if the database did not take the run; then call recorder_keep.
bool recorder_save(struct recorder *recorder, json_t *record, struct error *error);
// Keeps a run that was not saved because of `cause`, and says where. Returns false if no file takes it either; then it
// has printed the record on standard error.
bool recorder_keep(struct recorder *recorder, const json_t *record, const struct error *cause);
void recorder_close(struct recorder *recorder);
