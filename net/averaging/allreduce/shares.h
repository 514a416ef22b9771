// Load balancing: who reduces which parts. Every member works this out alone, so the result must equal that of
// hivemind's load_balance_peers to the last element.
#pragma once

#include "base/memory.h"
#include "compute/parts.h"

// Bandwidths are NAN where a member states none, and 0 for one that cannot reduce. False where hivemind's answer is
// whatever its solver stops at; the scores are then a good choice, but only Apiary peers agree on it.
bool shares_score(const double *bandwidths, size_t count, double *scores);
// Divides `total` into whole shares by the scores, as hivemind's hagenbach_bishoff does.
void shares_apportion(const double *scores, size_t count, size_t total, size_t *shares);
// Member i gets the parts from ends[i - 1] to ends[i]. `slack` moves every border by that many elements.
void shares_assign(const struct part *parts, size_t part_count, const size_t *shares, size_t count, int64_t slack,
                   size_t *ends);
// Runs the three steps above. With `meets_stock`, it is false unless a stock peer is sure to get the same result.
bool shares_divide(const struct part *parts, size_t part_count, const double *bandwidths, size_t count,
                   bool meets_stock, size_t *ends);
