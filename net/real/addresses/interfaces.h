// Follows the addresses of this host's interfaces, through netlink, or else by looking every 2 s. When one that the
// peer announces or uses has changed:
//
//   after  what happens
//   -----  ------------
//   20 ms  The peer announces the new addresses. New streams avoid connections from an address that has gone. Idle
//          connections close, so that the next call dials, and identify runs again. The observer hears of the move.
//   also   0.3, 1.3 and 4.3 s later, since routes may come late: a discoverable peer looks itself up in libp2p's
//          Kademlia, where others search for it.
//   4.3 s  Connections from an address that has not come back are closed.
#pragma once

#include "net/real/real_peer.h"

// Adds an address for each interface that is up to the list, with the wildcard's family and port. Loopback comes last.
void interfaces_expand(struct buffer *list, const struct multiaddr *wildcard);
void interfaces_follow(struct real_peer *peer);
void interfaces_stop_following(struct real_peer *peer);
