// Simulated address hints. Each host has an address of its own, as long as one of IPv4, so that messages have realistic
// sizes. A simulated dial needs only the id, since remembering who knows whom would take too much memory in a large
// swarm. Instead each hint is checked when it is learned, and a wrong one fails the run.
#pragma once

#include "sim/simulation.h"

// The simulation owns and frees the addresses.
void addresses_init(struct simulation *simulation);
// These implement functions of `struct world_backend`.
struct span addresses_hint(struct peer *peer, const struct peer_id *other);
void addresses_learn(struct peer *peer, const struct peer_id *other, struct span hint);
