// Starts, stops, crashes and freezes a run's peers, and tracks which are up. The state of a peer in another process
// lags slightly.
#pragma once

#include "net/nat/nat.h"

#include <jansson.h>

struct run;

struct run_peer {
    struct run *run;
    struct world *world; // from its start until it has stopped; NULL in other processes
    struct nat *nat;     // as long, but only in a scenario with NATs or relays
    enum {
        PEER_NOT_STARTED,
        PEER_UP,
        PEER_STOPPING,
        PEER_DOWN
    } state;
    uint32_t incarnations;
    uint32_t crashes, freezes; // how many active faults keep it down, or frozen
    bool comes_back;           // restart it once `crashes` is 0
};

// Starts a peer that belongs to this process. If that fails, it fails the run and returns NULL.
struct world *run_peer_start(struct run *run, uint32_t peer, bool listens);
// Like dht_join. A peer behind NAT first finds its relays.
void run_peer_join(struct run *run, uint32_t peer, struct dht *dht, const struct peer_id *initial_peers, size_t count,
                   dht_joined_fn *done, void *context);
// Does nothing to a peer that is not up.
void run_peer_stop(struct run *run, uint32_t peer);
bool run_peer_is_up(const struct run *run, uint32_t peer);
// Whether the peer is up and not frozen.
bool run_peer_is_alive(const struct run *run, uint32_t peer);
bool run_peer_is_reachable(struct run *run, uint32_t peer);
struct peer_id run_peer_introduce(struct run *run, uint32_t peer, uint32_t other);

// For fault injection. Unless it is `permanent`, each crash is undone by one run_peer_revive, and each freeze by one
// run_peer_thaw.
void run_peer_crash(struct run *run, uint32_t peer, bool permanent);
void run_peer_revive(struct run *run, uint32_t peer);
void run_peer_freeze(struct run *run, uint32_t peer, bool permanent);
// Does nothing if the peer has restarted since that incarnation.
void run_peer_thaw(struct run *run, uint32_t peer, uint32_t incarnation);

// Handles another process's message about a peer.
void run_peer_on_message(struct run *run, const json_t *message);
