// A table of text, printed with aligned columns. Initialize it with {.columns = n}.
#pragma once

#include "base/error.h"
#include "base/memory.h"

#include <stdio.h>

struct text_table {
    size_t columns;
    ARRAY(char *) cells;
};

// Adds the next cell, row by row.
PRINTF_LIKE(2) void text_table_add(struct text_table *text_table, const char *format, ...);
// Prints the table and frees it.
void text_table_print(struct text_table *text_table, FILE *output, const char *indent);
