// Simulated connections through relays. A circuit is set up, held and ended by the protocols themselves (net/nat). Only
// its bytes do not go through their streams: the frames of its RPCs pass the relay's links and processor instead.
#pragma once

#include "sim/nat_pair.h"

// Has the RPC wait for a circuit, which is dialed through the callee's relays, 250 ms apart. Returns false if the
// callee has none that the caller could use.
bool circuits_dial(struct nat_pair *pair, struct rpc *rpc);
// Takes circuits from the relays that the host announces.
void circuits_serve(struct host *host);
