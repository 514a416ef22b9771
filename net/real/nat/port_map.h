// Keeps a peer's listening port forwarded at the local router (gateway.h), and has the outside address announced. A
// thread of its own renews the mapping at a third of its lease, and tries again each minute while there is none.
#pragma once

#include "net/real/real_peer.h"

// Waits for the first attempt, so that the peer joins with the address. That no router answers is no error. It fails
// unless the peer listens on IPv4, at more than loopback.
bool port_map_start(struct real_peer *peer, struct error *error);
// Waits until the mapping has been removed. It does nothing if none was started.
void port_map_stop(struct real_peer *peer);
// Appends the outside address, or why there is none.
void port_map_describe(struct real_peer *peer, struct buffer *text);
