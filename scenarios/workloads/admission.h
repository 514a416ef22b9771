// Lets the peers of a workload join the DHT, a few at a time, through the last peer as their root. Rank 0 decides when.
#pragma once

#include "net/dht/dht.h"
#include "scenarios/runner/run.h"

struct admission {
    struct run *run;
    void (*all_joined)(struct admission *admission); // on rank 0, once
    uint32_t started, joining;
    bool *are_joining; // by peer: the join phase waits for it
    struct task task;
};

// Begins the first phase. The workload's peer_back starts each peer. It must not move afterwards.
void admission_begin(struct admission *admission, struct run *run, void (*all_joined)(struct admission *admission));
// False if the message is the workload's own.
bool admission_on_message(struct admission *admission, const json_t *message);
// The root, or while that is down the last peer that is alive and reachable. Returns how many it has found, 0 or 1.
size_t admission_find_bootstrap(struct run *run, uint32_t peer, struct peer_id *bootstrap);
// The peer has joined, has failed to, or is lost.
void admission_end_joining(struct admission *admission, uint32_t peer);
void admission_free(struct admission *admission);
