#include "net/averaging/allreduce/shares.h"

#include <math.h>
#include <stdlib.h>

// How far Apiary 0.1 takes hivemind's solver to stop from the exact optimum, as a share of the whole.
#define SOLVER_ERROR 1e-7

double shares_round(double score)
{
    return round(score * 1e9) / 1e9;
}

size_t shares_border(size_t sum, size_t total)
{
    return sum == total ? total : (size_t)((double)sum / (double)total * (double)total);
}

// A member moves its whole vector once, and its share n - 2 times more. These scores make all finish together. Members
// too slow for any share are set to 0, and then it is false.
static bool equalize_times(double *rates, size_t count, double *scores)
{
    double sum = 0, sharing = 0;
    bool holds = true;
    for (size_t i = 0; i < count; i++) {
        sum += rates[i];
        sharing += rates[i] > 0;
    }
    for (size_t i = 0; i < count; i++) {
        scores[i] = rates[i] > 0 ? (((double)count - 2 + sharing) / sum * rates[i] - 1) / ((double)count - 2) : 0;
        holds &= scores[i] >= 0;
        rates[i] = scores[i] < 0 ? 0 : rates[i];
        scores[i] = shares_round(scores[i]);
    }
    return holds;
}

bool shares_score(const double *bandwidths, size_t count, double *scores)
{
    double sum = 0, stated = 0, sharing = 0;
    for (size_t i = 0; i < count; i++) {
        sum += bandwidths[i] > 0 ? bandwidths[i] : 0;
        stated += bandwidths[i] > 0;
        sharing += scores[i] = bandwidths[i] != 0;
    }
    if (stated == 0 || count <= 2)
        return stated == 0 || sharing == 1;
    double *rates = NEW_ARRAY(double, count);
    for (size_t i = 0; i < count; i++)
        rates[i] = isnan(bandwidths[i]) ? sum / stated : bandwidths[i];
    bool is_unique = true;
    while (!equalize_times(rates, count, scores))
        is_unique = false;
    free(rates);
    return is_unique;
}

void shares_apportion(const double *scores, size_t count, size_t total, size_t *shares)
{
    double sum = 0;
    size_t given = 0;
    for (size_t i = 0; i < count; i++)
        sum += scores[i];
    for (size_t i = 0; i < count; i++)
        given += shares[i] = sum > 0 ? (size_t)((double)total * scores[i] / sum) : 0;
    for (; given < total && sum > 0; given++) {
        size_t best = 0;
        for (size_t i = 1; i < count; i++)
            best = scores[i] / (double)(shares[i] + 1) > scores[best] / (double)(shares[best] + 1) ? i : best;
        shares[best]++;
    }
}

void shares_assign(const struct part *parts, size_t part_count, const size_t *shares, size_t count, int64_t slack,
                   size_t *ends)
{
    int64_t total = 0, sum = 0, start = 0, *pivots = NEW_ARRAY(int64_t, count);
    for (size_t i = 0; i < count; i++)
        total += (int64_t)shares[i];
    for (size_t i = 0; i < count; i++) {
        sum += (int64_t)shares[i];
        pivots[i] = (int64_t)shares_border((size_t)sum, (size_t)total) + (sum == total || sum == 0 ? 0 : slack);
        ends[i] = 0;
    }
    for (size_t part = 0, cursor = 0; part < part_count; part++) {
        int64_t end = start + (int64_t)parts[part].count, best_overlap = MIN(end, pivots[cursor]) - start;
        size_t owner = cursor;
        while (end > pivots[cursor] && cursor + 1 < count) {
            cursor++;
            int64_t overlap = MIN(end, pivots[cursor]) - pivots[cursor - 1];
            owner = overlap > best_overlap ? cursor : owner;
            best_overlap = MAX(overlap, best_overlap);
        }
        ends[owner] = part + 1;
        start = end;
    }
    for (size_t i = 1; i < count; i++)
        ends[i] = MAX(ends[i], ends[i - 1]);
    free(pivots);
}

bool shares_divide(const struct part *parts, size_t part_count, const double *bandwidths, size_t count,
                   bool meets_stock, size_t *ends)
{
    double *scores = NEW_ARRAY(double, count);
    size_t *shares = NEW_ARRAY(size_t, 2 * count), *other_ends = shares + count, total = 0;
    bool is_solved = false, agrees = shares_score(bandwidths, count, scores);
    for (size_t i = 0; i < part_count; i++)
        total += parts[i].count;
    for (size_t i = 0; i < count; i++)
        is_solved |= bandwidths[i] > 0;
    shares_apportion(scores, count, total, shares);
    shares_assign(parts, part_count, shares, count, 0, ends);
    // hivemind gives empty parts at the front to the first member, even if nobody can dial it.
    for (size_t i = 0; !meets_stock && i + 1 < count && bandwidths[i] == 0; i++)
        ends[i] = 0;
    for (int sign = -1; sign <= 1 && is_solved && meets_stock; sign += 2) {
        shares_assign(parts, part_count, shares, count,
                      sign * (int64_t)((double)count * (1 + SOLVER_ERROR * (double)total)), other_ends);
        agrees &= memcmp(ends, other_ends, count * sizeof *ends) == 0;
    }
    free(scores);
    free(shares);
    return agrees || !meets_stock;
}
