// How the ranks of one run find each other: every other rank dials rank 0, which waits until all have come.
#pragma once

#include "scenarios/runner/run_env.h"

struct meeting {
    int *sockets;     // by rank: rank 0 has one to each other rank, and those have one to it; the rest are -1
    json_t *machines; // rank 0 only: what each rank runs on
    char host[INET6_ADDRSTRLEN]; // the address at which the others can reach this rank
};

// It blocks for the launch's timeout at most. Ranks whose `purpose` differs are turned away. The caller takes over
// what is in the meeting, unless it fails.
bool rendezvous(struct meeting *meeting, const struct launch *launch, const char *purpose, struct error *error);
