#include "results/unsaved_runs.h"

#include "base/arena.h"
#include "base/files.h"
#include "base/json.h"
#include "base/memory.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

// After a failure the file is as it was, since `results import` refuses a file with half a line.
static bool append_line(const char *path, int flags, struct span line)
{
    int descriptor = open(path, O_WRONLY | O_APPEND | O_CLOEXEC | flags, 0666);
    if (descriptor < 0)
        return false;
    off_t size_before = lseek(descriptor, 0, SEEK_END);
    bool appended = write_fully(descriptor, line) && fsync(descriptor) == 0;
    if (!appended && (size_before == 0 || ftruncate(descriptor, size_before) != 0) && (flags & O_CREAT))
        unlink(path);
    close(descriptor);
    return appended;
}

// Returns the new file's path, or NULL.
static char *start_file(const char *database_path, const char *uuid, struct span line)
{
    struct arena arena = {0};
    const char *folders[] = {
        dirname(arena_print(&arena, "%s", database_path)), ".", getenv("HOME"), getenv("TMPDIR"), "/var/tmp", "/tmp"};
    char *path = NULL;
    for (size_t i = 0; i < COUNT_OF(folders) && !path; i++) {
        if (!folders[i] || !*folders[i])
            continue;
        const char *candidate = arena_print(&arena, "%s/unsaved-runs-%.12s.jsonl", folders[i], uuid);
        if (append_line(candidate, O_CREAT | O_EXCL, line))
            path = duplicate_text(candidate);
    }
    arena_free(&arena);
    return path;
}

bool unsaved_runs_add(char **path, const char *database_path, const json_t *record)
{
    struct buffer line = {0};
    json_append(&line, record);
    buffer_append_byte(&line, '\n');
    bool added = *path && append_line(*path, 0, buffer_span(&line));
    if (!added) {
        free(*path);
        added = (*path = start_file(database_path, json_text_at(record, "uuid"), buffer_span(&line))) != NULL;
    }
    buffer_free(&line);
    return added;
}
