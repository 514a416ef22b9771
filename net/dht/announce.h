// Makes a node known again after it has moved or been cut off. It pings the nodes that it knew, which lifts their bans
// on it, and shows them its present address. hivemind has nothing like it.
#pragma once

#include "net/dht/node.h"

// Pings the peers that have been banned since then, up to 256.
void announce_to_lost(struct dht *dht, int64_t since_ns);
// This is the `moved` of struct network_events. It pings those of the last minute, and the whole routing table. Routes
// may come later than an address, so a ping that fails bans nobody, and is tried 5 more times, 0.25 to 4 s apart.
void announce_on_moved(void *context);
