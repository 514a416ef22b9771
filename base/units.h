// Parsing and formatting of quantities with units, such as "40 ms" or "100 Mbit/s".
#pragma once

#include "base/error.h"

#include <stdint.h>

#define NS_PER_US INT64_C(1000)
#define NS_PER_MS INT64_C(1000000)
#define NS_PER_S INT64_C(1000000000)
#define NEVER_NS INT64_MAX

enum unit {
    UNIT_COUNT,
    UNIT_NUMBER,
    UNIT_FRACTION, // 0.2 or 20%
    UNIT_SECONDS,
    UNIT_BYTES,
    UNIT_BITS_PER_S,
    UNIT_PER_S,
    UNIT_FLOPS,
    UNIT_GFLOPS,
    UNIT_MONEY, // in any one currency
};

// Reads "40 ms", "2.7MB" or "100 Mbps" in seconds, bytes or bits per second; a bare number is in those already.
// B is bytes and b is bits; k, M and G are powers of 1000, and Ki, Mi and Gi of 1024. A count may be
// written as model sizes are: "200M" or "1.5B".
bool unit_parse(enum unit unit, const char *text, double *value, struct error *error);

struct short_text {
    char text[48];
};

// Formats about three digits, in a unit that suits the size: "1.25 ms".
struct short_text unit_format(enum unit unit, double value);
// Returns the shortest text that reads back as exactly this number.
struct short_text format_exactly(double value);

// These convert between a unit and the name under which the database stores it. An unknown name is UNIT_NUMBER.
const char *unit_name(enum unit unit);
enum unit unit_named(const char *name);

static inline double to_seconds(int64_t time_ns)
{
    return (double)time_ns / (double)NS_PER_S;
}

// Rounds to the nearest nanosecond. Infinity, and any time too large to fit, gives NEVER_NS.
static inline int64_t to_ns(double time_s)
{
    return time_s < 9e9 ? (int64_t)(time_s * (double)NS_PER_S + (time_s < 0 ? -0.5 : 0.5)) : INT64_MAX;
}
