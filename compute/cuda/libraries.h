// Finds NVIDIA's libraries at run time, so that one build works with a toolkit's and with those of PyTorch's wheels.
#pragma once

#include "base/error.h"

struct library_search {
    const char *title;        // for messages
    const char *variable;     // an environment variable; if it is set, only the file that it names is tried
    const char *const *files; // the preferred one first; ends with NULL
    // Binds the functions of a candidate library. If it returns false, with the reason, the search goes on.
    bool (*accept)(void *library, struct error *error);
};

// Tries a library that the process has loaded already. Then, for each file, it tries the loader's path, the toolkit's
// folders, and the nvidia packages of Python. The one that is accepted stays loaded; `path` says where it came from.
bool library_find(const struct library_search *search, const char **path, struct error *error);

// `function` points to a function pointer.
bool library_bind(void *library, const char *name, void *function, struct error *error);

// These macros declare and bind lists of functions. LIBRARY_BIND needs a scope with `library`, `error`, `is_bound`, and
// a struct `functions`. Names are expanded first, since cuBLAS's header gives some of them a suffix. The emulation is
// part of the module, and passes no library.
#define LIBRARY_DECLARE(name) __typeof__(name) *name;
#define LIBRARY_QUOTE(name) #name
#ifdef APIARY_EMULATED
#define LIBRARY_BIND(name)                                                                                             \
    functions.name = name;                                                                                             \
    is_bound = is_bound && (!library || library_bind(library, LIBRARY_QUOTE(name), &functions.name, error));
#define LIBRARY_IS_EMULATED(variable) (!getenv(variable))
#else
#define LIBRARY_BIND(name) is_bound = is_bound && library_bind(library, LIBRARY_QUOTE(name), &functions.name, error);
#define LIBRARY_IS_EMULATED(variable) false
#endif
