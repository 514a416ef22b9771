// The client of AutoNAT v1: it learns whether strangers can dial this peer, by asking others to try.
//
//   step     what happens                                                                     deadline
//   -------  -------------------------------------------------------------------------------  ---------------------
//   a round  Up to 3 servers are asked at once. It is public unless more fail than get        30 s, and 1 s after
//            through. With only refusals, the round says nothing.                             the first verdict
//   a pause  90 s, or 15 minutes once 3 further rounds have agreed; 5 s at first without one
//
// As in libp2p, one public round decides, and a private one first uses up the confidence that earlier ones have built.
#pragma once

#include "net/nat/messages.h"

#define REACHABILITY_NAMES "unknown|public|private"

enum reachability {
    REACHABILITY_UNKNOWN,
    REACHABILITY_PUBLIC,
    REACHABILITY_PRIVATE,
};

#define AUTONAT_SERVERS_MAX 3

// Its owner embeds it, sets the first three fields, and zeroes the rest.
struct autonat {
    struct world *world;
    void (*round_ended)(void *context);
    void *context;

    enum reachability verdict;
    struct addresses confirmed; // while it is public: where a server has reached it
    bool is_asking;

    struct peer_id first_servers[AUTONAT_SERVERS_MAX];
    size_t first_server_count;
    struct random random;
    unsigned confidence, rounds;
    handle pause, grace, requests[AUTONAT_SERVERS_MAX];
    unsigned waiting, successes, failures; // in this round
    bool has_stopped;
};

// Begins a round, unless one is under way, and goes on by itself. It asks these peers before others that it knows.
void autonat_ask(struct autonat *autonat, const struct peer_id *servers, size_t count);
