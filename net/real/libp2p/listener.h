// Listening TCP sockets, which accept inbound connections.
#pragma once

#include "net/real/real_peer.h"

// Listens, and adds the address to those that the peer announces, with the port that the kernel chose. A wildcard adds
// one address for each interface.
bool listener_open(struct real_peer *peer, const struct multiaddr *address, struct error *error);
// Adds the addresses that the listeners have now to the list.
void listeners_list_addresses(struct real_peer *peer, struct buffer *list);
void listeners_close(struct real_peer *peer);
