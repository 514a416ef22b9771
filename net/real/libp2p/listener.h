// Listening sockets.
#pragma once

#include "net/real/real_peer.h"

// Adds to the peer's addresses: with the port that the kernel chose, and for a wildcard one for each interface.
bool listener_open(struct real_peer *peer, const struct multiaddr *address, struct error *error);
void listeners_close(struct real_peer *peer);
