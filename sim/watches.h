// Simulated world_watch. No keepalive is sent: a watcher hears of a stop with the reset, and of a partition after one
// period, when a keepalive would meet the reset of a host that has come back.
#pragma once

#include "sim/simulation.h"

// This implements a function of `struct world_backend`.
void watches_add(struct peer *peer, const struct peer_id *other, int64_t period_ns);
// Ends the watches on a host that is stopping.
void watches_end_all(struct host *host);
// Ends the watches that a partition has cut.
void watches_end_partitioned(struct simulation *simulation);
