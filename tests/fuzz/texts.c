// Fuzzes the parsers of what users write: quantities with units, CSV tables and scenarios.
#include "base/csv.h"
#include "base/text.h"
#include "scenarios/loader/presets.h"
#include "scenarios/loader/scenario.h"
#include "tests/fuzz/fuzz.h"

#include <math.h>
#include <stdlib.h>

#define UNITS (UNIT_GFLOPS + 1)

static void run_units(struct span input)
{
    enum unit unit = (enum unit)(fuzz_take_byte(&input) % UNITS);
    char *text = fuzz_text(input);
    struct error error = {""};
    double value;
    if (unit_parse(unit, text, &value, &error))
        REQUIRE(unit_format(unit, value).text[0] && strtod(format_exactly(value).text, NULL) == value);
    else
        REQUIRE(error.message[0]);
    free(text);
}

static void write_unit_seeds(void)
{
    static const char *const TEXTS[UNITS] = {"1e6",      "-0.5",  "20%",       "1.5 min", "4 MiB",
                                             "100 Mbps", "6/min", "8 TFLOP/s", "1_000"};
    for (int unit = 0; unit < UNITS; unit++)
        fuzz_add_seed((uint8_t)unit, span_of_text(TEXTS[unit]));
}

const struct fuzz_target FUZZ_UNITS = {"units", run_units, write_unit_seeds};

static void read_row(const struct csv *csv, const struct csv_row *row, enum unit unit)
{
    struct error error;
    double value;
    REQUIRE(row->count > 0 && csv_column(row, "from|rtt|time") < (int)row->count && !*csv_cell(row, row->count));
    for (size_t column = 0; column < row->count; column++) {
        struct short_text bare_unit = csv_column_unit(csv->rows.items, column, "ms");
        REQUIRE(!csv_quantity(csv, csv_cell(row, column), unit, bare_unit.text, &value, &error) || !isnan(value));
    }
}

static void run_csv(struct span input)
{
    enum unit unit = (enum unit)(fuzz_take_byte(&input) % UNITS);
    struct buffer contents = {0};
    buffer_append(&contents, input);
    text_decode_file(&contents);
    char *text = fuzz_text(buffer_span(&contents));
    struct csv csv;
    struct error error;
    if (csv_parse(&csv, "table.csv", text, &error))
        for (size_t i = 0; i < csv.rows.count; i++)
            read_row(&csv, &csv.rows.items[i], unit);
    csv_free(&csv);
    free(text);
    buffer_free(&contents);
}

static void write_csv_seeds(void)
{
    fuzz_add_seed(UNIT_SECONDS, span_of_text("# a comment\nfrom,to,rtt_ms\neu,\"u\"\"s\",103.5\r\n\n"));
    fuzz_add_seed(UNIT_SECONDS, span_of_text("\xef\xbb\xbfTitle\rtime (s);event\r1.234,5;join\r"));
    fuzz_add_seed(UNIT_BYTES, span_of("\xff\xfe"
                                      "a\0\t\0\x3d\xd8\x1d\xdc\n\0",
                                      12));
}

const struct fuzz_target FUZZ_CSV = {"csv", run_csv, write_csv_seeds};

// Such a scenario would have the loader open whatever path the fuzzer makes up.
static bool may_name_a_file(const char *text)
{
    return strstr(text, "matrix") || strstr(text, "trace") || strstr(text, "path") || strstr(text, "profile") ||
           strchr(text, '\\');
}

static void run_scenario(struct span input)
{
    fuzz_take_byte(&input);
    char *text = fuzz_text(input);
    struct scenario scenario = {0};
    struct error error;
    if (!may_name_a_file(text) &&
        scenario_load(&scenario, &(struct scenario_source){.path = "fuzz.toml", .text = text}, &error)) {
        struct buffer written = {0};
        struct scenario again;
        scenario_write(&scenario, &written);
        REQUIRE(scenario_load(&again, &(struct scenario_source){.path = "again.toml", .text = buffer_text(&written)},
                              &error));
        REQUIRE(again.peer_count == scenario.peer_count && again.faults.count == scenario.faults.count);
        scenario_free(&again);
        buffer_free(&written);
    }
    scenario_free(&scenario);
    free(text);
}

static void write_scenario_seeds(void)
{
    for (const struct preset *preset = PRESETS; preset->name; preset++)
        fuzz_add_seed(0, span_of_text(preset->text));
}

const struct fuzz_target FUZZ_SCENARIO = {"scenario", run_scenario, write_scenario_seeds};
