// Formats JSON values as the cells of a text table or of CSV.
#pragma once

#include "base/buffer.h"
#include "base/text_table.h"

#include <jansson.h>

// Appends a string without quotes, a number at full precision, and nothing for null.
void cell_append(struct buffer *text, const json_t *value);
// Adds the value on one line, sanitized for a terminal.
void cell_add_to_table(struct text_table *text_table, const json_t *value);
// Prints the value, after a comma unless `is_first`. A string that a spreadsheet would run as a formula is prefixed
// with '.
void cell_print_csv(const json_t *value, bool is_first);
