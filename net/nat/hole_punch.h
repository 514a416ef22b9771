// Hole punching by DCUtR: it replaces a circuit with a direct connection. The circuit's target leads.
//
//   step  the leader                                                 the other
//   ----  ---------------------------------------------------------  -----------------------------------------
//   1     dials the other's own addresses, which may be enough
//   2     sends CONNECT, with the address at which it is seen        answers CONNECT, with its own
//   3     sends SYNC, and dials after half of that round trip        dials when SYNC comes
//   4     waits 5 s, and without a connection goes back to 2; 3 times in all
//
// The two SYNs cross, and each NAT takes the other's for an answer. The leader then begins the handshake. That is the
// order of go-libp2p 0.32, and so of hivemind; the specification has it the other way round.
//
// Two peers that have dialed each other's relays would both lead. Then the one with the lower id does.
#pragma once

#include "base/list.h"
#include "net/world.h"

// Its owner embeds it. It holds nothing once the peer has stopped.
struct hole_puncher {
    struct world *world;
    struct list punches;
    size_t count;
};

void hole_puncher_start(struct hole_puncher *puncher, struct world *world);
