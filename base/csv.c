#include "base/csv.h"

#include "base/buffer.h"
#include "base/text.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define DIGITS "0123456789"
#define NAME_SEPARATORS " _([/"

// A spreadsheet's error value, such as #N/A, also begins with #, and its row must not be dropped as a comment.
static bool is_comment(const char *line)
{
    static const char *const ERRORS[] = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"};
    for (size_t i = 0; i < COUNT_OF(ERRORS); i++)
        if (strncmp(line, ERRORS[i], strlen(ERRORS[i])) == 0)
            return false;
    return *line == '#';
}

// Counts the lines that contain each candidate, since decimal commas can outnumber semicolons. A comma loses a tie.
static char guess_delimiter(const char *text)
{
    static const char CANDIDATES[] = ";\t,";
    size_t lines_with[sizeof CANDIDATES - 1] = {0}, best = sizeof CANDIDATES - 2;
    for (size_t length; *text; text += length + (text[length] != '\0')) {
        length = strcspn(text, "\r\n");
        for (size_t i = 0; !is_comment(text) && i < COUNT_OF(lines_with); i++)
            lines_with[i] += memchr(text, CANDIDATES[i], length) != NULL;
    }
    for (size_t i = COUNT_OF(lines_with); i-- > 0;)
        if (lines_with[i] > 0 && lines_with[i] >= lines_with[best])
            best = i;
    return CANDIDATES[best];
}

// Returns the point or comma in a leading number like 1,234, where it could mark decimals or thousands; else 0.
static char ambiguous_mark(const char *cell)
{
    size_t whole = strspn(cell, DIGITS);
    bool marked = cell[whole] == '.' || cell[whole] == ',';
    if (!marked || whole == 0 || whole > 3 || *cell == '0' || strspn(cell + whole + 1, DIGITS) != 3)
        return 0;
    return cell[whole];
}

static void record_decimal_mark(struct csv *csv, const char *cell)
{
    const char *mark = cell + strspn(cell, DIGITS);
    if (mark == cell || (*mark != '.' && *mark != ',') || ambiguous_mark(cell))
        return;
    size_t decimals = strspn(mark + 1, DIGITS);
    if (decimals > 0 && (mark[1 + decimals] == '\0' || mark[1 + decimals] == ' '))
        *(*mark == '.' ? &csv->has_decimal_point : &csv->has_decimal_comma) = true;
}

struct reader {
    const char *name, *next;
    unsigned line;
    struct buffer cell;
};

static bool read_cell(struct csv *csv, struct reader *reader, char **cell, struct error *error)
{
    const char *next = reader->next + strspn(reader->next, " ");
    reader->cell.size = 0;
    if (*next == '"') {
        unsigned first_line = reader->line;
        for (next++; *next != '"' || *++next == '"'; next++) {
            if (!*next)
                return FAIL(error, "%s:%u: a quote is never closed", reader->name, first_line);
            reader->line += *next == '\n';
            buffer_append_byte(&reader->cell, (uint8_t)*next);
        }
    }
    for (; *next && *next != csv->delimiter && *next != '\r' && *next != '\n'; next++)
        buffer_append_byte(&reader->cell, (uint8_t)*next);
    reader->next = next;
    *cell = arena_text(&csv->arena, span_of_text(text_trim(buffer_text(&reader->cell))));
    return true;
}

static bool read_row(struct csv *csv, struct reader *reader, struct error *error)
{
    struct csv_row row = {.line = reader->line};
    ARRAY(char *) cells = {0};
    bool valid = true;
    for (bool more = !is_comment(reader->next); more; reader->next += more) {
        valid = read_cell(csv, reader, ARRAY_APPEND(cells), error);
        if (valid && *cells.items[cells.count - 1]) {
            row.count = cells.count;
            record_decimal_mark(csv, cells.items[cells.count - 1]);
        }
        more = valid && *reader->next == csv->delimiter;
    }
    if (row.count > 0) {
        row.cells = memcpy(ARENA_ARRAY(&csv->arena, char *, row.count), cells.items, row.count * sizeof(char *));
        *ARRAY_APPEND(csv->rows) = row;
    }
    free(cells.items);
    reader->next += strcspn(reader->next, "\r\n");
    reader->next += *reader->next == '\r';
    reader->next += *reader->next == '\n';
    reader->line++;
    return valid;
}

bool csv_parse(struct csv *csv, const char *name, const char *text, struct error *error)
{
    *csv = (struct csv){.delimiter = guess_delimiter(text)};
    struct reader reader = {.name = name, .next = text, .line = 1};
    if (strncasecmp(text, "sep=", 4) == 0 && text[4]) { // Excel's way to name the delimiter
        csv->delimiter = text[4];
        reader.next += 5;
    }
    bool valid = true;
    while (valid && *reader.next)
        valid = read_row(csv, &reader, error);
    buffer_free(&reader.cell);
    return valid;
}

void csv_free(struct csv *csv)
{
    free(csv->rows.items);
    arena_free(&csv->arena);
}

const char *csv_cell(const struct csv_row *row, size_t column)
{
    return column < row->count ? row->cells[column] : "";
}

int csv_column(const struct csv_row *header, const char *names)
{
    for (size_t i = 0; i < header->count; i++) {
        struct short_text name;
        snprintf(name.text, sizeof name.text, "%.*s", (int)strcspn(header->cells[i], NAME_SEPARATORS),
                 header->cells[i]);
        if (text_choice_index(names, name.text) >= 0 || text_choice_index(names, header->cells[i]) >= 0)
            return (int)i;
    }
    return -1;
}

struct short_text csv_column_unit(const struct csv_row *header, size_t column, const char *fallback)
{
    const char *unit = csv_cell(header, column);
    unit += strcspn(unit, NAME_SEPARATORS);
    unit += strspn(unit, NAME_SEPARATORS);
    unit = *unit ? unit : fallback;
    struct short_text result;
    snprintf(result.text, sizeof result.text, "%.*s", (int)strcspn(unit, ")]"), unit);
    return result;
}

// Returns '.' or ',', or 0 if the file does not show which one marks decimals.
static char decimal_mark(const struct csv *csv)
{
    if (csv->has_decimal_point != csv->has_decimal_comma)
        return csv->has_decimal_point ? '.' : ',';
    return 0;
}

bool csv_quantity(const struct csv *csv, const char *cell, enum unit unit, const char *bare_unit, double *value,
                  struct error *error)
{
    const char *point = strrchr(cell, '.'), *comma = strrchr(cell, ',');
    char decimal = comma && (!point || comma > point) ? ',' : '.';
    char doubtful = point && comma ? '\0' : ambiguous_mark(cell);
    if (doubtful && decimal_mark(csv))
        decimal = decimal_mark(csv);
    else if (doubtful && csv->delimiter != (doubtful == '.' ? ',' : ';'))
        return FAIL(error,
                    "\"%s\" is ambiguous: '%c' may mark decimals or thousands; save it without thousands "
                    "separators, or with another number of decimals",
                    cell, doubtful);
    struct buffer plain = {0};
    for (const char *next = cell; *next; next++)
        if (*next == decimal || (*next != '.' && *next != ',') || strspn(next + 1, DIGITS) != 3)
            buffer_append_byte(&plain, (uint8_t)(*next == decimal ? '.' : *next));
    if (plain.size > 0 && isdigit(plain.data[plain.size - 1]))
        buffer_print(&plain, " %s", bare_unit);
    bool valid = unit_parse(unit, buffer_text(&plain), value, error);
    buffer_free(&plain);
    return valid;
}
