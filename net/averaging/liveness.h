// Tells a silent peer from a slow one. A peer is alive while its messages arrive, or while bytes move on its
// connections, which they do long before a large message is whole or a keepalive has passed the queue.
#pragma once

#include "net/world.h"

// A watch must be checked this often within its timeout, and the watched peer sends a keepalive every third check.
#define CHECKS_PER_TIMEOUT 10
#define CHECKS_PER_KEEPALIVE 3
// Every deadline is longer by this many measured round trips.
#define ROUND_TRIPS_OF_GRACE 4

// Which bytes on a peer's connections show that it still takes part.
enum link_evidence {
    EVIDENCE_ANY_BYTES, // it is an Apiary peer with a stream in this step, which it would close if it had left
    EVIDENCE_BULK,      // small messages may come from a stock peer's daemon, or from the DHT of a peer that has left
};

struct peer_watch {
    int64_t heard_ns, checked_ns;
    int64_t queued_until_ns;  // what was behind the bytes that last moved may arrive as late as this
    struct link_stats sample; // the bytes when they last moved, and the longest round trip since then
    bool has_sample;
    int64_t longest_round_trip_ns; // that it has ever seen
};

// Starts the watch, or restarts it because a message has come.
void peer_watch_reset(struct peer_watch *watch, struct world *world);
// How long anything may excuse a peer that owes an answer, since bytes that move may belong to something else.
int64_t peer_watch_excuse_ns(const struct peer_watch *watch, int64_t timeout_ns);
bool peer_watch_is_silent(struct peer_watch *watch, struct world *world, const struct peer_id *peer, int64_t timeout_ns,
                          enum link_evidence evidence);
