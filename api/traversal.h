// The library's options for NAT traversal, and what it reports of that.
#pragma once

#include "api/apiary.h"
#include "net/nat/nat.h"
#include "net/real/real_peer.h"

// Checks the options, and introduces the trusted relays to the peer. Returns NULL on failure.
struct nat *traversal_start(struct real_peer *peer, const apiary_peer_options *options, struct buffer *skipped,
                            struct error *error);
// Fills in the fields from `reachability` on.
void traversal_describe(apiary_peer_info *info, struct nat *nat, struct real_peer *peer);
