// Asynchronous DNS lookups, by c-ares on the peer's event loop. c-ares reads /etc/hosts and /etc/resolv.conf, and uses
// none of the C library's other name services.
#pragma once

#include "net/real/addresses/multiaddr.h"

struct real_peer;

// Embedded in a peer. Zero-initialize it to follow the system's configuration. It needs no destructor: it holds nothing
// between lookups, and a peer stops only after its lookups have ended.
struct resolver {
    const char *config_path; // if set, replaces /etc/resolv.conf and /etc/nsswitch.conf
    uint16_t server_port;    // 0 means 53
    int64_t timeout_ns;      // for a whole lookup; 0 means 10 s
    struct dns_client *client;
};

// Either `addresses` is an address list with entries, or `fault` says why not. These two and `name` are borrowed.
typedef void resolved_fn(void *context, const struct multiaddr *name, struct span addresses, const char *fault);

// `done` runs once, and never inside this call. A peer that stops ends its lookups at once.
void resolver_start(struct real_peer *peer, const struct multiaddr *name, resolved_fn *done, void *context);
