// The dialer finds a connection for an outbound stream. It reuses an existing one, or else dials the known addresses
// 250 ms apart (resolving DNS names), or else searches libp2p's Kademlia for other addresses.
//
//   the known addresses  a search starts
//   -------------------  ---------------
//   are none             at once
//   are silent           after 3 round trips, and 250 ms at least
//   have failed          at once, and the dial waits 10 round trips and 100 ms for it. A call of the DHT does not
//   search
//                        at the first failure: its peer has most likely died, and learning that should be cheap.
//
// An address with a relay is dialed through that, and a direct connection is preferred to a circuit. Once the relays
// have failed, the dial does not wait for the silent private addresses of a hidden peer, and gives a relay's reason.
//
// The DHT's calls, which others can stand in for, search for one peer at pauses that double from 2 s to a minute.
#pragma once

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/stream.h"

// Starts the stream now or later, or fails it later. It touches no other connection before it returns.
void dialer_connect(struct real_peer *peer, struct stream *stream);
// Has the dials to `remote` look again: it has connected, identify has ended for it, or a new address is known.
void dialer_wake(struct real_peer *peer, struct remote *remote);
// The newest connection of that number that can take a stream, or NULL.
struct connection *dialer_usable_connection(struct remote *remote, unsigned number);
// Whether its peer would still be in reach without this connection, which must be ready.
bool dialer_can_replace(const struct connection *connection);
// The longest round trip of the attempts to reach `remote` whose TCP has connected, or 0.
int64_t dialer_round_trip_ns(struct real_peer *peer, const struct remote *remote);
// Frees the dials of a peer that has stopped.
void dials_abandon(struct real_peer *peer);

// A connection that a dial started reports its result through one of these.
void dial_succeeded(struct dial *dial, struct connection *connection);
void dial_attempt_failed(struct dial *dial, const struct connection *attempt, const char *fault);
