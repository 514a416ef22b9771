// The peer of the commands that run on the event loop's own thread (`real server`, `real train`): its flags, its start
// and stop, and the handling of SIGINT and SIGTERM.
#pragma once

#include "api/swarm_peer.h"
#include "cli/real/peer_flags.h"

// Zero-initialize it before use.
struct loop_peer {
    // The command sets these four fields before loop_peer_open.
    struct peer_flags flags;
    bool is_outside_dht;
    void (*on_signal)(struct loop_peer *loop_peer); // optional: called instead of loop_peer_stop
    int status_on_signal;

    struct swarm_peer self;
    struct event *signals[2];
    void (*joined)(struct loop_peer *loop_peer);
    int exit_status;
};

// `device` may be NULL. Call loop_peer_close after a failure too.
bool loop_peer_open(struct loop_peer *loop_peer, struct device *device, struct error *error);
// Joins the swarm, calls `joined`, and runs the loop until loop_peer_stop, SIGINT or SIGTERM. Returns the exit status.
int loop_peer_run(struct loop_peer *loop_peer, void (*joined)(struct loop_peer *loop_peer));
void loop_peer_stop(struct loop_peer *loop_peer, int exit_status);
void loop_peer_print_ready(struct loop_peer *loop_peer);
void loop_peer_close(struct loop_peer *loop_peer);

static inline struct world *loop_peer_world(const struct loop_peer *loop_peer)
{
    return dht_world(loop_peer->self.dht);
}
