#include "net/core/round_trips.h"

#include "base/memory.h"
#include "base/units.h"

void round_trips_add(struct round_trips *round_trips, const struct peer_id *remote, int64_t duration_ns)
{
    // An id ends with a key or a hash, so its last byte is spread evenly.
    uint32_t *slot_us = &round_trips->slots_us[remote->bytes[remote->size ? remote->size - 1 : 0] % ROUND_TRIP_SLOTS];
    uint32_t sample_us = (uint32_t)MIN(duration_ns / NS_PER_US + 1, UINT32_MAX);
    // A call cannot be faster than its path, but it can be slower for many reasons. So only a drop is believed at once.
    *slot_us = *slot_us == 0 || sample_us < *slot_us ? sample_us : *slot_us + (sample_us - *slot_us) / 4;
}

int64_t round_trips_median_ns(const struct round_trips *round_trips)
{
    uint32_t sorted_us[ROUND_TRIP_SLOTS];
    size_t count = 0;
    for (size_t i = 0; i < ROUND_TRIP_SLOTS; i++) {
        uint32_t slot_us = round_trips->slots_us[i];
        if (slot_us == 0)
            continue;
        size_t place = count++;
        for (; place > 0 && sorted_us[place - 1] > slot_us; place--)
            sorted_us[place] = sorted_us[place - 1];
        sorted_us[place] = slot_us;
    }
    return count ? (int64_t)sorted_us[(count - 1) / 2] * NS_PER_US : 0;
}
