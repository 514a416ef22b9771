// Parses addresses as users write them, for options such as initial_peers and host_maddrs.
#pragma once

#include "base/memory.h"
#include "net/real/addresses/multiaddr.h"

struct initial_peer {
    struct peer_id id; // has size 0 if only the address is known
    struct buffer addresses;
};

struct initial_peers {
    ARRAY(struct initial_peer) peers;
};

// `host` is an IPv4 or IPv6 address, or a name.
bool address_of_host(struct multiaddr *address, const char *host, uint64_t port, struct error *error);
// Parses multiaddrs separated by spaces or commas.
bool address_list_parse(struct buffer *list, const char *text, struct error *error);
// Parses a list of multiaddrs that end in /p2p/ID, or of HOST:PORT, or a Python list [('HOST', PORT), ...]. The Python
// form is never evaluated.
bool initial_peers_parse(struct initial_peers *initial, const char *text, struct error *error);
void initial_peers_free(struct initial_peers *initial);
