// Puts together the addresses that a peer tells others, in the order in which they should be tried: the port that the
// router forwards, where AutoNAT has reached the peer, its relays, and last those that it listens on. Addresses that
// the user has named replace all but the relays.
#pragma once

#include "net/nat/auto_relay.h"
#include "net/real/addresses/multiaddr.h"

struct real_peer;

struct announced {
    struct buffer named, mapped, confirmed; // address lists
    struct peer_id relays[RELAYS_MAX];
    size_t relay_count;
};

// Takes the addresses that the user has named, once the peer listens. Nobody can dial port 0 or a wildcard host, so
// these stand for the port that is listened on and for the addresses of the interfaces. `skipped`, which may be NULL,
// gets a line for each that stands for nothing.
void announced_name(struct real_peer *peer, struct span addresses, struct buffer *skipped);
// Rebuilds peer->addresses. Returns true if they have changed.
bool announced_update(struct real_peer *peer);
// Tells the connected peers, libp2p's Kademlia and the observer of a change.
void announced_spread(struct real_peer *peer);
// Adds those that need no relay to the list.
void announced_list_direct(struct real_peer *peer, struct buffer *addresses);
void announced_free(struct announced *announced);
