// Estimates the typical round trip from one peer to the others, from the calls that they have answered.
#pragma once

#include "net/peer_id.h"

#define ROUND_TRIP_SLOTS 8

// Each remote peer always updates the same slot, so one slow peer cannot move the median however often it is called.
struct round_trips {
    uint32_t slots_us[ROUND_TRIP_SLOTS]; // 0 marks a slot without a sample
};

void round_trips_add(struct round_trips *round_trips, const struct peer_id *remote, int64_t duration_ns);
// Returns 0 before the first sample.
int64_t round_trips_median_ns(const struct round_trips *round_trips);
