// Parsing and formatting of quantities with units.
#include "base/memory.h"
#include "base/units.h"

#include <criterion/criterion.h>

Test(units, quantities_as_people_write_them)
{
    static const struct {
        enum unit unit;
        const char *text;
        double value;
    } CASES[] = {
        {UNIT_SECONDS, "40 ms", 0.04},        {UNIT_SECONDS, "40ms", 0.04},
        {UNIT_SECONDS, " 1.5 min ", 90},      {UNIT_SECONDS, "7", 7},
        {UNIT_SECONDS, "250 µs", 250e-6},     {UNIT_BYTES, "2.7MB", 2.7e6},
        {UNIT_BYTES, "4 MiB", 4194304},       {UNIT_BITS_PER_S, "100Mbps", 1e8},
        {UNIT_BITS_PER_S, "100 Mbit/s", 1e8}, {UNIT_BITS_PER_S, "100 Mb/s", 1e8},
        {UNIT_BITS_PER_S, "100 MB/s", 8e8},   {UNIT_BITS_PER_S, "1e9", 1e9},
        {UNIT_FRACTION, "20%", 0.2},          {UNIT_PER_S, "6/min", 0.1},
        {UNIT_FLOPS, "8.1 TFLOP/s", 8.1e12},  {UNIT_COUNT, "100_000", 1e5},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        double value = -1;
        struct error error = {""};
        cr_expect(unit_parse(CASES[i].unit, CASES[i].text, &value, &error) && value == CASES[i].value, "%s: %.17g %s",
                  CASES[i].text, value, error.message);
    }
}

Test(units, what_is_wrong_or_ambiguous_is_refused)
{
    static const struct {
        enum unit unit;
        const char *text;
    } CASES[] = {
        {UNIT_SECONDS, ""},      {UNIT_SECONDS, "fast"}, {UNIT_SECONDS, "40 Mbit/s"},     {UNIT_SECONDS, "nan"},
        {UNIT_SECONDS, "1e999"}, {UNIT_BYTES, "5 ms"},   {UNIT_BITS_PER_S, "1,5 Gbit/s"}, {UNIT_COUNT, "2.5"},
        {UNIT_COUNT, "3 peers"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        double value;
        struct error error;
        cr_expect_not(unit_parse(CASES[i].unit, CASES[i].text, &value, &error), "\"%s\" was taken", CASES[i].text);
    }
}

Test(units, figures_for_people)
{
    cr_expect_str_eq(unit_format(UNIT_SECONDS, 0.00125).text, "1.25 ms");
    cr_expect_str_eq(unit_format(UNIT_BYTES, 3 * GIB).text, "3 GiB");
    cr_expect_str_eq(unit_format(UNIT_COUNT, 1234567).text, "1,234,567");
    cr_expect_str_neq(unit_format(UNIT_FRACTION, 0.999999).text, "100%");
    cr_expect_str_eq(format_exactly(0.1).text, "0.1");
}
