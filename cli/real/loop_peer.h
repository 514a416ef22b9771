// For the commands that work on their peer's own thread: its flags, its life, and SIGINT and SIGTERM.
#pragma once

#include "api/swarm_peer.h"
#include "cli/real/peer_flags.h"

// All zeros is one that has not been opened.
struct member {
    // Set by flags, or by the command before member_open.
    struct peer_flags flags;
    bool is_outside_dht;
    void (*on_signal)(struct member *member); // optional, in place of member_stop
    int status_on_signal;

    struct swarm_peer self;
    struct event *signals[2];
    void (*joined)(struct member *member);
    int exit_status;
};

// `device` may be NULL. Call member_close after a failure too.
bool member_open(struct member *member, struct device *device, struct error *error);
// Joins, calls `joined`, and returns after member_stop, SIGINT or SIGTERM, with the exit status.
int member_run(struct member *member, void (*joined)(struct member *member));
void member_stop(struct member *member, int exit_status);
void member_announce(struct member *member);
void member_close(struct member *member);

static inline struct world *member_world(const struct member *member)
{
    return dht_world(member->self.dht);
}
