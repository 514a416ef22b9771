// A parser of command-line arguments, which reads from left to right. A flag may be written --a_b, --a-b or with
// =value.
#pragma once

#include "base/error.h"
#include "base/units.h"

// Initialize it with {.rest = argv + n}.
struct arguments {
    char **rest;
    char name[96];            // the current flag, without leading dashes and with '_' for '-'
    const char *typed;        // the whole argument
    const char *inline_value; // the text after '=', until the value is taken
};

// Moves to the next argument, or returns false at the end. If it is not a flag, `name` is empty and `typed` holds it.
bool arguments_next(struct arguments *arguments);
bool arguments_is(const struct arguments *arguments, const char *name);
bool arguments_is_help(const struct arguments *arguments);
// Whether a value follows, as opposed to another flag or the end.
bool arguments_has_value(const struct arguments *arguments);
// These take the current flag's value.
bool arguments_text(struct arguments *arguments, const char **text, struct error *error);
// The same, but it refuses an empty value, which an unset shell variable gives.
bool arguments_path(struct arguments *arguments, const char **path, struct error *error);
bool arguments_quantity(struct arguments *arguments, enum unit unit, double least, double most, double *value,
                        struct error *error);
// For a flag that takes no value: sets `*value`, and fails if one was attached.
bool arguments_switch(const struct arguments *arguments, bool *value, struct error *error);
// Reports the current argument as unknown, and returns false. The error suggests the nearest of `flags` ("a|b|c").
bool arguments_reject(const struct arguments *arguments, const char *flags, struct error *error);
