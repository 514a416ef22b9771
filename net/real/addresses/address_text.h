// Addresses as people write them.
#pragma once

#include "base/memory.h"
#include "net/real/addresses/multiaddr.h"

struct initial_peer {
    struct peer_id id; // of size 0 where only its address is known
    struct buffer addresses;
};

struct initial_peers {
    ARRAY(struct initial_peer) peers;
};

// `host` is an IPv4 or IPv6 address, or a name.
bool address_of_host(struct multiaddr *address, const char *host, uint64_t port, struct error *error);
// Multiaddrs, with spaces or commas between them.
bool address_list_parse(struct buffer *list, const char *text, struct error *error);
// The same, each with its /p2p/ID; or HOST:PORT; or [('HOST', PORT), ...], which is read and never evaluated.
bool initial_peers_parse(struct initial_peers *initial, const char *text, struct error *error);
void initial_peers_free(struct initial_peers *initial);
