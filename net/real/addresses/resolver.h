// DNS names, looked up by c-ares on the peer's loop. It reads /etc/hosts and /etc/resolv.conf, and uses none of the C
// library's other name services.
#pragma once

#include "net/real/addresses/multiaddr.h"

struct real_peer;

// Part of a peer. All zeros follows the system's configuration. It holds nothing while no lookup is under way, and a
// peer stops only after its lookups, so it needs no destructor.
struct resolver {
    const char *config_path; // in place of /etc/resolv.conf and /etc/nsswitch.conf
    uint16_t server_port;    // in place of 53
    int64_t timeout_ns;      // of a whole lookup, in place of 10 s
    struct dns_client *client;
};

// Either `addresses` lists some, or `fault` says why not. All three arguments are borrowed.
typedef void resolved_fn(void *context, const struct multiaddr *name, struct span addresses, const char *fault);

// `done` runs once, and never inside this call. A peer that stops ends its lookups at once.
void resolver_start(struct real_peer *peer, const struct multiaddr *name, resolved_fn *done, void *context);
