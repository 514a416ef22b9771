// What a real peer knows about others: where they listen, and its connections to them. It is bounded, and forgets the
// longest unused first.
#pragma once

#include "net/real/real_peer.h"

struct remote {
    struct peer_id id;
    struct peer_id answered_as; // at the last dial; it differs only where `id` is a placeholder

    struct list by_age;
    struct buffer addresses; // from the peer itself, or proven by a dial
    struct buffer hearsay;   // from anybody else
    struct list connections; // those that are ready, the newest last
    struct dial *dial;       // the one that ordinary streams wait for
    unsigned users;          // dials and identify requests, which keep the entry
    bool identifying;
    bool introduced; // by the user, who is believed over later hearsay
    bool serves_kademlia;
    bool last_dial_failed;
    bool has_position;
    uint8_t position[SHA256_BYTES]; // in libp2p's Kademlia
};

struct remote *address_book_find(struct real_peer *peer, const struct peer_id *id);
// Adds the entry if there is none. That can drop another entry, unless it is connected or has users.
struct remote *address_book_get(struct real_peer *peer, const struct peer_id *id);
void address_book_free(struct real_peer *peer);

// Takes a stranger's address list.
void remote_hear(struct remote *remote, struct span addresses);
// Puts an address first, after a connection to it has worked.
void remote_confirm(struct remote *remote, const struct multiaddr *address);
struct span remote_best_addresses(const struct remote *remote);
