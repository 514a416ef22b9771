// Reads `rtt_matrix` and `throughput_matrix`, CSV files with a figure for each pair of regions. A file is either a
// square matrix with the regions along both edges, or has one row for each pair.
#include "base/csv.h"
#include "base/text.h"
#include "scenarios/loader/sections.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#define FROM_COLUMNS "from|source|src|region_a"
#define WORD_SEPARATORS " _,.:;()[]"
#define TO_COLUMNS "to|destination|dst|region_b"

struct matrix_kind {
    const char *key, *figure, *columns, *usual_column;
    enum unit unit;
    const char *bare_unit;
    double least, most;
    // Gives the link its figure from a to b, and back. One of them may be NAN.
    void (*apply)(struct link_spec *link, double there, double back);
    bool needs_every_pair;
};

struct matrix {
    const struct matrix_kind *kind;
    struct topology *topology;
    const char *path;
    struct csv csv;
    double *values;  // for each pair of the scenario's regions; NAN if the file has none
    unsigned *lines; // the line of the file that has a number for each pair, or 0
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

// Tables are often filled in on one side of the diagonal only, so a zero means that nothing was measured.
static bool take_cell(struct matrix *matrix, const struct csv_row *row, const char *from, const char *to,
                      const char *cell, const char *unit)
{
    const struct matrix_kind *kind = matrix->kind;
    int a = region_named(matrix, from), b = region_named(matrix, to);
    double value;
    if (a < 0 || b < 0 || !*cell || text_choice_index("-|–|—|na|n/a|nan|null", cell) >= 0)
        return true;
    size_t place = (size_t)a * matrix->topology->regions.count + (size_t)b;
    bool valid = csv_quantity(&matrix->csv, cell, kind->unit, unit, &value, matrix->error) &&
                 (value == 0 || (value >= kind->least && value <= kind->most) ||
                  FAIL(matrix->error, "%s is out of range", cell)) &&
                 (value == 0 || isnan(matrix->values[place]) || matrix->values[place] == value ||
                  FAIL(matrix->error, "line %u gives another %s", matrix->lines[place], kind->figure));
    if (!valid)
        return FAIL_WITHIN(matrix->error, "%s:%u: from %s to %s", matrix->path, row->line, from, to);
    if (isnan(matrix->values[place]))
        matrix->lines[place] = row->line;
    if (value != 0)
        matrix->values[place] = value;
    return true;
}

// A column's name cannot hold a slash in every tool, so rates are often headed "mbit_s" or "mbit_per_s".
static void spell_rate(const struct matrix *matrix, char *text)
{
    static const char *const ENDINGS[] = {"_per_s", "_sec", "_s"};
    for (size_t i = 0; matrix->kind->unit == UNIT_BITS_PER_S && i < COUNT_OF(ENDINGS); i++) {
        char *ending = strcasestr(text, ENDINGS[i]);
        if (ending && !isalpha((uint8_t)ending[strlen(ENDINGS[i])]))
            memcpy(ending, "/s", sizeof "/s");
    }
}

// Finds the unit in a heading such as "RTT (s)" or "Throughput in Gbit/s". Units of time are also ordinary words, as in
// "min RTT to us", so one counts only alone, after "in", or after a bracket or an underscore.
static bool find_unit(const struct matrix *matrix, const char *heading, struct short_text *unit)
{
    struct buffer text = {0};
    buffer_print(&text, "%s", heading);
    spell_rate(matrix, (char *)buffer_text(&text));
    bool is_found = false, follows_in = false;
    for (const char *rest = buffer_text(&text); *rest && !is_found;) {
        size_t gap = strspn(rest, WORD_SEPARATORS), length = strcspn(rest + gap, WORD_SEPARATORS);
        bool is_marked = follows_in || length == text.size || strcspn(rest, "([_") < gap;
        struct short_text one;
        struct error ignored;
        double value;
        snprintf(one.text, sizeof one.text, "1 %.*s", (int)length, rest + gap);
        is_found = length && unit_parse(matrix->kind->unit, one.text, &value, &ignored) &&
                   (matrix->kind->unit != UNIT_SECONDS || (is_marked && value <= 1));
        if (is_found)
            snprintf(unit->text, sizeof unit->text, "%.*s", (int)length, rest + gap);
        follows_in = strcasecmp(one.text, "1 in") == 0;
        rest += gap + length;
    }
    buffer_free(&text);
    return is_found;
}

// The unit that the rows above the header state, or else the usual one.
static struct short_text unit_of_title(const struct matrix *matrix, const struct csv_row *header)
{
    struct short_text unit;
    snprintf(unit.text, sizeof unit.text, "%s", matrix->kind->bare_unit);
    for (const struct csv_row *row = matrix->csv.rows.items; row < header; row++)
        for (size_t i = 0; i < row->count; i++)
            find_unit(matrix, row->cells[i], &unit);
    return unit;
}

// A word in the unit's place that is no unit is returned as it is, so that the first figure is refused for it.
static struct short_text unit_of_column(const struct matrix *matrix, const struct csv_row *header, size_t column)
{
    struct short_text unit = csv_column_unit(header, column, unit_of_title(matrix, header).text);
    find_unit(matrix, csv_cell(header, column), &unit);
    return unit;
}

static bool lists_pairs(const struct matrix *matrix, const struct csv_row *row)
{
    return csv_column(row, FROM_COLUMNS) >= 0 && csv_column(row, TO_COLUMNS) >= 0 &&
           csv_column(row, matrix->kind->columns) >= 0;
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
    size_t figure = (size_t)csv_column(header, matrix->kind->columns);
    for (const struct csv_row *row = header + 1; row < end; row++)
        if (!take_cell(matrix, row, csv_cell(row, from), csv_cell(row, to), csv_cell(row, figure),
                       unit_of_column(matrix, header, figure).text))
            return false;
    return true;
}

static bool read_square(struct matrix *matrix, const struct csv_row *header, const struct csv_row *end)
{
    struct short_text unit = unit_of_title(matrix, header);
    find_unit(matrix, header->cells[0], &unit);
    for (const struct csv_row *row = header + 1; row < end; row++)
        for (size_t column = 1; column < row->count; column++)
            if (strcasecmp(row->cells[0], header->cells[0]) != 0 &&
                !take_cell(matrix, row, row->cells[0], csv_cell(header, column), row->cells[column], unit.text))
                return false;
    return true;
}

static bool read_rows(struct matrix *matrix)
{
    const struct csv_row *end = matrix->csv.rows.items + matrix->csv.rows.count;
    for (const struct csv_row *header = matrix->csv.rows.items; header + 1 < end; header++) {
        if (!lists_pairs(matrix, header) && !heads_square(header))
            continue;
        for (const struct csv_row *row = header + 1; row < end; row++)
            if (row->count > header->count)
                return FAIL(matrix->error,
                            "%s:%u: this row has %zu cells, and the header %zu; is there a decimal comma "
                            "in a file that is separated by commas?",
                            matrix->path, row->line, row->count, header->count);
        return lists_pairs(matrix, header) ? read_pairs(matrix, header, end) : read_square(matrix, header, end);
    }
    return FAIL(matrix->error,
                "%s has no header: expected the regions along the first row and down the first column, or "
                "the columns from, to and %s",
                matrix->path, matrix->kind->usual_column);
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

static bool make_links(const struct matrix *matrix, struct buffer *warnings)
{
    struct topology *topology = matrix->topology;
    const char **names = topology->regions.items;
    size_t count = topology->regions.count, missing = 0;
    if (count == 1)
        return FAIL(matrix->error, "no host group has a region, so %s would not be used", matrix->path);
    for (uint32_t b = 1; b < count; b++) {
        if (!check_region(matrix, names[b]))
            return false;
        for (uint32_t a = 1; a <= b; a++) {
            size_t there = a * count + b, back = b * count + a;
            if (!isnan(matrix->values[there]) || !isnan(matrix->values[back]))
                matrix->kind->apply(topology_link(topology, a, b), matrix->values[there], matrix->values[back]);
            else if (a != b && matrix->kind->needs_every_pair && !matrix->lines[there] && !matrix->lines[back])
                return FAIL(matrix->error, "%s has no %s between %s and %s", matrix->path, matrix->kind->figure,
                            names[a], names[b]);
            else if (a != b && missing++ == 0)
                buffer_print(warnings, "%s has no %s between %s and %s", matrix->path, matrix->kind->figure, names[a],
                             names[b]);
        }
    }
    if (missing > 1)
        buffer_print(warnings, ", nor for %zu more pairs of regions", missing - 1);
    if (missing)
        buffer_print(warnings, "; a zero or an empty cell counts as not measured\n");
    return true;
}

// Measured tables have outliers in one direction, so a link takes the smaller of its two round-trip times.
static void apply_rtt(struct link_spec *link, double there_s, double back_s)
{
    link->path.rtt_s = fmin(there_s, back_s);
    link->has_own_rtt = true;
}

static void apply_throughput(struct link_spec *link, double there_bits_per_s, double back_bits_per_s)
{
    link->pair_bits_per_s[0] = isnan(there_bits_per_s) ? back_bits_per_s : there_bits_per_s;
    link->pair_bits_per_s[1] = isnan(back_bits_per_s) ? there_bits_per_s : back_bits_per_s;
}

static bool read_matrix(struct scenario *scenario, const struct matrix_kind *kind, const struct setting *setting,
                        struct error *error)
{
    if (!setting_expect(setting, SETTING_SCALAR, error))
        return false;
    struct matrix matrix = {kind, &scenario->topology, setting_path(&scenario->arena, setting), .error = error};
    size_t pairs = scenario->topology.regions.count * scenario->topology.regions.count;
    matrix.values = ARENA_ARRAY(&scenario->arena, double, pairs);
    matrix.lines = ARENA_ARRAY(&scenario->arena, unsigned, pairs);
    for (size_t i = 0; i < pairs; i++)
        matrix.values[i] = NAN;
    const char *text = settings_read_file(&scenario->arena, matrix.path, error);
    bool valid = text && csv_parse(&matrix.csv, matrix.path, text, error) && read_rows(&matrix) &&
                 make_links(&matrix, &scenario->warnings);
    csv_free(&matrix.csv);
    return valid || setting_blame(setting, error);
}

bool region_matrices_read(struct scenario *scenario, const struct setting *network, struct error *error)
{
    static const struct matrix_kind KINDS[] = {
        {"rtt_matrix", "round trip", "rtt|delay|latency|ping", "rtt_ms", UNIT_SECONDS, "ms", 0, 3600, apply_rtt, true},
        {"throughput_matrix", "throughput", "throughput|bandwidth|rate", "throughput_mbit_s", UNIT_BITS_PER_S, "Mbit/s",
         1e3, 1e14, apply_throughput, false},
    };
    for (size_t i = 0; i < COUNT_OF(KINDS); i++) {
        const struct setting *setting = setting_find(network, KINDS[i].key);
        if (setting && !read_matrix(scenario, &KINDS[i], setting, error))
            return false;
    }
    return true;
}
