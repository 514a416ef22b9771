// A YAML file of flags, as hivemind-server reads with --config.
#pragma once

#include "base/arena.h"
#include "base/error.h"
#include "base/memory.h"

struct config_entry {
    char **words; // "--key", its values, NULL
    unsigned line;
};

struct config_file {
    ARRAY(struct config_entry) entries;
    struct arena arena;
};

// A key that is true becomes a bare flag, and one that is false or null is left out. Free it after a failure too.
bool config_file_read(struct config_file *config, const char *path, struct error *error);
void config_file_free(struct config_file *config);
