// The real world's part of NAT traversal.
//
// A hole is punched from the port of the connection with the relay. The NAT has a mapping for that port already, the
// relay has said where it sees it, and the peer need not listen. Ordinary dials keep their own ports.
#pragma once

#include "net/real/real_peer.h"

extern const struct path_backend REAL_PATHS;

struct path_counts {
    size_t relayed, punched; // connections
};

struct path_counts paths_count(struct real_peer *peer);
