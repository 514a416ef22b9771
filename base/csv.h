// A CSV reader for files as people and spreadsheets save them. It accepts commas, semicolons or tabs, quotes, a
// byte-order mark, any line ending, and decimal commas. Empty rows and "#" comments are dropped. Title rows are for the
// caller to skip.
#pragma once

#include "base/arena.h"
#include "base/units.h"

struct csv_row {
    unsigned line;
    size_t count; // up to the last cell that is not empty
    char **cells; // trimmed
};

struct csv {
    ARRAY(struct csv_row) rows;
    char delimiter;
    bool has_decimal_point, has_decimal_comma; // seen in a cell that can be read in no other way
    struct arena arena;
};

// `text` is UTF-8, and `name` is for messages. Call csv_free after a failure too.
bool csv_parse(struct csv *csv, const char *name, const char *text, struct error *error);
void csv_free(struct csv *csv);

// Returns "" past the end of the row.
const char *csv_cell(const struct csv_row *row, size_t column);
// Returns the first column that has one of the "a|b|c" names, in any case and with or without a unit after it, or -1.
int csv_column(const struct csv_row *header, const char *names);
// Returns the unit after a column's name, as in "rtt_ms" or "time (s)"; else `fallback`.
struct short_text csv_column_unit(const struct csv_row *header, size_t column, const char *fallback);
// Reads a quantity. A bare number is in `bare_unit`. A number like 1,234 is refused unless the file shows what it
// means.
bool csv_quantity(const struct csv *csv, const char *cell, enum unit unit, const char *bare_unit, double *value,
                  struct error *error);
