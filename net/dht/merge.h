// Merges an island into the swarm. An island is a restarted initial peer, and the newcomers that have joined through it
// before any old node has found it again. hivemind has nothing like it.
//
// An old node sends a notice (struct merge_notice) in an rpc_ping: to the restarted peer, and while that one's table is
// small, to the strangers in it, since a stock peer passes nothing on. Only a node that has joined within the notice's
// span, and within 10 minutes, belongs to the island. It then goes through these states, 4 times in its life at most:
//
//   state         message                             what happens
//   -----         -------                             ------------
//   asking        rpc_ping; rpc_find for its own id   It passes the notice on to its whole table, and asks the old
//   nodes
//                                                     that the notice names for its neighbours.
//   looking       as in a join (join.h)               It finds its neighbours, who hand it their records.
//   republishing  see republish.h                     Its records go to their true replicas. They go again after 3 s,
//                                                     when the rest of the island has merged too.
#pragma once

#include "net/dht/node.h"

// `reply` is what the restarted peer has answered to a find for this node's id. It was lost after `apart_since_ns`.
void merge_tell_restarted(struct dht *dht, const struct contact *restarted, const struct find_reply *reply,
                          int64_t apart_since_ns);
// Call it before the notice's sender is added to the routing table.
void merge_take_notice(struct dht *dht, const struct merge_notice *notice);
