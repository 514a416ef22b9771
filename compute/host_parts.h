// Averaging's arithmetic for parts in the host's memory, called by parts.c. These are limited by the memory's speed, so
// each makes one pass over the values, in which it also checks them.
#pragma once

#include "compute/terms.h"

bool source_is_finite(const struct source *source, size_t count);
// Whether any of these halves is at least as large in size as the half with those bits.
bool halves_reach(struct payload *halves, int16_t bits);
// False, with nothing changed, unless the delta is finite.
bool host_part_add(const struct part *part, const struct source *delta, float factor);
// False unless the mean is finite. Values before the first that is not may have been taken.
bool host_part_replace(const struct part *part, const struct source *mean);
// Moves the part that share of the way to a mean that is known to be finite.
void host_part_approach(const struct part *part, const struct source *mean, float share);
// Fills the terms' deltas. Without `moves`, all are 0. With `checks`, a mean that is not finite makes it return false.
bool host_part_deltas(const struct part *part, const struct term *terms, size_t count, bool moves, bool checks);
// Writes the mean of terms that have no deltas. False unless the mean is finite.
bool host_part_mean(const struct part *part, const struct term *terms, size_t count, float *mean);
