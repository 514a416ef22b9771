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

// The next two take a list as it is pasted from a terminal, JSON or Python, and never evaluate it. They skip what they
// cannot use, and add a line for each such word to `skipped`, which may be NULL. They fail only if nothing else is
// left.

// Takes multiaddrs. A final /p2p/ID is ignored.
bool address_list_parse(struct buffer *list, const char *text, struct buffer *skipped, struct error *error);
// Takes multiaddrs that end in /p2p/ID, HOST:PORT, and ('HOST', PORT).
bool initial_peers_parse(struct initial_peers *initial, const char *text, struct buffer *skipped, struct error *error);
// Whether it has nothing but punctuation, as in "" or "[]".
bool address_text_is_empty(const char *text);
// Adds the line for one skipped address.
void address_note_skipped(struct buffer *skipped, const struct error *cause);
void initial_peers_free(struct initial_peers *initial);
