// Keeps a joined node in touch with its initial peers, so that one that restarts is soon part of the swarm again.
// hivemind has nothing like it.
//
//   state      message                  next
//   -----      -------                  ----
//   watched    none (world_watch)       Redialing, when the connection is lost.
//   redialing  rpc_find for its own id  Watched, after a reply. A new node id shows a restart, and the peer is told of
//                                       the swarm (merge.h). After failures, the node announces itself to those that it
//                                       has banned meanwhile (announce.h).
//
//   pause before an attempt  when
//   -----------------------  ----
//   none                     the first
//   125 ms, doubling to 2 s  after each failure
//   1/1800 of the outage     after an hour
//   doubling without end     while the peer refuses, or closes connections though it has not restarted
//   2 ms for each node       always at least this, so that a whole swarm makes about 500 attempts a second
//
// Each pause is random, from half of that to one and a half, and no mean exceeds 4 periods of upkeep.
#pragma once

#include "net/dht/node.h"

// Watches the initial peers. Call it when the join's pings have all ended.
void redial_start(struct dht *dht);
// This is the `lost` of struct network_events.
void redial_on_lost(void *context, const struct peer_id *peer);
