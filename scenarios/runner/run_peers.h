// A run's peers, and whether each is up. Of those in another process that is known a little later.
#pragma once

#include "net/world.h"

#include <jansson.h>

struct run;

struct run_peer {
    struct run *run;
    struct world *world; // from its start until it has stopped; NULL in other processes
    enum {
        PEER_NOT_STARTED,
        PEER_UP,
        PEER_STOPPING,
        PEER_DOWN
    } state;
    uint32_t lives;
    uint32_t crashes, freezes; // the faults that hold it down, or still
    bool comes_back;           // once no crash holds it down
};

// For a peer of this process. NULL if it cannot start, which has then failed the run.
struct world *run_peer_start(struct run *run, uint32_t peer, bool listens);
// Does nothing to a peer that is not up.
void run_peer_stop(struct run *run, uint32_t peer);
bool run_peer_is_up(const struct run *run, uint32_t peer);
// Up and not frozen.
bool run_peer_is_alive(const struct run *run, uint32_t peer);
bool run_peer_is_reachable(struct run *run, uint32_t peer);
struct peer_id run_peer_introduce(struct run *run, uint32_t peer, uint32_t other);

// For faults. Each crash or freeze that is not `for_good` is undone by one call of its opposite.
void run_peer_crash(struct run *run, uint32_t peer, bool for_good);
void run_peer_revive(struct run *run, uint32_t peer);
void run_peer_freeze(struct run *run, uint32_t peer, bool for_good);
// Does nothing if the peer has been started anew since that life.
void run_peer_thaw(struct run *run, uint32_t peer, uint32_t life);

// A note about a peer, from another process.
void run_peer_hear(struct run *run, const json_t *note);
