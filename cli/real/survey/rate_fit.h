// Finds the steady rate of a transfer in the readings of its byte counter.
#pragma once

#include <stddef.h>

struct reading {
    double time_s, bytes;
};

// The readings are in order, and time counts from the transfer's start. Returns bits per second, or 0 if there are
// fewer than two.
double rate_fit(const struct reading *readings, size_t count);
