// A query is what world_call is for hivemind's protocols: one request and one reply, on a stream of one of libp2p's.
// It always takes a direct connection.
#pragma once

#include "net/world.h"

// It ignores `fresh_connection` and `measures_round_trip`. `address` may be empty, and is as in struct stream_reader.
handle query_start(struct world *world, const struct call *call, struct span address);
