// A command's flags, from the same kind of table that describes a scenario's keys.
#pragma once

#include "base/arguments.h"
#include "scenarios/loader/fields.h"

// Reads the current flag. A boolean needs no value, and has a --no_ form. `other_flags`, "a|b|c", are for suggestions.
bool field_flag_read(const struct field *fields, void *target, struct arguments *arguments, const char *other_flags,
                     struct error *error);
void field_flags_print(const struct field *fields);
