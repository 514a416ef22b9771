// What streams may do on a connection that runs over a circuit.
//
//   state    entered                                                       new streams
//   -------  ------------------------------------------------------------  ---------------------------------------
//   holding  after the handshake, for circuit_hold_ns                      those for tensors wait for a punched hole
//   open     then                                                          use it, unless there is a direct connection
//   spent    by half of the relay's limit of bytes or time, by a timeout,  dial anew. It closes once it is idle
//            by the loss of its relay, or by a direct connection
//
// A message that would pass the relay's limit of bytes is not sent, and its stream fails with that cause.
#pragma once

#include "net/real/libp2p/stream.h"
#include "net/real/nat/tunnel.h"

// Call it for each connection that has become ready, also for a direct one.
void relayed_on_ready(struct connection *connection);
// Returns true if the stream is to wait. It then goes back to the dialer later.
bool relayed_holds(struct tunnel *tunnel, struct stream *stream);
// Ends the holding.
void relayed_release(struct tunnel *tunnel);
bool relayed_is_spent(const struct tunnel *tunnel);
void relayed_retire(struct tunnel *tunnel);
// Counts a message against the limit. Returns false, and fails the stream's channel, if it does not fit.
bool relayed_admits(struct tunnel *tunnel, struct stream *stream, size_t bytes);
// Adds the relay's limits to the cause of a broken circuit, if it was near them.
void relayed_explain_end(struct tunnel *tunnel);
