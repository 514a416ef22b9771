// The last step of a join: fills the gaps in the routing table, which are the parts of the id space where the node
// knows nobody. hivemind has no such step. A lookup of the node's own id leaves gaps. In an old swarm its neighbours
// know nodes there, but peers that all joined together share the same gap, and their lookups never cross it.
#pragma once

#include "net/dht/node.h"

// Asks `initial_peer` for a node in each gap, and pings those nodes. `done` may run before this returns.
void gaps_fill(struct dht *dht, const struct peer_id *initial_peer, void (*done)(void *context, bool stopped),
               void *context);
