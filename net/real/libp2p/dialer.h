// Getting a stream a connection: one that exists, else the known addresses, else a search for others.
#pragma once

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/stream.h"

// Starts the stream now or later, or fails it later. It touches no other connection before it returns.
void dialer_connect(struct real_peer *peer, struct stream *stream);
// The peer has answered identify, or never will: dials that waited for its addresses go on.
void dialer_identified(struct real_peer *peer, struct remote *remote);
// For a peer that has stopped.
void dials_abandon(struct real_peer *peer);

// For the connections that a dial started.
void dial_succeeded(struct dial *dial, struct connection *connection);
void dial_attempt_failed(struct dial *dial, const union socket_address *address, const char *fault);
