// Notices connections that have died without a reset, sooner than the kernel gives them up. A connection is probed,
// with TCP's keepalives, while there is a reason to ask:
//
//   reason                                       for how long
//   ------                                       ------------
//   world_watch                                  until the watch ends
//   a call or stream on it has timed out         10 s, and then while it is stalled
//   its peer has connected from another address  the same
//
// It is stalled while two keepalives or retransmissions in a row are unanswered. New streams then avoid it, and a watch
// on it ends. Its own streams go on, since it may recover, unless its peer is connected from another address.
// A connection to a host address that its peer has given up, as identify shows, is closed at once.
#pragma once

#include "net/core/peer.h"
#include "net/real/addresses/multiaddr.h"

struct connection;
struct remote;

struct liveness {
    struct task check;
    int period_s;            // of the keepalives
    int64_t watch_period_ns; // 0 unless it is watched
    int64_t doubted_until_ns;
    bool is_stalled;
    bool was_announced; // its peer has named the host address at its other end
};

void liveness_init(struct connection *connection);
// Call it when the connection closes.
void liveness_end(struct connection *connection);
// This implements a function of `struct world_backend`.
void liveness_watch(struct peer *core, const struct peer_id *other, int64_t period_ns);
// Probes the connection for a while.
void liveness_doubt(struct connection *connection);
// Call it for a connection that has become ready.
void liveness_doubt_older(struct connection *newest);
// Call it with the address list that a peer has announced over a connection with `seen_at`.
void liveness_take_announced(struct remote *remote, struct span announced, const struct multiaddr *seen_at);
