// Finds out whether a live peer of the swarm has this peer's identity, as hivemind's P2P.is_identity_taken does.
//
// A scout, which is a client with a new identity, does the asking. Nobody tells a peer its own address, and a
// connection under the shared id would already replace the twin's address at the other end.
//
//   state      what the scout does                            deadline           next
//   -----      -------------------                            --------           ----
//   searching  asks libp2p's Kademlia for this peer's id      see kademlia.h     calling, if it has any address
//   calling    pings that id, whose handshake proves the key  that of a DHT call done
//
// An address may lead back to the peer itself, as in a list that all bootstrap nodes share. So it refuses its scout.
#pragma once

#include "net/real/addresses/address_text.h"
#include "net/real/real_peer.h"

// Set the first two fields and zero the rest.
struct twin_search {
    // Runs once, after the scout is gone. `address` is the twin's, or NULL if none was found.
    void (*done)(struct twin_search *search, const char *address);
    int64_t timeout_ns;

    struct real_peer *scout; // NULL unless it is running
    struct peer_id id;
    struct buffer address;
    bool is_stopping;
};

bool twin_search_start(struct twin_search *search, struct real_peer *peer, const struct initial_peers *initial,
                       struct error *error);
// Ends the search early, if it is running. `done` still runs.
void twin_search_stop(struct twin_search *search);
