#include "results/mann_whitney.h"

#include <math.h>
#include <stdlib.h>

#define EXACT_MAX_SAMPLES 50

struct ranked {
    double value;
    bool is_first;
    size_t twice_rank; // tied values share the mean of their ranks, which may be a half
};

static int by_value(const void *a, const void *b)
{
    double x = ((const struct ranked *)a)->value, y = ((const struct ranked *)b)->value;
    return (x > y) - (x < y);
}

// Sorts and ranks the values. Returns the tie correction: the sum of t^3 - t over the groups of t tied values.
static double assign_ranks(struct ranked *all, size_t count)
{
    double ties = 0;
    qsort(all, count, sizeof *all, by_value);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && all[end].value == all[first].value)
            end++;
        for (size_t i = first; i < end; i++)
            all[i].twice_rank = first + end + 1;
        double tied = (double)(end - first);
        ties += tied * tied * tied - tied;
    }
    return ties;
}

// Computes the exact p-value by counting, for each rank sum, the ways to draw `drawn` of the ranks.
static double exact_probability(const struct ranked *all, size_t count, size_t drawn, double deviation)
{
    size_t sums = count * (count + 1) + 1;
    double *ways = NEW_ARRAY(double, (drawn + 1) * sums), extreme = 0, total = 0;
    ways[0] = 1;
    for (size_t i = 0; i < count; i++)
        for (size_t size = drawn; size > 0; size--)
            for (size_t sum = all[i].twice_rank; sum < sums; sum++)
                ways[size * sums + sum] += ways[(size - 1) * sums + sum - all[i].twice_rank];
    for (size_t sum = 0; sum < sums; sum++) {
        total += ways[drawn * sums + sum];
        if (fabs((double)sum - (double)(drawn * (count + 1))) >= deviation)
            extreme += ways[drawn * sums + sum];
    }
    free(ways);
    return extreme / total;
}

double mann_whitney_p(const struct samples *a, const struct samples *b)
{
    size_t drawn = a->values.count, count = drawn + b->values.count;
    struct ranked *all = NEW_ARRAY(struct ranked, count);
    for (size_t i = 0; i < count; i++)
        all[i] = (struct ranked){i < drawn ? a->values.items[i] : b->values.items[i - drawn], i < drawn};
    double ties = assign_ranks(all, count), twice_sum = 0, n = (double)count;
    for (size_t i = 0; i < count; i++)
        twice_sum += all[i].is_first ? (double)all[i].twice_rank : 0;
    double deviation = fabs(twice_sum - (double)drawn * (n + 1));
    double variance = (double)drawn * (n - (double)drawn) / 12 * (n + 1 - ties / (n * (n - 1)));
    double probability = count <= EXACT_MAX_SAMPLES ? exact_probability(all, count, drawn, deviation)
                         : variance > 0             ? erfc(MAX(deviation / 2 - 0.5, 0) / sqrt(2 * variance))
                                                    : 1;
    free(all);
    return probability;
}
