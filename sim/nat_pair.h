// The connections between two running peers of which one at least is behind a modelled NAT. Other pairs need only the
// set in dial.c. These can also break while both peers run: a relay dies, or a NAT forgets its mapping.
#pragma once

#include "sim/rpc.h"

struct nat_connection {
    struct nat_pair *pair;
    struct host *relay; // NULL for a direct connection
    uint32_t relay_serial;
    struct circuit *circuit; // its caller's end, until that has closed
    struct list rpcs;
    int64_t used_ns; // when its latest frame was sent
    int64_t cut_ns;  // since when a partition has blocked it, or NEVER_NS
    bool is_broken;  // its frames are lost
};

// It lasts as long as the simulation, and so do its connections.
struct nat_pair {
    struct host *hosts[2]; // the one that started first comes first
    uint32_t serials[2];
    struct nat_connection *direct, *relayed; // those that new RPCs take, or NULL
    struct list waiting;                     // RPCs that wait for a circuit, or for the end of its hold
    struct task hold;

    // The rest is circuits.c's and nat_paths.c's. The arrays are by side.
    unsigned attempts[2], relays_tried[2];
    int64_t punching_until_ns[2];
    bool begins_handshake[2];
    struct task punch;
};

static inline bool is_behind_nat(const struct host *host)
{
    return host->group->nat != NAT_NONE && host_number(host) != simulation_of(host)->root;
}

static inline bool has_nat_between(const struct host *a, const struct host *b)
{
    return is_behind_nat(a) || is_behind_nat(b);
}

static inline size_t nat_pair_side(const struct nat_pair *pair, const struct host *host)
{
    return pair->hosts[1] == host;
}

static inline bool nat_pair_is_running(const struct nat_pair *pair)
{
    return pair->hosts[0]->serial == pair->serials[0] && pair->hosts[1]->serial == pair->serials[1];
}

// Both first break a connection whose mapping has expired. The first returns NULL for a pair that has never had one.
struct nat_pair *nat_pair_find(const struct host *a, const struct host *b);
struct nat_pair *nat_pair_get(struct host *a, struct host *b);
void nat_pairs_free(struct simulation *simulation);

// Adds a connection, which new RPCs then take. `circuit` and `relay` are NULL for a direct one.
struct nat_connection *nat_pair_connect(struct nat_pair *pair, struct host *relay, struct circuit *circuit);
// Connects the RPC, or has it wait for the end of a hold. Returns false if the pair has no connection that suits it.
bool nat_pair_admit(struct nat_pair *pair, struct rpc *rpc);

// rpc.c calls these when an RPC is connected, and when it is freed.
void nat_connection_attach(struct rpc *rpc);
void nat_connection_detach(struct rpc *rpc);
// Call it for each frame that is sent. It may find that the connection has broken.
void nat_connection_use(struct nat_connection *connection);
// New RPCs avoid the circuit, and it closes after its last one.
void nat_connection_retire(struct nat_connection *connection);
// Fails its RPCs at both ends.
void nat_connection_break(struct nat_connection *connection, const char *cause);
// Call it when a partition has begun or healed.
void nat_pairs_follow_partitions(struct simulation *simulation);
