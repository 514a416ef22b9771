// From a bare socket to yamux: agreeing on the security, its handshake, and agreeing on the multiplexer.
#pragma once

#include "net/real/libp2p/connection.h"

// `expected` is the peer that was dialed, or NULL on a connection that came in.
void upgrade_start(struct connection *connection, const struct peer_id *expected);
// Uses what it can of the connection's input. At the end it frees itself and calls connection_ready.
void upgrade_advance(struct connection *connection);
void upgrade_free(struct upgrade *upgrade);
