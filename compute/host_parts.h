// What parts.c hands over when a part is in the host's memory. These are limited by the memory's speed, so each makes
// one pass over the values, in which it also checks them.
#pragma once

#include "compute/terms.h"

bool source_is_finite(const struct source *source, size_t count);
// False, with nothing changed, unless the delta is finite.
bool host_part_add(const struct part *part, const struct source *delta, float factor);
// As part_replace.
bool host_part_replace(const struct part *part, const struct source *mean);
// Fills the terms' deltas, and moves the part by `factor` times its own. Unless it `moves`, all are 0. If it `checks`
// and the mean is not finite, it is false and the part is as it was.
bool host_part_reduce(const struct part *part, const struct term *terms, size_t count, bool moves, float factor,
                      bool checks);
// For terms without deltas. False unless the mean is finite.
bool host_part_mean(const struct part *part, const struct term *terms, size_t count, float *mean);
