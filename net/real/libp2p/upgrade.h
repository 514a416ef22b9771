// The connection upgrade, from a bare TCP socket to an encrypted, multiplexed connection. It follows "Upgrading
// Connections" in libp2p/specs, connections/README.md.
//
//   step               messages                                                   next
//   -----------------  ---------------------------------------------------------  -------------------
//   CHOOSING_SECURITY  multistream: /noise, or /plaintext/2.0.0 if both allow it  one of the next two
//   NOISE_HANDSHAKE    the three messages of noise.h; then encryption starts      CHOOSING_MUXER
//   EXCHANGING_IDS     plaintext only: one Exchange (id, public key) each way     CHOOSING_MUXER
//   CHOOSING_MUXER     multistream: /yamux/1.0.0; skipped if Noise offered yamux  UPGRADED
//
// The whole upgrade must end within 15 s, which connection.c enforces.
#pragma once

#include "net/real/libp2p/connection.h"

// `expected` is the peer that was dialed, or NULL for an inbound connection.
void upgrade_start(struct connection *connection, const struct peer_id *expected);
// Consumes what it can of the connection's input. After the last step it calls connection_ready and frees the upgrade.
void upgrade_advance(struct connection *connection);
void upgrade_free(struct upgrade *upgrade);
