#include "base/units.h"

#include "base/memory.h"
#include "base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

struct scale {
    const char *name;
    double factor;
};

static const struct {
    const char *name, *expected;
} UNITS[] = {
    [UNIT_COUNT] = {"count", "a whole number"},
    [UNIT_NUMBER] = {"", "a number"},
    [UNIT_FRACTION] = {"fraction", "a fraction such as 0.2 or \"20%\""},
    [UNIT_SECONDS] = {"s", "a time such as \"40 ms\" (ns, us, ms, s, min, h, d)"},
    [UNIT_BYTES] = {"bytes", "a size such as \"2.7 MB\" (B, kB, MB, GB, KiB, MiB, GiB)"},
    [UNIT_BITS_PER_S] = {"bit/s", "a rate such as \"100 Mbit/s\" (kbit/s, Mbit/s, Gbit/s, Mbps, MB/s)"},
    [UNIT_PER_S] = {"1/s", "a frequency such as \"2/min\" (/s, /min, /h, /d)"},
    [UNIT_FLOPS] = {"FLOP/s", "a speed such as \"80 GFLOP/s\""},
    [UNIT_GFLOPS] = {"GFLOP/s", "a number"},
    [UNIT_MONEY] = {"money", "a price such as 1.25, without its currency"},
};

const char *unit_name(enum unit unit)
{
    return UNITS[unit].name;
}

enum unit unit_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(UNITS); i++)
        if (strcmp(name, UNITS[i].name) == 0)
            return (enum unit)i;
    return UNIT_NUMBER;
}

// The *_factor functions return the named unit's value in base units, or 0 for a name that they do not know.

static double time_factor(const char *name)
{
    static const struct {
        const char *names;
        double factor;
    } TIMES[] = {
        {"ns|nsec|nanosecond|nanoseconds", 1e-9},
        {"us|µs|μs|usec|microsecond|microseconds", 1e-6},
        {"ms|msec|msecs|millisecond|milliseconds", 1e-3},
        {"s|sec|secs|second|seconds", 1},
        {"m|min|mins|minute|minutes", 60},
        {"h|hr|hrs|hour|hours", 3600},
        {"d|day|days", 86400},
    };
    for (size_t i = 0; i < COUNT_OF(TIMES); i++)
        if (text_choice_index(TIMES[i].names, name) >= 0)
            return TIMES[i].factor;
    return 0;
}

// Takes a prefix such as k or Mi off the name, and returns its factor. Nobody means millibits, so the letter's case
// does not matter.
static double take_prefix(const char **name)
{
    static const char PREFIXES[] = "kmgtp";
    const char *found = **name ? strchr(PREFIXES, tolower((unsigned char)**name)) : NULL;
    if (!found)
        return 1;
    bool binary = tolower((unsigned char)(*name)[1]) == 'i';
    *name += binary ? 2 : 1;
    double factor = 1;
    for (const char *step = PREFIXES; step <= found; step++)
        factor *= binary ? 1024 : 1000;
    return factor;
}

static double bits_factor(const char *name)
{
    double prefix = take_prefix(&name);
    if (strcmp(name, "B") == 0 || text_choice_index("byte|bytes", name) >= 0)
        return 8 * prefix;
    return strcmp(name, "b") == 0 || text_choice_index("bit|bits", name) >= 0 ? prefix : 0;
}

static void drop_per_second(char *name)
{
    static const char *const ENDINGS[] = {"/s", "/sec", "/second", "ps"};
    size_t length = strlen(name);
    for (size_t i = 0; i < COUNT_OF(ENDINGS); i++)
        if (length > strlen(ENDINGS[i]) && strcasecmp(name + length - strlen(ENDINGS[i]), ENDINGS[i]) == 0)
            name[length - strlen(ENDINGS[i])] = '\0';
}

static double flops_factor(const char *name)
{
    double prefix = take_prefix(&name);
    return text_choice_index("flop|flops|flop/s", name) >= 0 ? prefix : 0;
}

static double count_factor(const char *name)
{
    static const char *const POWERS[] = {"k|thousand", "m|million", "b|g|billion", "t|trillion"};
    for (size_t i = 0; i < COUNT_OF(POWERS); i++)
        if (text_choice_index(POWERS[i], name) >= 0)
            return pow(1000, (double)i + 1);
    return 0;
}

static double factor_of(enum unit unit, char *name)
{
    switch (unit) {
    case UNIT_COUNT:
        return count_factor(name);
    case UNIT_FRACTION:
        return strcmp(name, "%") == 0 ? 0.01 : 0;
    case UNIT_SECONDS:
        return time_factor(name);
    case UNIT_BYTES:
        return bits_factor(name) / 8;
    case UNIT_BITS_PER_S:
        drop_per_second(name);
        return bits_factor(name);
    case UNIT_PER_S:
        return name[0] == '/' && time_factor(name + 1) > 0 ? 1 / time_factor(name + 1) : 0;
    case UNIT_FLOPS:
        return flops_factor(name);
    default:
        return 0;
    }
}

// Drops spaces, the no-break ones of word processors included, and the underscores of 1_000.
static bool strip_separators(char *stripped, size_t capacity, const char *text)
{
    size_t length = 0;
    while (*text && length + 1 < capacity) {
        size_t blank = text_blank_length(text);
        bool between_digits =
            length && isdigit((unsigned char)stripped[length - 1]) && isdigit((unsigned char)text[blank ? blank : 1]);
        if (blank && between_digits)
            return false;
        if (blank || (*text == '_' && between_digits))
            text += blank ? blank : 1;
        else
            stripped[length++] = *text++;
    }
    stripped[length] = '\0';
    return *text == '\0';
}

bool unit_parse(enum unit unit, const char *text, double *value, struct error *error)
{
    char stripped[64];
    char *name = stripped;
    if (strip_separators(stripped, sizeof stripped, text + (unit == UNIT_MONEY && *text == '$')) &&
        !strpbrk(stripped, "xX"))
        *value = strtod(stripped, &name);
    if (name == stripped || !isfinite(*value))
        return FAIL(error, "\"%s\" is not %s", text, UNITS[unit].expected);
    if (*name == ',')
        return FAIL(error, "the comma in \"%s\" is ambiguous: write a decimal point, and no thousands separator", text);
    if (*name && unit == UNIT_BYTES && name[strlen(name) - 1] == 'b')
        return FAIL(error, "\"%s\" would be bits, but this is a size: write B for bytes, as in \"2.7 MB\"", text);
    if (*name) {
        double factor = factor_of(unit, name);
        if (factor == 0)
            return FAIL(error, "\"%s\" has an unknown unit: expected %s", text, UNITS[unit].expected);
        // Dividing by a whole number keeps "1 ms" the same double as 0.001.
        *value = factor < 1 ? *value / round(1 / factor) : *value * factor;
        // 1.1 has no exact double, so "1.1B" is a hair off its whole number.
        if (unit == UNIT_COUNT && fabs(*value - round(*value)) <= 1e-15 * fabs(*value))
            *value = round(*value);
    }
    if (unit == UNIT_COUNT && *value != floor(*value))
        return FAIL(error, "\"%s\" is not %s", text, UNITS[unit].expected);
    return true;
}

static struct short_text format_grouped(double value, const char *suffix)
{
    char digits[24];
    struct short_text result = {0};
    size_t count = (size_t)snprintf(digits, sizeof digits, "%.0f", fabs(value)), length = 0;
    if (value < 0)
        result.text[length++] = '-';
    for (size_t i = 0; i < count; i++) {
        if (i > 0 && (count - i) % 3 == 0)
            result.text[length++] = ',';
        result.text[length++] = digits[i];
    }
    snprintf(result.text + length, sizeof result.text - length, "%s", suffix);
    return result;
}

static struct short_text format_number(double value, const char *suffix)
{
    if (fabs(value) >= 999.5 && fabs(value) < 1e18)
        return format_grouped(value, suffix);
    struct short_text result;
    snprintf(result.text, sizeof result.text, "%.3g%s", value, suffix);
    return result;
}

// `scales` ascend and end with a NULL name.
static struct short_text format_scaled(double value, const struct scale *scales)
{
    while (scales[1].name && fabs(value) >= scales[1].factor * 0.9995)
        scales++;
    return format_number(value / scales->factor, scales->name);
}

struct short_text unit_format(enum unit unit, double value)
{
    static const struct scale TIMES[] = {{" ns", 1e-9}, {" µs", 1e-6}, {" ms", 1e-3}, {" s", 1}, {0}};
    static const struct scale LONG_TIMES[] = {{" min", 60}, {" h", 3600}, {0}};
    static const struct scale SIZES[] = {{" B", 1},        {" KiB", 0x1p10}, {" MiB", 0x1p20},
                                         {" GiB", 0x1p30}, {" TiB", 0x1p40}, {0}};
    static const struct scale RATES[] = {{" bit/s", 1}, {" kbit/s", 1e3}, {" Mbit/s", 1e6}, {" Gbit/s", 1e9}, {0}};
    static const struct scale SPEEDS[] = {{" FLOP/s", 1}, {" GFLOP/s", 1e9}, {" TFLOP/s", 1e12}, {0}};
    struct short_text result;
    switch (unit) {
    case UNIT_FRACTION:
        // 99.996% must not be rounded to 100%.
        snprintf(result.text, sizeof result.text, value > 0.9999 && value < 1 ? "%.8g%%" : "%.4g%%", value * 100);
        return result;
    case UNIT_SECONDS:
        return value == 0 ? format_number(0, " s") : format_scaled(value, fabs(value) < 120 ? TIMES : LONG_TIMES);
    case UNIT_BYTES:
        return format_scaled(value, SIZES);
    case UNIT_BITS_PER_S:
        return format_scaled(value, RATES);
    case UNIT_FLOPS:
        return format_scaled(value, SPEEDS);
    case UNIT_GFLOPS:
        return format_scaled(value * 1e9, SPEEDS);
    case UNIT_PER_S:
        return format_number(value, "/s");
    case UNIT_MONEY:
        if (fabs(value) < 1 || fabs(value) >= 999.5)
            return format_number(value, "");
        snprintf(result.text, sizeof result.text, "%.2f", value);
        return result;
    default:
        return format_number(value, "");
    }
}

struct short_text format_exactly(double value)
{
    struct short_text result;
    for (int digits = 15; digits <= 17; digits++) {
        snprintf(result.text, sizeof result.text, "%.*g", digits, value);
        if (strtod(result.text, NULL) == value)
            break;
    }
    return result;
}
