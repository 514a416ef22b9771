#include "results/recorder.h"

#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/units.h"
#include "results/record.h"
#include "results/unsaved_runs.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#define TIMEOUT_VARIABLE "APIARY_DB_TIMEOUT"
#define DEFAULT_TIMEOUT_S 15
#define INTERRUPTED_TIMEOUT_NS NS_PER_S
#define RETRY_MS 10

// Writers that take their turns keep changing the file, and are worth a long wait. A lock under which nothing changes
// is somebody's open query or transaction, and may stay for hours.
static int wait_for_lock(void *context, int attempts)
{
    struct recorder *recorder = context;
    int64_t now_ns = machine_monotonic_ns();
    struct stat status = {0};
    stat(recorder->path, &status);
    if (attempts == 0)
        recorder->wait_started_ns = now_ns;
    if (attempts == 0 || memcmp(&status.st_mtim, &recorder->modified, sizeof recorder->modified) != 0)
        recorder->changed_ns = now_ns;
    recorder->modified = status.st_mtim;
    int64_t most_ns =
        *recorder->interrupted ? INTERRUPTED_TIMEOUT_NS : MAX(DATABASE_TIMEOUT_MS * NS_PER_MS, recorder->timeout_ns);
    recorder->has_timed_out |=
        now_ns - recorder->changed_ns >= recorder->timeout_ns || now_ns - recorder->wait_started_ns >= most_ns;
    if (!recorder->has_timed_out)
        sqlite3_sleep(RETRY_MS);
    return !recorder->has_timed_out;
}

static bool ensure_open(struct recorder *recorder, struct error *error)
{
    if (!recorder->database)
        recorder->database = database_open_waiting(recorder->path, DATABASE_WRITE, wait_for_lock, recorder, error);
    return recorder->database != NULL;
}

bool recorder_open(struct recorder *recorder, const char *path, const volatile sig_atomic_t *interrupted,
                   struct error *error)
{
    *recorder = (struct recorder){.path = path, .interrupted = interrupted};
    const char *timeout = getenv(TIMEOUT_VARIABLE);
    double timeout_s = DEFAULT_TIMEOUT_S;
    if (timeout && *timeout && !unit_parse(UNIT_SECONDS, timeout, &timeout_s, error))
        return FAIL_WITHIN(error, TIMEOUT_VARIABLE);
    recorder->timeout_ns = to_ns(MAX(timeout_s, 0));
    if (ensure_open(recorder, error))
        return true;
    if (recorder->has_timed_out)
        log_warning("another process has locked %s; runs that it cannot take will be kept in a file", path);
    return recorder->has_timed_out;
}

bool recorder_save(struct recorder *recorder, json_t *record, struct error *error)
{
    if (!ensure_open(recorder, error) || !record_save(recorder->database, record, error))
        return false;
    recorder->has_timed_out = false;
    return true;
}

bool recorder_keep(struct recorder *recorder, const json_t *record, const struct error *cause)
{
    struct buffer text = {0};
    log_error("the run was not recorded in %s: %s", recorder->path, cause->message);
    bool kept = unsaved_runs_add(&recorder->unsaved_path, recorder->path, record);
    if (kept) {
        text_append_shell_word(&text, recorder->unsaved_path);
        buffer_print(&text, " --db ");
        text_append_shell_word(&text, recorder->path);
        log_info("it is kept in a file; add it later with `results import %s`", buffer_text(&text));
    } else {
        json_append(&text, record);
        log_info("no folder takes it either; save the next line, and give it to `results import`");
        fprintf(stderr, "%s\n", buffer_text(&text));
    }
    buffer_free(&text);
    return kept;
}

void recorder_close(struct recorder *recorder)
{
    sqlite3_close(recorder->database);
    free(recorder->unsaved_path);
}
