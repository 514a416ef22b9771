// Measures the round trips from this machine to the others of a survey, and finds out which of them it can dial.
#pragma once

#include "net/world.h"

// Gets the least round trip to each peer, or NAN for one that could not be dialed.
typedef void pings_done_fn(void *context, const double *round_trips_s, size_t count);

void pings_serve(struct world *world);
// It skips this peer's own id, and ids of size 0. `count` is at most SURVEY_MACHINES_MAX.
void pings_start(struct world *world, const struct peer_id *peers, size_t count, pings_done_fn *done, void *context);
