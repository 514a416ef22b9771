// Listening TCP sockets, which accept inbound connections.
#pragma once

#include "net/real/real_peer.h"

// A failure also sets errno.
bool listener_open(struct real_peer *peer, const struct multiaddr *address, struct error *error);
// Adds the addresses that the listeners have now to the list, with the ports that the kernel chose. A wildcard
// adds one address for each interface.
void listeners_list_addresses(struct real_peer *peer, struct buffer *list);
void listeners_close(struct real_peer *peer);
// Returns the port of the listener that is likeliest to get what is sent to the address's host, or 0 if none can.
uint16_t listeners_port_for(struct real_peer *peer, const struct multiaddr *address);
