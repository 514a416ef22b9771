// How the ranks of one run find each other: every other rank dials rank 0, which waits until all have come.
#pragma once

#include "scenarios/runner/run_env.h"

struct rank_connections {
    int *sockets;     // by rank: rank 0 has one to each other rank, and those have one to it; the rest are -1
    json_t *machines; // rank 0 only: what each rank runs on
    char host[INET6_ADDRSTRLEN]; // the address at which the others can reach this rank
};

// Blocks until all ranks have arrived, or the launch's timeout has passed. Fails if the ranks differ in `run_digest`.
// On success the caller owns the sockets, their array and `machines`.
bool rendezvous(struct rank_connections *connections, const struct launch *launch, const char *run_digest,
                struct error *error);
