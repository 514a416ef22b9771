#include "base/text_table.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdlib.h>

void text_table_add(struct text_table *text_table, const char *format, ...)
{
    char *cell;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&cell, format, arguments);
    va_end(arguments);
    if (length < 0)
        out_of_memory(strlen(format));
    for (char *next = cell; *next; next++)
        if ((unsigned char)*next < ' ')
            *next = ' ';
    *ARRAY_APPEND(text_table->cells) = cell;
}

void text_table_print(struct text_table *text_table, FILE *output, const char *indent)
{
    size_t *widths = NEW_ARRAY(size_t, text_table->columns);
    for (size_t i = 0; i < text_table->cells.count; i++)
        widths[i % text_table->columns] = MAX(widths[i % text_table->columns], text_width(text_table->cells.items[i]));
    size_t padding = 0;
    for (size_t i = 0; i < text_table->cells.count; i++) {
        char *cell = text_table->cells.items[i];
        size_t column = i % text_table->columns;
        if (column == 0) {
            fputs(indent, output);
            padding = 0;
        }
        if (*cell) {
            fprintf(output, "%*s%s", (int)padding, "", cell);
            padding = 0;
        }
        padding += widths[column] - text_width(cell) + 2;
        if (column + 1 == text_table->columns || i + 1 == text_table->cells.count)
            fputc('\n', output);
        free(cell);
    }
    free(widths);
    free(text_table->cells.items);
    *text_table = (struct text_table){.columns = text_table->columns};
}
