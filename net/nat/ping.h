// libp2p's ping (libp2p/specs, ping/ping.md): the callee echoes blocks of 32 bytes, for as long as the stream lasts.
#pragma once

#include "net/world.h"

#define PING_BYTES 32

void ping_serve(struct world *world);
struct payload *ping_block(void);
// Dials the peer directly, unless it is connected so, and pings it once. `address` is as in struct stream_reader.
void ping_once(struct world *world, const struct peer_id *to, struct span address, reply_fn *done, void *context);
