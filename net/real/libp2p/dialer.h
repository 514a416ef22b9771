// The dialer finds a connection for an outbound stream. It reuses an existing one, or else dials the known addresses
// 250 ms apart (resolving DNS names), or else searches libp2p's Kademlia for other addresses.
#pragma once

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/stream.h"

// Starts the stream now or later, or fails it later. It touches no other connection before it returns.
void dialer_connect(struct real_peer *peer, struct stream *stream);
// Call this when identify has ended for `remote`, with or without an answer. Dials that waited for its addresses go on.
void dialer_identified(struct real_peer *peer, struct remote *remote);
// The longest round trip of the attempts to reach `remote` whose TCP has connected, or 0.
int64_t dialer_round_trip_ns(struct real_peer *peer, const struct remote *remote);
// Frees the dials of a peer that has stopped.
void dials_abandon(struct real_peer *peer);

// A connection that a dial started reports its result through one of these.
void dial_succeeded(struct dial *dial, struct connection *connection);
void dial_attempt_failed(struct dial *dial, const union socket_address *address, const char *fault);
