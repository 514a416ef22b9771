// libp2p's multiaddrs, for TCP only: /ip4, /ip6, /dns, /dns4 or /dns6, followed by /tcp. The address of a peer behind
// a relay is the relay's, followed by /p2p/RELAY_ID/p2p-circuit.
//
// An "address list" is a byte string of binary multiaddrs, each preceded by its length as a varint.
#pragma once

#include "base/buffer.h"
#include "net/peer_id.h"

#include <netinet/in.h>
#include <sys/socket.h>

#define ADDRESS_LIST_MAX 8
// For one peer, from the user. A host with containers prints an address for each of its many interfaces.
#define GIVEN_ADDRESSES_MAX 64

// These are multiaddr's protocol codes, which are sent on the wire: do not renumber.
enum host_kind {
    HOST_IP4 = 4,
    HOST_IP6 = 41,
    HOST_DNS = 53,
    HOST_DNS4 = 54,
    HOST_DNS6 = 55,
};

struct multiaddr {
    enum host_kind kind;
    uint16_t port;
    uint8_t host[256];    // an IP address of 4 or 16 bytes, or a NUL-terminated name
    struct peer_id relay; // has size 0 for a direct address
};

union socket_address {
    struct sockaddr any;
    struct sockaddr_in ip4;
    struct sockaddr_in6 ip6;
};

// If `peer` is given, the text must end in /p2p/<id>. If it is NULL, the text must not.
bool multiaddr_parse(struct multiaddr *address, struct peer_id *peer, const char *text, struct error *error);
// `peer` may be NULL.
void multiaddr_print(struct buffer *text, const struct multiaddr *address, const struct peer_id *peer);
// Returns false for malformed bytes and for anything but TCP.
bool multiaddr_decode(struct multiaddr *address, struct span bytes);
void multiaddr_encode(struct buffer *bytes, const struct multiaddr *address);

bool multiaddr_is_name(const struct multiaddr *address);
bool multiaddr_is_loopback(const struct multiaddr *address);
bool multiaddr_is_wildcard(const struct multiaddr *address);
// Addresses with different relays, or with and without one, never are.
bool multiaddr_same_host(const struct multiaddr *a, const struct multiaddr *b);
// The address must not be a DNS name. Returns the length of the socket address.
socklen_t multiaddr_to_socket(const struct multiaddr *address, union socket_address *socket_address);
// False for a family other than IPv4 and IPv6.
bool multiaddr_from_socket(struct multiaddr *address, const struct sockaddr *socket_address);

bool address_list_has(struct span list, const struct multiaddr *address);
bool address_list_has_relay(struct span list);
// Skips the address if the list has it already, or has `limit` addresses.
void address_list_add(struct buffer *list, const struct multiaddr *address, size_t limit);
void address_list_merge(struct buffer *list, struct span more, size_t limit);
// Takes the next usable address off the front.
bool address_list_next(struct span *list, struct multiaddr *address);
