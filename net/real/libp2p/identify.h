// libp2p's identify protocol, /ipfs/id/1.0.0 (libp2p/specs, identify/README.md): each side of a new connection asks
// where the other listens. A stock peer opens no other stream until it has its answer.
//
//   side       messages                                                                 deadline
//   ---------  -----------------------------------------------------------------------  ---------------------
//   asking     opens a stream and sends nothing; stores the answer in the address book  15 s without progress
//   answering  sends one Identify (key, addresses, protocols, agent), then FIN          15 s without progress
//
// The answer also says at which address the asker is seen, which tells that how its NAT maps a port. A peer whose
// addresses have changed sends the same message unasked, on /ipfs/id/push/1.0.0.
#pragma once

#include "net/real/libp2p/connection.h"

void identify_serve(struct real_peer *peer);
void identify_ask(struct connection *connection);
// Tells all connected peers the present addresses.
void identify_push(struct real_peer *peer);
