// Simulated connection setup: maps peer ids to hosts, tracks which peers are connected, and models dialing and the
// handshake.
#pragma once

#include "sim/rpc.h"

// A simulated peer id contains its host's number, so no table is needed to find the host.
struct peer_id host_id(const struct simulation *simulation, const struct host *host, uint32_t serial);
// It touches no host, and so does not check the id: a forged one may give any number.
uint32_t host_number_in_id(const struct peer_id *id);
// Returns NULL for an id that no host ever had. `is_current` says whether that peer is still running.
struct host *host_with_id(struct simulation *simulation, const struct peer_id *id, bool *is_current);
// Whether it can be dialed without a relay.
bool host_is_reachable(const struct host *host);

// Calls rpc_connected, now or later, or else fails the caller's channel.
void dial_connect(struct rpc *rpc, bool fresh_connection);
// How two running peers are connected.
enum path dial_path(const struct host *a, const struct host *b);
// Occupies both hosts with a handshake, and returns how long that takes over this round trip.
int64_t dial_handshake_ns(struct host *from, struct host *to, int64_t round_trip_ns);
// Whether two running peers are connected, or `from` is in the handshake of a connection that it has dialed.
bool dial_has_tcp(struct host *from, const struct host *to);
// If the task is the end of a handshake, prefetches what that will touch.
void dial_prefetch(const struct task *task);
// Call it when the host stops. It fails the host's pending dials and forgets its connections.
void dial_forget_host(struct host *host);
