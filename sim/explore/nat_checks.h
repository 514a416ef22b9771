// The invariant of NAT traversal, for a trial whose faults have healed.
#pragma once

#include "scenarios/runner/run.h"

// A live peer behind NAT does not take itself for public, has as many live relays as it may, and serves the DHT.
// Peers that could punch a hole do not use a relay.
void nat_check_settled(struct run *run, uint32_t peer, struct dht *dht);
