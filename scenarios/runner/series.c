#include "scenarios/runner/series.h"

#include "base/units.h"

void series_add(struct series *series, int64_t elapsed_ns, uint64_t items)
{
    if (series->bin_ns == 0)
        series->bin_ns = NS_PER_MS;
    for (; elapsed_ns / series->bin_ns >= SERIES_BINS; series->bin_ns *= 2)
        for (size_t i = 0; i < SERIES_BINS; i++)
            series->bins[i] = 2 * i < SERIES_BINS ? series->bins[2 * i] + series->bins[2 * i + 1] : 0;
    series->bins[elapsed_ns / series->bin_ns] += items;
    series->last_ns = elapsed_ns;
}

json_t *series_rates(const struct series *series, double offset_s)
{
    if (series->last_ns == 0)
        return NULL;
    json_t *points = json_array();
    // The last bin is incomplete. It is merged with the one before, so that a very short interval cannot show a huge
    // rate.
    int64_t whole_bins = series->last_ns / series->bin_ns, start_ns = 0;
    uint64_t items = 0;
    for (int64_t bin = 0; bin <= whole_bins; bin++) {
        items += series->bins[bin];
        if (bin == whole_bins - 1)
            continue;
        int64_t end_ns = bin == whole_bins ? series->last_ns : (bin + 1) * series->bin_ns;
        json_array_append_new(
            points, json_pack("[f, f]", offset_s + to_seconds(end_ns), (double)items / to_seconds(end_ns - start_ns)));
        start_ns = end_ns;
        items = 0;
    }
    return points;
}
