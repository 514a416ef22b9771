// The Mann-Whitney U test.
#pragma once

#include "base/samples.h"

// With fewer samples on either side, no outcome can be significant at 5%.
#define MANN_WHITNEY_MIN_SAMPLES 4

// Returns the two-sided p-value for the hypothesis that both sets come from one distribution. It is exact, ties
// included, for up to 50 samples in all, and uses the normal approximation for more.
double mann_whitney_p(const struct samples *a, const struct samples *b);
