// Peer routing: the FIND_NODE part of libp2p's own Kademlia (libp2p/specs, kad-dht/README.md). This is not hivemind's
// DHT, which is in net/dht. hivemind's messages name peers by id alone, and this is how stock peers turn an id into an
// address. The address book serves as the routing table.
//
//   activity  messages                                                               deadline
//   --------  ---------------------------------------------------------------------  ------------------------
//   serving   answers each FIND_NODE with the nearest peers that it knows, about 20  60 s idle
//   search    asks the nearest candidates, 6 at a time and 128 at most               2 s for each request
//   refresh   a discoverable peer searches for its own id                            600 s after the last one
//
// A candidate goes from UNASKED to ASKED, and then to ANSWERED or SILENT. A search ends when it learns a new address of
// the target, or when the nearest 3 candidates that are not silent (20 in a refresh) have answered.
#pragma once

#include "net/real/addresses/address_book.h"

#define KADEMLIA_PROTOCOL "/ipfs/kad/1.0.0"

void kademlia_serve(struct real_peer *peer, bool serves);
// Searches for the target, and puts the addresses that it learns into the address book. `done` runs once, possibly
// before this returns.
void kademlia_find(struct real_peer *peer, const struct peer_id *target, void (*done)(void *context), void *context);
// Call this when `remote` has answered identify. Once the first Kademlia server has, a discoverable peer starts its
// periodic refresh, which makes it known to its neighbours.
void kademlia_on_identified(struct real_peer *peer, const struct remote *remote);
// Has a discoverable peer search for its own id now. Its neighbours then know its present addresses.
void kademlia_announce(struct real_peer *peer);
