// Parses and lists a command's flags from a `struct field` table, the kind that also describes a scenario's keys.
#pragma once

#include "base/arguments.h"
#include "scenarios/loader/fields.h"

// Reads the current flag into `target`. A boolean needs no value, and has a --no_ form. `other_flags`, as "a|b|c", are
// also suggested after a typing mistake.
bool field_flag_read(const struct field *fields, void *target, struct arguments *arguments, const char *other_flags,
                     struct error *error);
void field_flags_print(const struct field *fields);
