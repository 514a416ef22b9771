// The simulator's part of NAT traversal.
//
// As with addresses, who knows whom is not modelled: a peer knows all running relays, and each hidden peer's present
// ones. A hole opens when two peers dial each other within PUNCH_TIMEOUT_NS, and each keeps its outside port whatever
// the destination. A symmetric NAT does not, and nor does a host with reachable = false.
#pragma once

#include "sim/simulation.h"

extern const struct path_backend SIM_PATHS;
