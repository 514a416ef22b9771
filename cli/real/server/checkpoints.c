#include "cli/real/server/checkpoints.h"

#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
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

// Returns the path to restore the expert from, or NULL if there is none.
static const char *find_source(struct arena *arena, const char *folder, const char *weights, const char *uid)
{
    size_t count = 0;
    struct stat status;
    const char *own = folder ? arena_print(arena, "%s/%s", folder, uid) : NULL;
    char **names = own ? names_in(arena, own, COMPLETE_PATTERN, &count) : NULL;
    if (count)
        return arena_print(arena, "%s/%s", own, names[count - 1]);
    if (weights)
        return stat(weights, &status) == 0 && S_ISDIR(status.st_mode)
                   ? arena_print(arena, "%s/%s.safetensors", weights, uid)
                   : weights;
    // Return a checkpoint of hivemind's too. Reading it then fails with advice, which is better than silently starting
    // from random weights.
    const char *stock = own ? arena_print(arena, "%s/" STEM "last.pt", own) : NULL;
    return stock && access(stock, F_OK) == 0 ? stock : NULL;
}

bool checkpoints_restore(const char *folder, const char *weights, const char *uid, struct expert *expert,
                         struct device_queue *queue, struct error *error)
{
    struct arena arena = {0};
    struct tensor_file file = {0};
    const char *path = find_source(&arena, folder, weights, uid);
    bool restored = !path || (tensor_file_read(&file, path, error) &&
                              (expert_import(expert, queue, &file, error) || FAIL_WITHIN(error, "%s", path)));
    tensor_file_free(&file);
    arena_free(&arena);
    return restored;
}

bool checkpoints_save(const char *folder, const char *uid, const struct tensor_file *state, size_t keep,
                      struct error *error)
{
    struct arena arena = {0};
    size_t count, partial_count;
    const char *own = arena_print(&arena, "%s/%s", folder, uid);
    char **names = names_in(&arena, own, COMPLETE_PATTERN, &count);
    for (char **name = names_in(&arena, own, COMPLETE_PATTERN ".partial-*", &partial_count); *name; name++)
        unlink(arena_print(&arena, "%s/%s", own, *name));
    unsigned long long number = count ? strtoull(names[count - 1] + strlen(STEM), NULL, 10) + 1 : 1;
    bool saved = folder_create(own, error) &&
                 tensor_file_write(state, arena_print(&arena, "%s/" STEM "%llu.safetensors", own, number), error);
    for (size_t i = 0; saved && i + keep <= count; i++)
        unlink(arena_print(&arena, "%s/%s", own, names[i]));
    arena_free(&arena);
    return saved;
}
