// libp2p's identify: how each side of a new connection learns where the other listens. A stock peer opens no other
// stream until it has its answer.
#pragma once

#include "net/real/libp2p/connection.h"

void identify_serve(struct real_peer *peer);
void identify_ask(struct connection *connection);
