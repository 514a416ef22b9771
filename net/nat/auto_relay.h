// Chooses a hidden peer's relays, and keeps reservations (reservation.h) at two of them, so that the loss of one leaves
// it reachable. This is libp2p's AutoRelay, without its wait for four candidates.
//
// The preferred peers come first, and then others that are known to be relays, from a random one on. A relay that fails
// is left alone for 1 s, doubling to a minute, and a peer that refuses or is no relay for a minute. While a place is
// free, it looks for candidates after 100 ms, doubling to 5 s.
#pragma once

#include "net/world.h"

#define RELAYS_MAX 2

struct auto_relay_status {
    struct peer_id relays[RELAYS_MAX]; // where a reservation is held
    size_t count;
    bool is_reserving;   // a first request is under way
    const char *failure; // why the latest candidate was of no use, or ""
};

struct auto_relay;

// `changed` runs when a reservation has been made or has ended, also in failure.
struct auto_relay *auto_relay_create(struct world *world, void (*changed)(void *context), void *context);
// Call it after the peer has stopped. `auto_relay` may be NULL.
void auto_relay_free(struct auto_relay *auto_relay);
// Adds peers to ask before any other, in that order. Earlier failures are forgotten.
void auto_relay_prefer(struct auto_relay *auto_relay, const struct peer_id *peers, size_t count);
// It starts without wanting any.
void auto_relay_want(struct auto_relay *auto_relay, bool wants_relays);
struct auto_relay_status auto_relay_status(const struct auto_relay *auto_relay);
