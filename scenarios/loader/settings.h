// A scenario's TOML before validation: a tree of keys and text values, each with the file and line (or flag) that set
// it. fields.c parses the keys in this tree.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "scenarios/loader/toml_reader.h"

struct setting {
    enum setting_kind kind;
    const char *key;  // NULL within a list
    const char *text; // of a scalar
    const char *origin;
    const char *folder; // the base of a relative path in this setting; "" or ending in a slash
    struct setting *first, *last, *next;
};

// Iterates over the children of a table or list. `parent` may be NULL.
#define SETTING_EACH(child, parent)                                                                                    \
    for (struct setting *child = (parent) ? (parent)->first : NULL; child; child = child->next)

// Parses TOML text into a tree that lives in the arena. `name` is the file's path, for messages and relative paths.
struct setting *settings_parse(struct arena *arena, const char *name, const char *text, struct error *error);
// Reads a file as UTF-8 text, which lives in the arena.
const char *settings_read_file(struct arena *arena, const char *path, struct error *error);

// Compares two keys, treating '-' and '_' as equal.
bool setting_keys_equal(const char *a, const char *b);
// Returns NULL if there is no such key, or if `table` is NULL.
struct setting *setting_find(const struct setting *table, const char *key);
// Sets the scalar at "a.b.c". An item of a list is named by its position from 0, or by its own `name`.
bool setting_override(struct arena *arena, struct setting *root, const char *path, const char *text, const char *origin,
                      struct error *error);
// Returns the file that a scalar names, as a path that can be opened from the current folder.
const char *setting_path(struct arena *arena, const struct setting *setting);
// Fails unless the setting is of that kind, or is NULL.
bool setting_expect(const struct setting *setting, enum setting_kind kind, struct error *error);

// Prefixes the error message with the setting's origin and key. Always returns false.
bool setting_blame(const struct setting *setting, struct error *error);
#define FAIL_AT(setting, error, ...) (error_set((error), __VA_ARGS__), setting_blame((setting), (error)), false)
