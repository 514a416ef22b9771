// The address book (libp2p's peerstore): where other peers listen, and this peer's connections to them. It is bounded,
// and drops the least recently used entry first.
#pragma once

#include "net/real/real_peer.h"

struct remote {
    struct peer_id id;
    struct peer_id answered_as; // the id that answered the last dial; it differs only if `id` is a placeholder

    struct list by_age;
    struct buffer addresses;            // told by the peer itself, or proven by a dial
    struct buffer unverified_addresses; // told by anybody else
    struct list connections;            // those that are ready, the newest last
    struct dial *dial;                  // the dial in progress that ordinary streams wait for, or NULL
    unsigned users; // dials and identify requests in progress; they keep the entry from being dropped
    int64_t next_search_ns, search_pause_ns; // for the DHT's calls; see dialer.h
    unsigned pushes; // of identify, which are newer than the answer to a request from before them
    bool identifying;
    // The user gave its addresses, so they stay ahead of unverified ones that come later.
    bool introduced;
    unsigned given_count; // how many of the unverified addresses are the user's
    bool serves_kademlia, serves_relay, serves_autonat;
    bool last_dial_failed;
    bool has_position;
    uint8_t position[SHA256_BYTES]; // its key in libp2p's Kademlia: the hash of its id
};

struct remote *address_book_find(struct real_peer *peer, const struct peer_id *id);
// Finds the entry, or adds it. Adding can drop another entry, but none that is connected, introduced or has users.
struct remote *address_book_get(struct real_peer *peer, const struct peer_id *id);
void address_book_free(struct real_peer *peer);

// Whether the list has an address that the entry lacks.
bool remote_lacks_any(const struct remote *remote, struct span addresses);
// Adds an address list that the user gave.
void remote_add_given(struct remote *remote, struct span addresses);
// Adds an address list that came from a third party.
void remote_add_unverified(struct remote *remote, struct span addresses);
// Puts an address first, after a connection to it has worked.
void remote_confirm(struct remote *remote, const struct multiaddr *address);
// Whether it is reached through a relay.
bool remote_is_hidden(const struct remote *remote);
// Returns the verified address list, or the unverified one if there is no other.
struct span remote_best_addresses(const struct remote *remote);
