// Reads a YAML file of flags, in the format of hivemind-server's --config.
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "base/memory.h"

struct config_entry {
    char **words; // "--key", then its values, then NULL
    unsigned line;
};

struct config_file {
    ARRAY(struct config_entry) entries;
    struct arena arena;
};

// A key that is true becomes a flag without a value, and one that is false or null is left out. Call config_file_free
// after a failure too.
bool config_file_read(struct config_file *config, const char *path, struct error *error);
void config_file_free(struct config_file *config);
