// Sends the records that a node holds to the nodes that are now nearest to their keys. Ordinary growth needs only the
// hand-off in node.h. This is for a node that has stored records while it knew only a part of the swarm.
#pragma once

#include "net/dht/node.h"

// It works in the background: one lookup, and then rpc_store to each replica. It takes 16,384 keys and 32 MiB at most.
void republish(struct dht *dht);
