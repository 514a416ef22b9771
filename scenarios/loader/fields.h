// Parses a scenario's keys. An array of `struct field` describes the keys of one TOML table: each key's type, unit,
// default and range, and where in a struct its value goes. fields_read checks the key names, and field_parse converts
// one value. The same array also drives writing and --help. scenario.h says which file holds each table's array.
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

// One key. An array of fields ends with an entry whose name is NULL.
struct field {
    const char *name;
    enum field_type type;
    size_t offset;
    enum unit unit;
    const char *fallback; // the default; if NULL, a missing key leaves the value unchanged
    double least, most;   // the allowed range; if `most` is 0, the unit's own limit applies
    bool endless;         // also accepts "never" or "unlimited", as INFINITY
    bool is_list;         // a comma-separated text parameter, which a file may also write as an array
    bool is_io_threads;   // a count that may also be "auto", stored as IO_THREADS_AUTO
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
// Applies the defaults, then parses every key of `table` into `target`. `table` may be NULL. An unknown key is an
// error.
bool fields_read(const struct field *fields, const struct setting *table, void *target, struct error *error);
// Returns a quantity, count or boolean as a number, or NAN if it is unset.
double field_number(const struct field *field, const void *target);
// Returns the text of a choice or text field, or "auto" for an automatic thread count. Otherwise the span's data is
// NULL.
struct span field_text(const struct field *field, const void *target);
// Appends every key that is set as TOML, each followed by `separator`.
void fields_write(const struct field *fields, const void *target, const char *separator, struct buffer *text);
void toml_write_text(struct buffer *text, struct span value);
