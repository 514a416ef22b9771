// Measurements kept for their quantiles. Zero-initialize it for an empty set.
#pragma once

#include "base/memory.h"

struct samples {
    ARRAY(double) values;
};

void samples_add(struct samples *samples, double value);
// Uses the nearest rank, so the result is one of the samples, or 0 if there are none. It sorts the samples.
double samples_quantile(struct samples *samples, double quantile);
// For an even number of samples, this is the mean of the middle two.
double samples_median(struct samples *samples);
void samples_free(struct samples *samples);
