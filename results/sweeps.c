#include "results/sweeps.h"

#include "base/json.h"
#include "results/record.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OWNER_MAX_BYTES (HOST_NAME_MAX + 32)

static void describe_process(char owner[OWNER_MAX_BYTES], long process)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    snprintf(owner, OWNER_MAX_BYTES, "%ld@%s", process, host);
}

// An owner on another machine cannot be checked, so it counts as alive and keeps its sweep.
static bool owner_has_exited(const char *owner)
{
    if (!owner)
        return true;
    long process = strtol(owner, NULL, 10);
    char local[OWNER_MAX_BYTES];
    describe_process(local, process);
    return process > 0 && strcmp(owner, local) == 0 &&
           (process == getpid() || (kill((pid_t)process, 0) != 0 && errno == ESRCH));
}

static bool claim(sqlite3 *database, const char *digest, bool afresh, int64_t *id, struct error *error)
{
    json_t *rows =
               database_query(database, "SELECT id, owner FROM sweeps WHERE digest = ? AND NOT finished ORDER BY id",
                              json_pack("[s]", digest), error),
           *row;
    if (!rows)
        return false;
    size_t i;
    *id = 0;
    json_array_foreach (rows, i, row)
        if (!afresh && owner_has_exited(json_text_at(row, "owner")))
            *id = json_integer_value(json_object_get(row, "id"));
    json_decref(rows);
    char owner[OWNER_MAX_BYTES];
    describe_process(owner, getpid());
    if (!database_execute(database, "INSERT OR REPLACE INTO sweeps (id, digest, owner) VALUES (nullif(?, 0), ?, ?)",
                          json_pack("[I, s, o]", (json_int_t)*id, digest, json_text(owner)), error))
        return false;
    *id = sqlite3_last_insert_rowid(database);
    return true;
}

bool sweep_claim(sqlite3 *database, const char *digest, bool afresh, int64_t *id, struct error *error)
{
    return database_end(database, database_begin(database, error) && claim(database, digest, afresh, id, error), error);
}

json_t *sweep_find_run(sqlite3 *database, int64_t id, size_t index, struct error *error)
{
    json_t *rows = database_query(
        database, "SELECT id FROM runs WHERE sweep_id = ? AND sweep_index = ? AND status != 'interrupted'",
        json_pack("[I, I]", (json_int_t)id, (json_int_t)index), error);
    if (!rows)
        return NULL;
    int64_t run = json_integer_value(json_object_get(json_array_get(rows, 0), "id"));
    json_decref(rows);
    return run ? record_load(database, run, false, error) : json_null();
}

bool sweep_release(sqlite3 *database, int64_t id, bool finished, struct error *error)
{
    return database_execute(database, "UPDATE sweeps SET owner = NULL, finished = ? WHERE id = ?",
                            json_pack("[b, I]", finished, (json_int_t)id), error);
}
