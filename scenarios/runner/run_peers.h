// A run's peers, and whether each is up. Of those in another process that is known a little later.
#pragma once

#include "net/world.h"

#include <jansson.h>

struct run;

struct actor {
    struct run *run;
    struct world *world; // from its start until it has stopped; NULL in other processes
    enum {
        ACTOR_UNBORN,
        ACTOR_UP,
        ACTOR_STOPPING,
        ACTOR_DOWN
    } state;
    uint32_t lives;
    uint32_t crashes, freezes; // the faults that hold it down, or still
    bool comes_back;           // once no crash holds it down
};

// For a peer of this process. NULL if it cannot start, which has then failed the run.
struct world *cast_start(struct run *run, uint32_t peer, bool listens);
// Does nothing to a peer that is not up.
void cast_stop(struct run *run, uint32_t peer);
bool cast_is_up(const struct run *run, uint32_t peer);
// Up and not frozen.
bool cast_is_alive(const struct run *run, uint32_t peer);
bool cast_is_reachable(struct run *run, uint32_t peer);
struct peer_id cast_introduce(struct run *run, uint32_t peer, uint32_t other);

// For faults. Each crash or freeze that is not `for_good` is undone by one call of its opposite.
void cast_crash(struct run *run, uint32_t peer, bool for_good);
void cast_revive(struct run *run, uint32_t peer);
void cast_freeze(struct run *run, uint32_t peer, bool for_good);
// Does nothing if the peer has been started anew since that life.
void cast_thaw(struct run *run, uint32_t peer, uint32_t life);

// A note about a peer, from another process.
void cast_hear(struct run *run, const json_t *note);
