// libp2p's own Kademlia, as far as FIND_NODE. hivemind's messages name peers by id alone, and this is how stock peers
// turn an id into an address. The address book serves as the routing table.
#pragma once

#include "net/real/addresses/address_book.h"

#define KADEMLIA_PROTOCOL "/ipfs/kad/1.0.0"

void kademlia_serve(struct real_peer *peer);
// Puts what it hears about the target into the address book.
void kademlia_find(struct real_peer *peer, const struct peer_id *target, void (*done)(void *context), void *context);
// A peer has answered identify. From the first such on, a discoverable peer looks itself up from time to time, which
// shows it to its neighbours.
void kademlia_peer_met(struct real_peer *peer, const struct remote *remote);
