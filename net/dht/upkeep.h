// Periodic maintenance of the routing table, in place of hivemind's DHTNode._refresh_routing_table. A round runs every
// refresh_period_ns on average:
//
//   step                                 when                                          purpose
//   ----                                 ----                                          -------
//   probe up to 3 banned peers           their ban has run out                         to heal a partition
//   probe one initial peer               every 4th round, or while the table is small  to heal a partition
//   look up the node's own id            the same                                      to find dead and new nodes
//   look up an id in the stalest bucket  it has been quiet for 5 periods               to find dead and new nodes
//   drop expired records                 every round                                   to free memory
//
// A round starts no lookup while that of an earlier round is under way.
#pragma once

#include "net/dht/node.h"

void upkeep_start(struct dht *dht);
