// Averaging's arithmetic for parts in the host's memory, called by parts.c. These are limited by the memory's speed, so
// each makes one pass over the values, in which it also checks them.
#pragma once

#include "compute/terms.h"

bool source_is_finite(const struct source *source, size_t count);
// False, with nothing changed, unless the delta is finite.
bool host_part_add(const struct part *part, const struct source *delta, float factor);
// As part_replace.
bool host_part_replace(const struct part *part, const struct source *mean);
// Fills the terms' deltas, and moves the part by `factor` times its own delta. Without `moves`, all deltas are 0. With
// `checks`, a mean that is not finite makes it return false and leave the part as it was.
bool host_part_reduce(const struct part *part, const struct term *terms, size_t count, bool moves, float factor,
                      bool checks);
// Writes the mean of terms that have no deltas. False unless the mean is finite.
bool host_part_mean(const struct part *part, const struct term *terms, size_t count, float *mean);
