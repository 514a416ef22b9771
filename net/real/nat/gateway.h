// Asks the local router to forward a TCP port, by NAT-PMP (libnatpmp) or else by UPnP (miniupnpc). The calls block, for
// about 3 s if no router answers.
#pragma once

#include "net/real/addresses/multiaddr.h"

// Zero-initialize it, and set `inside_port`.
struct gateway_mapping {
    uint16_t inside_port;
    struct multiaddr outside; // while it is mapped
    uint32_t lease_s;
    enum {
        NOT_MAPPED,
        MAPPED_BY_NAT_PMP,
        MAPPED_BY_UPNP
    } state;
    struct upnp_router *router; // while it is mapped by UPnP
};

// Makes the mapping, or renews it.
bool gateway_map(struct gateway_mapping *mapping, struct error *error);
// Does nothing to a port that is not mapped.
void gateway_unmap(struct gateway_mapping *mapping);
