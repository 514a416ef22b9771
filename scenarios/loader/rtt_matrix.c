// Reads `rtt_matrix`, a CSV file of round-trip times between regions. The file is either a square matrix with the
// regions along both edges, or has one row for each pair.
#include "base/csv.h"
#include "base/text.h"
#include "scenarios/loader/sections.h"

#include <stdlib.h>
#include <strings.h>

#define FROM_COLUMNS "from|source|src|region_a"
#define TO_COLUMNS "to|destination|dst|region_b"
#define RTT_COLUMNS "rtt|delay|latency|ping"
#define MOST_RTT_S 3600

struct matrix {
    struct topology *topology;
    const char *path;
    struct csv csv;
    double *rtt_s;   // for each pair of the scenario's regions; NAN if the file has no value
    unsigned *lines; // the line of the file that gave each value
    struct error *error;
};

// Returns -1 if no host group is in that region.
static int region_named(const struct matrix *matrix, const char *name)
{
    for (size_t i = 1; i < matrix->topology->regions.count; i++)
        if (strcasecmp(matrix->topology->regions.items[i], name) == 0)
            return (int)i;
    return -1;
}

static bool take_cell(struct matrix *matrix, const struct csv_row *row, const char *from, const char *to,
                      const char *cell, const char *unit)
{
    int a = region_named(matrix, from), b = region_named(matrix, to);
    double rtt_s;
    if (a < 0 || b < 0 || !*cell || text_choice_index("-|–|—|na|n/a|nan|null", cell) >= 0)
        return true;
    size_t place = (size_t)a * matrix->topology->regions.count + (size_t)b;
    bool valid = csv_quantity(&matrix->csv, cell, UNIT_SECONDS, unit, &rtt_s, matrix->error) &&
                 ((rtt_s >= 0 && rtt_s <= MOST_RTT_S) || FAIL(matrix->error, "%s is out of range", cell)) &&
                 (!matrix->lines[place] || matrix->rtt_s[place] == rtt_s ||
                  FAIL(matrix->error, "line %u gives another round trip", matrix->lines[place]));
    if (!valid)
        return FAIL_WITHIN(matrix->error, "%s:%u: from %s to %s", matrix->path, row->line, from, to);
    matrix->rtt_s[place] = rtt_s;
    matrix->lines[place] = row->line;
    return true;
}

static bool lists_pairs(const struct csv_row *row)
{
    return csv_column(row, FROM_COLUMNS) >= 0 && csv_column(row, TO_COLUMNS) >= 0 && csv_column(row, RTT_COLUMNS) >= 0;
}

// Recognizes the header of a square matrix: one of its columns names the region that starts the next row.
static bool heads_square(const struct csv_row *row)
{
    for (size_t i = 1; i < row->count; i++)
        if (*row[1].cells[0] && strcasecmp(row->cells[i], row[1].cells[0]) == 0)
            return true;
    return false;
}

static bool read_pairs(struct matrix *matrix, const struct csv_row *header, const struct csv_row *end)
{
    size_t from = (size_t)csv_column(header, FROM_COLUMNS), to = (size_t)csv_column(header, TO_COLUMNS);
    size_t rtt = (size_t)csv_column(header, RTT_COLUMNS);
    for (const struct csv_row *row = header + 1; row < end; row++)
        if (!take_cell(matrix, row, csv_cell(row, from), csv_cell(row, to), csv_cell(row, rtt),
                       csv_column_unit(header, rtt, "ms").text))
            return false;
    return true;
}

static bool read_square(struct matrix *matrix, const struct csv_row *header, const struct csv_row *end)
{
    for (const struct csv_row *row = header + 1; row < end; row++)
        for (size_t column = 1; column < row->count; column++)
            if (strcasecmp(row->cells[0], header->cells[0]) != 0 &&
                !take_cell(matrix, row, row->cells[0], csv_cell(header, column), row->cells[column], "ms"))
                return false;
    return true;
}

static bool read_rows(struct matrix *matrix)
{
    const struct csv_row *end = matrix->csv.rows.items + matrix->csv.rows.count;
    for (const struct csv_row *header = matrix->csv.rows.items; header + 1 < end; header++) {
        if (!lists_pairs(header) && !heads_square(header))
            continue;
        for (const struct csv_row *row = header + 1; row < end; row++)
            if (row->count > header->count)
                return FAIL(matrix->error,
                            "%s:%u: this row has %zu cells, and the header %zu; is there a decimal comma "
                            "in a file that is separated by commas?",
                            matrix->path, row->line, row->count, header->count);
        return lists_pairs(header) ? read_pairs(matrix, header, end) : read_square(matrix, header, end);
    }
    return FAIL(matrix->error,
                "%s has no header: expected the regions along the first row and down the first column, or "
                "the columns from, to and rtt_ms",
                matrix->path);
}

static bool check_region(const struct matrix *matrix, const char *name)
{
    struct suggestion suggestion = {.typed = name};
    for (size_t row = 0; row < matrix->csv.rows.count; row++) {
        for (size_t i = 0; i < matrix->csv.rows.items[row].count; i++) {
            const char *cell = matrix->csv.rows.items[row].cells[i];
            if (strcasecmp(cell, name) == 0)
                return true;
            if (*cell > '9')
                suggestion_offer(&suggestion, span_of_text(cell));
        }
    }
    error_set(matrix->error, "%s has no region \"%s\"", matrix->path, name);
    suggestion_append(&suggestion, "", matrix->error);
    return false;
}

// Measured tables have outliers in one direction, so a link takes the smaller of its two round-trip times.
static bool make_links(const struct matrix *matrix)
{
    struct topology *topology = matrix->topology;
    size_t count = topology->regions.count;
    if (count == 1)
        return FAIL(matrix->error, "no host group has a region, so %s would not be used", matrix->path);
    for (uint32_t a = 1; a < count; a++) {
        if (!check_region(matrix, topology->regions.items[a]))
            return false;
        for (uint32_t b = 1; b <= a; b++) {
            double rtt_s = fmin(matrix->rtt_s[a * count + b], matrix->rtt_s[b * count + a]);
            if (!isnan(rtt_s))
                topology_link(topology, a, b)->path.rtt_s = rtt_s;
            else if (a != b)
                return FAIL(matrix->error, "%s has no round trip between %s and %s", matrix->path,
                            topology->regions.items[b], topology->regions.items[a]);
        }
    }
    return true;
}

bool rtt_matrix_read(struct scenario *scenario, const struct setting *setting, struct error *error)
{
    if (!setting_expect(setting, SETTING_SCALAR, error))
        return false;
    struct matrix matrix = {&scenario->topology, setting_path(&scenario->arena, setting), .error = error};
    size_t pairs = scenario->topology.regions.count * scenario->topology.regions.count;
    matrix.rtt_s = ARENA_ARRAY(&scenario->arena, double, pairs);
    matrix.lines = ARENA_ARRAY(&scenario->arena, unsigned, pairs);
    for (size_t i = 0; i < pairs; i++)
        matrix.rtt_s[i] = NAN;
    const char *text = settings_read_file(&scenario->arena, matrix.path, error);
    bool valid = text && csv_parse(&matrix.csv, matrix.path, text, error) && read_rows(&matrix) && make_links(&matrix);
    csv_free(&matrix.csv);
    return valid || setting_blame(setting, error);
}
