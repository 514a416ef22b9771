#include "net/averaging/allreduce/stock_shares.h"

#include "net/averaging/allreduce/shares.h"
#include "net/averaging/allreduce/stock_solver.h"

#include <math.h>
#include <stdlib.h>

// Tight bounds on the borders take cubic time, so a larger group gets looser ones.
#define TIGHT_MEMBERS_MAX 128

// The least and the most that a stock member may have computed.
struct range {
    double low, high;
};

// Returns the margin of the scores.
static double predict_scores(const double *bandwidths, size_t count, double *scores)
{
    double sum = 0, stated = 0;
    for (size_t i = 0; i < count; i++) {
        sum += bandwidths[i] > 0 ? bandwidths[i] : 0;
        stated += bandwidths[i] > 0;
        scores[i] = bandwidths[i] != 0;
    }
    // In a pair, no bandwidth limits a share, so the program treats both members alike.
    if (stated == 0 || count <= 2)
        return 0;
    double *rates = NEW_ARRAY(double, count);
    for (size_t i = 0; i < count; i++)
        rates[i] = isnan(bandwidths[i]) ? sum / stated : bandwidths[i];
    double margin = stock_solver_predict(rates, count, scores);
    free(rates);
    return margin;
}

// The fewest or the most elements that the members up to `last` may get together. hivemind's apportionment is
// D'Hondt's, under which they never lose by higher scores of their own, or by lower ones of the others.
static double extreme_sum(const struct range *ranges, size_t count, size_t last, bool is_most, size_t total)
{
    double *scores = NEW_ARRAY(double, count), front = 0, all = 0, sum = 0;
    for (size_t i = 0; i < count; i++) {
        all += scores[i] = (i <= last) == is_most ? ranges[i].high : ranges[i].low;
        front = i <= last ? all : front;
    }
    if (count <= TIGHT_MEMBERS_MAX) {
        size_t *shares = NEW_ARRAY(size_t, count);
        shares_apportion(scores, count, total, shares);
        for (size_t i = 0; i <= last; i++)
            sum += (double)shares[i];
        free(shares);
    } else {
        double slack = front == 0 || front == all ? 0 : is_most ? (double)count : -(double)count;
        sum = fmin(fmax(floor(front / all * (double)total) + slack, 0), (double)total);
    }
    free(scores);
    return sum;
}

// Whether the member `owner` gets the part that starts at that element, wherever in their ranges the borders are. A
// part goes to the first member with the largest overlap. Those before `first` end before the part.
static bool is_owner_certain(const struct range *borders, size_t count, size_t first, size_t owner, double start,
                             double end)
{
    struct range before = owner ? borders[owner - 1] : (struct range){0};
    // An empty part goes to the first member that reaches it.
    if (start == end)
        return borders[owner].low >= start && (owner == 0 || before.high < start);
    double least = fmin(end, borders[owner].low) - fmax(start, before.high);
    for (size_t i = first; i < count && (i == 0 || borders[i - 1].low < end); i++) {
        double most = fmin(end, borders[i].high) - fmax(start, i ? borders[i - 1].low : 0);
        if (i < owner ? most >= least : i > owner && most > least)
            return false;
    }
    return least > 0;
}

static bool are_ends_certain(const struct part *parts, size_t part_count, const struct range *scores, size_t count,
                             size_t total, const size_t *ends)
{
    struct range *borders = NEW_ARRAY(struct range, count);
    for (size_t i = 0; i < count; i++)
        borders[i] = (struct range){(double)shares_border((size_t)extreme_sum(scores, count, i, false, total), total),
                                    (double)shares_border((size_t)extreme_sum(scores, count, i, true, total), total)};
    bool holds = true;
    double start = 0;
    for (size_t part = 0, first = 0, owner = 0; holds && part < part_count; start += (double)parts[part++].count) {
        while (ends[owner] <= part)
            owner++;
        while (first < owner && borders[first].high <= start)
            first++;
        holds = is_owner_certain(borders, count, first, owner, start, start + (double)parts[part].count);
    }
    free(borders);
    return holds;
}

bool stock_shares_divide(const struct part *parts, size_t part_count, const double *bandwidths, size_t count,
                         size_t *ends)
{
    double *scores = NEW_ARRAY(double, count), margin = predict_scores(bandwidths, count, scores), least_sum = 0;
    struct range *ranges = NEW_ARRAY(struct range, count);
    size_t *shares = NEW_ARRAY(size_t, count), total = 0;
    bool is_exact = true;
    for (size_t i = 0; i < part_count; i++)
        total += parts[i].count;
    for (size_t i = 0; i < count && isfinite(margin); i++) {
        if (bandwidths[i] != 0)
            ranges[i] = (struct range){shares_round(fmax(scores[i] - margin, 0)), shares_round(scores[i] + margin)};
        scores[i] = shares_round(scores[i]);
        least_sum += ranges[i].low;
        is_exact &= ranges[i].low == ranges[i].high;
    }
    bool is_certain = least_sum > 0;
    if (is_certain) {
        shares_apportion(scores, count, total, shares);
        shares_assign(parts, part_count, shares, count, 0, ends);
        is_certain = is_exact || are_ends_certain(parts, part_count, ranges, count, total, ends);
    }
    free(scores);
    free(ranges);
    free(shares);
    return is_certain;
}
