#include "cli/real/server/checkpoints.h"

#include "base/files.h"
#include "base/log.h"
#include "compute/model_folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define STEM "checkpoint_"
#define COMPLETE_PATTERN STEM "[0-9]*.safetensors"

int checkpoints_lock(const char *folder, struct error *error)
{
    if (!folder_create(folder, error))
        return -1;
    int descriptor = access(folder, W_OK) == 0 ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (descriptor < 0) {
        error_set(error, "cannot use the folder %s: %s", folder, strerror(errno));
    } else if (flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) { // some file systems have no locks
        error_set(error, "another server is using the folder %s", folder);
        close(descriptor);
        descriptor = -1;
    }
    return descriptor;
}

// Returns the folder's file names that match the pattern, ordered by the numbers in them. The list is allocated in the
// arena, and ends with NULL.
static char **names_in(struct arena *arena, const char *folder, const char *pattern, size_t *count)
{
    struct dirent **entries = NULL;
    int total = scandir(folder, &entries, NULL, versionsort);
    char **names = ARENA_ARRAY(arena, char *, (size_t)MAX(total, 0) + 1);
    *count = 0;
    for (int i = 0; i < total; i++) {
        if (fnmatch(pattern, entries[i]->d_name, FNM_PERIOD) == 0)
            names[(*count)++] = arena_print(arena, "%s", entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return names;
}

void checkpoints_list(const char *folder, void (*found)(void *context, const char *uid), void *context)
{
    struct arena arena = {0};
    size_t count;
    for (char **name = names_in(&arena, folder, "*", &count); *name; name++)
        found(context, *name);
    arena_free(&arena);
}

struct restoring {
    struct arena arena;
    struct expert *expert;
    struct device_queue *queue;
    bool is_damaged;  // the last file was; one that cannot be opened, or is another expert's, is not
    bool is_resuming; // weights that the user names may have been edited, so only checkpoints are held to their
                      // checksums
};

static bool import_file(struct restoring *restoring, const char *path, struct error *error)
{
    struct tensor_file file = {0};
    struct payload *contents = file_read_whole(path, error);
    restoring->is_damaged = contents && !(tensor_file_parse(&file, contents, error) &&
                                          expert_state_check_values(restoring->expert, &file, error) &&
                                          (!restoring->is_resuming || expert_state_verify(&file, error)));
    bool imported =
        contents && ((!restoring->is_damaged && expert_import(restoring->expert, restoring->queue, &file, error)) ||
                     FAIL_WITHIN(error, "%s", path));
    tensor_file_free(&file);
    payload_release(contents);
    return imported;
}

// Damaged checkpoints get a name that is never pruned, but only once an older one has been restored. Otherwise the next
// start would find none, and silently take new weights.
static bool resume(struct restoring *restoring, const char *own, char **names, size_t count, struct error *error)
{
    struct arena *arena = &restoring->arena;
    const char **causes = ARENA_ARRAY(arena, const char *, count);
    size_t newest = count - 1;
    restoring->is_resuming = true;
    for (; !import_file(restoring, arena_print(arena, "%s/%s", own, names[newest]), error); newest--) {
        causes[newest] = arena_print(arena, "%s", error->message);
        if (!restoring->is_damaged)
            return false;
        if (newest == 0)
            return FAIL(error, "it has no sound checkpoint: %s", causes[count - 1]);
    }
    for (size_t i = newest + 1; i < count; i++) {
        const char *path = arena_print(arena, "%s/%s", own, names[i]), *kept = arena_print(arena, "%s.damaged", path);
        if (rename(path, kept) != 0)
            return FAIL(error, "%s; and it cannot be set aside: %s", causes[i], strerror(errno));
        log_warning("the checkpoint is damaged: %s; it is kept as %s, and the expert resumes from %s", causes[i], kept,
                    names[newest]);
    }
    return true;
}

// A folder has a file for each expert, or is one published model for all of them.
static bool take_weights(struct restoring *restoring, const char *weights, const char *uid, struct error *error)
{
    if (!is_model_folder(weights))
        return import_file(restoring, weights, error);
    const char *own = arena_print(&restoring->arena, "%s/%s.safetensors", weights, uid);
    size_t indices, models; // a uid ends with a number, so an expert's file is not taken for a model
    names_in(&restoring->arena, weights, "*.safetensors.index.json", &indices);
    names_in(&restoring->arena, weights, "*[!0-9].safetensors", &models);
    bool is_published = fnmatch("*.json", weights, 0) == 0 || indices || models;
    if (!is_published || access(own, F_OK) == 0)
        return import_file(restoring, own, error);
    struct model_folder folder = {0};
    struct tensor_file file;
    bool imported = model_folder_read(&folder, &file, weights, true, error) &&
                    ((expert_state_check_values(restoring->expert, &file, error) &&
                      expert_import(restoring->expert, restoring->queue, &file, error)) ||
                     FAIL_WITHIN(error, "%s", weights));
    tensor_file_free(&file);
    model_folder_free(&folder);
    return imported;
}

bool checkpoints_restore(const char *folder, const char *weights, const char *uid, struct expert *expert,
                         struct device_queue *queue, struct error *error)
{
    struct restoring restoring = {.expert = expert, .queue = queue};
    size_t count = 0;
    const char *own = folder ? arena_print(&restoring.arena, "%s/%s", folder, uid) : NULL;
    char **names = own ? names_in(&restoring.arena, own, COMPLETE_PATTERN, &count) : NULL;
    // A checkpoint of hivemind's fails with advice, which is better than silently starting from random weights.
    const char *stock = own ? arena_print(&restoring.arena, "%s/" STEM "last.pt", own) : NULL;
    bool restored = count     ? resume(&restoring, own, names, count, error)
                    : weights ? take_weights(&restoring, weights, uid, error)
                              : !stock || access(stock, F_OK) != 0 || import_file(&restoring, stock, error);
    arena_free(&restoring.arena);
    return restored;
}

bool checkpoints_save(const char *folder, const char *uid, const struct tensor_file *state, size_t keep,
                      struct error *error)
{
    struct arena arena = {0};
    size_t count, partial_count, used_count;
    const char *own = arena_print(&arena, "%s/%s", folder, uid);
    char **names = names_in(&arena, own, COMPLETE_PATTERN, &count);
    for (char **name = names_in(&arena, own, COMPLETE_PATTERN ".partial-*", &partial_count); *name; name++)
        unlink(arena_print(&arena, "%s/%s", own, *name));
    char **used = names_in(&arena, own, COMPLETE_PATTERN "*", &used_count); // the damaged ones too
    unsigned long long number = used_count ? strtoull(used[used_count - 1] + strlen(STEM), NULL, 10) + 1 : 1;
    expert_state_seal(state);
    // A ruined state must not push the sound checkpoints out.
    bool saved = expert_state_check_values(NULL, state, error) && folder_create(own, error) &&
                 tensor_file_write(state, arena_print(&arena, "%s/" STEM "%llu.safetensors", own, number), error);
    for (size_t i = 0; saved && i + keep <= count; i++)
        unlink(arena_print(&arena, "%s/%s", own, names[i]));
    arena_free(&arena);
    return saved;
}
