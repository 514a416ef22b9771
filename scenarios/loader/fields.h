// The keys of one table, and where in a struct their values go. One description serves reading, writing and help.
#pragma once

#include "base/units.h"
#include "scenarios/loader/settings.h"

#include <math.h>

enum field_type {
    FIELD_QUANTITY, // double; NAN while unset
    FIELD_COUNT,    // uint64_t; UNSET_COUNT while unset
    FIELD_BOOL,
    FIELD_CHOICE, // int
    FIELD_TEXT,   // const char *; NULL while unset
    FIELD_OTHER,  // a valid key, which the caller reads and writes
};

#define UNSET_COUNT UINT64_MAX

// A list of these ends with a NULL name.
struct field {
    const char *name;
    enum field_type type;
    size_t offset;
    enum unit unit;
    const char *fallback; // without one, a missing key leaves the value as it is
    double least, most;   // `most` defaults to what the unit can hold
    bool endless;         // takes "never" or "unlimited"
    bool is_list;         // a parameter's text with commas, which a file may write as an array
    bool is_io_threads;   // a count that may be "auto", which is IO_THREADS_AUTO
    const char *choices;
    const char *help;
};

#define QUANTITY_FIELD(key, owner, member, its_unit)                                                                   \
    .name = (key), .type = FIELD_QUANTITY, .offset = offsetof(owner, member), .unit = (its_unit)
#define TYPED_FIELD(key, its_type, owner, member) .name = (key), .type = (its_type), .offset = offsetof(owner, member)
#define COUNT_FIELD(key, owner, member) TYPED_FIELD(key, FIELD_COUNT, owner, member), .unit = UNIT_COUNT
#define IO_THREADS_FIELD(owner, member) COUNT_FIELD("io_threads", owner, member), .is_io_threads = true

const struct field *fields_find(const struct field *fields, const char *key);
bool field_parse(const struct field *field, const char *text, void *target, struct error *error);
// Marks the quantities and counts as unset.
void fields_unset(const struct field *fields, void *target);
// `table` may be NULL. Any key that is not among the fields is an error.
bool fields_read(const struct field *fields, const struct setting *table, void *target, struct error *error);
// A quantity or count as a number; NAN while unset.
double field_number(const struct field *field, const void *target);
// The value of a choice or a text, or "auto" for a count that is; otherwise without data.
struct span field_text(const struct field *field, const void *target);
// As TOML, with `separator` after each key that is set.
void fields_write(const struct field *fields, const void *target, const char *separator, struct buffer *text);
void toml_write_text(struct buffer *text, struct span value);
