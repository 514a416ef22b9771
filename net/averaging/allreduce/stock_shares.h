// Works out which parts a stock member assigns to whom, and whether that is beyond doubt. Its solver's scores are known
// only to within a margin (stock_solver.h), but whole parts are assigned, so the margin seldom matters.
#pragma once

#include "compute/parts.h"

// The arguments are those of shares_divide. False, and `ends` is of no use, unless every stock peer gets this result.
bool stock_shares_divide(const struct part *parts, size_t part_count, const double *bandwidths, size_t count,
                         size_t *ends);
