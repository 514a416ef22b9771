// A C wrapper around toml++, the C++ library that parses TOML syntax. fields.c gives the keys their meaning.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum setting_kind {
    SETTING_SCALAR,
    SETTING_TABLE,
    SETTING_LIST,
};

struct toml_builder {
    // Adds a node under `parent` and returns it. `key` is NULL within a list, and `text` is NULL except for scalars.
    // Both are borrowed.
    void *(*add)(void *context, void *parent, const char *key, enum setting_kind kind, const char *text, unsigned line);
    void (*fail)(void *context, const char *cause, unsigned line);
    void *context;
};

bool toml_read(const char *text, size_t size, const struct toml_builder *builder, void *root);

#ifdef __cplusplus
}
#endif
