// A table of text, printed with aligned columns. Initialize it with {.columns = n}.
#pragma once

#include "base/error.h"
#include "base/memory.h"

#include <stdio.h>

struct grid {
    size_t columns;
    ARRAY(char *) cells;
};

// Adds the next cell, row by row.
PRINTF_LIKE(2) void grid_add(struct grid *grid, const char *format, ...);
// Prints the table and frees it.
void grid_print(struct grid *grid, FILE *output, const char *indent);
