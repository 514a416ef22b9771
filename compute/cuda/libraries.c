#include "compute/cuda/libraries.h"

#include "base/memory.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The build sets this to the library folders of its own toolkit, separated by colons.
#ifndef TOOLKIT_FOLDERS
#define TOOLKIT_FOLDERS ""
#endif
// CUDA 12's wheels have nvidia/cublas/lib and its like, and CUDA 13's have nvidia/cu13/lib.
#define IN_PACKAGES "nvidia/*/lib"
#define IN_PYTHON_PREFIX "lib*/python3*/*-packages/" IN_PACKAGES

struct attempt {
    const struct library_search *search;
    const char *found;
    struct error reason; // why the first library that exists was of no use
};

bool library_bind(void *library, const char *name, void *function, struct error *error)
{
    return (*(void **)function = dlsym(library, name)) || FAIL(error, "it has no function %s", name);
}

static void record_reason(struct attempt *attempt, const char *path, const char *reason)
{
    if (!attempt->reason.message[0])
        error_set(&attempt->reason, "%s: %s", path, reason);
}

static bool try_file(struct attempt *attempt, const char *file, int flags)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL | flags);
    struct link_map *loaded;
    struct error error;
    if (!library || dlinfo(library, RTLD_DI_LINKMAP, &loaded) != 0) {
        const char *cause = dlerror();
        if (cause && (strchr(file, '/') || strncmp(cause, file, strlen(file)) != 0))
            record_reason(attempt, file, cause);
        return false;
    }
    if (attempt->search->accept(library, &error)) {
        attempt->found = loaded->l_name;
        return true;
    }
    record_reason(attempt, loaded->l_name, error.message);
    dlclose(library);
    return false;
}

// A folder's name may hold characters that glob would take for a pattern. `escaped` has room for twice the length.
static const char *escape_for_glob(char *escaped, const char *text, size_t length)
{
    char *end = escaped;
    for (size_t i = 0; i < length; i++) {
        if (strchr("\\*?[", text[i]))
            *end++ = '\\';
        *end++ = text[i];
    }
    *end = 0;
    return escaped;
}

// Tries `file` in each folder that matches the glob `folders` below the first `length` characters of `top`.
static bool try_below(struct attempt *attempt, const char *top, size_t length, const char *folders, const char *file)
{
    char escaped[2 * PATH_MAX], pattern[PATH_MAX];
    glob_t matches = {0};
    // A relative path would load code from wherever the program happens to be started.
    if (!length || length >= PATH_MAX || top[0] != '/' ||
        snprintf(pattern, sizeof pattern, "%s/%s/%s", escape_for_glob(escaped, top, length), folders, file) >= PATH_MAX)
        return false;
    glob(pattern, 0, NULL, &matches);
    for (size_t i = 0; i < matches.gl_pathc && !attempt->found; i++)
        try_file(attempt, matches.gl_pathv[i], 0);
    globfree(&matches);
    return attempt->found != NULL;
}

// `list` holds folders separated by colons, and may be NULL.
static bool try_each(struct attempt *attempt, const char *list, const char *folders, const char *file)
{
    for (size_t length; list && *list; list += length + (list[length] == ':'))
        if (try_below(attempt, list, length = strcspn(list, ":"), folders, file))
            return true;
    return false;
}

static bool try_beside(struct attempt *attempt, const char *path, const char *folders, const char *file)
{
    const char *name = path ? strrchr(path, '/') : NULL;
    return name && try_below(attempt, path, (size_t)(name - path), folders, file);
}

static bool try_toolkits(struct attempt *attempt, const char *file)
{
    return try_each(attempt, getenv("CUDA_HOME"), "lib*", file) ||
           try_each(attempt, getenv("CONDA_PREFIX"), "lib", file) || try_each(attempt, TOOLKIT_FOLDERS, ".", file);
}

// Apiary's own wheel has this module in a package beside nvidia's.
static bool try_wheels(struct attempt *attempt, const char *file)
{
    static const char HERE = 0;
    Dl_info module = {0};
    dladdr(&HERE, &module);
    return try_beside(attempt, module.dli_fname, "../" IN_PACKAGES, file) ||
           try_beside(attempt, getenv("APIARY_PYTHON"), "../" IN_PYTHON_PREFIX, file) ||
           try_each(attempt, getenv("PYTHONPATH"), IN_PACKAGES, file) ||
           try_each(attempt, getenv("VIRTUAL_ENV"), IN_PYTHON_PREFIX, file) ||
           try_each(attempt, getenv("PATH"), "../" IN_PYTHON_PREFIX, file) ||
           try_each(attempt, getenv("HOME"), ".local/" IN_PYTHON_PREFIX, file);
}

static bool try_everywhere(struct attempt *attempt)
{
    for (const char *const *file = attempt->search->files; *file; file++)
        if (try_file(attempt, *file, RTLD_NOLOAD))
            return true;
    for (const char *const *file = attempt->search->files; *file; file++)
        if (try_file(attempt, *file, 0) || try_toolkits(attempt, *file) || try_wheels(attempt, *file))
            return true;
    return false;
}

bool library_find(const struct library_search *search, const char **path, struct error *error)
{
    struct attempt attempt = {search};
    const char *named = getenv(search->variable);
    bool is_named = named && *named;
    if (is_named ? try_file(&attempt, named, 0) : try_everywhere(&attempt)) {
        *path = attempt.found;
        return true;
    }
    if (is_named)
        return FAIL(error, "%s names no usable %s: %s", search->variable, search->title,
                    attempt.reason.message[0] ? attempt.reason.message : "there is no such file");
    if (attempt.reason.message[0])
        return FAIL(error, "there is no usable %s: %s", search->title, attempt.reason.message);
    error_set(error, "%s is not installed: there is no", search->title);
    for (const char *const *file = search->files; *file; file++)
        error_append(error, "%s %s", file == search->files ? "" : " or", *file);
    error_append(error, " on the loader's path, in a CUDA toolkit or among Python's packages; name the file in %s",
                 search->variable);
    return false;
}
