// Load balancing: who reduces which parts. Every member works this out alone, so the result must equal that of
// Apiary 0.1 to the last element. Groups with stock members follow stock_shares.h instead.
#pragma once

#include "base/memory.h"
#include "compute/parts.h"

// Bandwidths are NAN where a member states none, and 0 for one that cannot reduce. False where hivemind's answer is
// whatever its solver stops at; the scores are then a good choice, but only Apiary peers agree on it.
bool shares_score(const double *bandwidths, size_t count, double *scores);
// Rounds to nine decimals, as hivemind does.
double shares_round(double score);
// The element at which shares of that sum end. hivemind's rounding may put it one too early.
size_t shares_border(size_t sum, size_t total);
// Divides `total` into whole shares by the scores, as hivemind's hagenbach_bishoff does.
void shares_apportion(const double *scores, size_t count, size_t total, size_t *shares);
// Member i gets the parts from ends[i - 1] to ends[i]. `slack` moves every border by that many elements.
void shares_assign(const struct part *parts, size_t part_count, const size_t *shares, size_t count, int64_t slack,
                   size_t *ends);
// Scores, apportions and assigns. With `meets_stock`, it does what Apiary 0.1 does in a group with stock members, and
// is false where that leaves the group.
bool shares_divide(const struct part *parts, size_t part_count, const double *bandwidths, size_t count,
                   bool meets_stock, size_t *ends);
