// A time series of a phase's rate of work, in bounded memory.
#pragma once

#include <jansson.h>
#include <stdint.h>

#define SERIES_BINS 128

// Zero-initialize it for an empty series. The bins double in width whenever the time exceeds their range.
struct series {
    int64_t bin_ns, last_ns;
    uint64_t bins[SERIES_BINS];
};

void series_add(struct series *series, int64_t elapsed_ns, uint64_t items);
// Returns [[seconds, items per second], ...], with each bin's end as its time, or NULL if nothing was added.
json_t *series_rates(const struct series *series, double offset_s);
