// A trial is a randomized workload that checks invariants and measures nothing. Every peer joins a DHT. In the storm
// phase, peers start random operations while faults are injected. The swarm then settles, and in the probe phase
// operations must succeed again.
#pragma once

#include "net/dht/dht.h"
#include "scenarios/runner/run.h"
#include "sim/explore/invariants.h"

struct trial_params {
    uint64_t num_peers, bucket_size, depth_modulo, replicas;
    double storm_s, pause_s, refresh_period_s;
    bool cache;
    // Each of these is for some of the trials only.
    uint64_t storage_bytes, num_values, part_bytes, group_size, connections, min_batch_size, held_bytes;
    uint64_t ballast_values, group_bits, further_bytes;
    double allreduce_timeout_s, round_s;
    int compression, atomic, plan;
    bool tag_rounds, priorities;
};

struct trial_node {
    struct trial *trial;
    uint32_t number;
    struct world *world;
    struct dht *dht;
    bool has_joined;
    void *state; // the specific trial's state for this peer, until it stops
};

// Tracks one operation from its start to its callback, to check that it completes exactly once.
struct pending_op {
    struct trial_node *node;
    const char *name;
    int64_t started_ns;
    struct list in_pending;
};

struct trial_hooks {
    void (*begin)(struct trial *trial);
    void (*joined)(struct trial_node *node); // optional
    void (*start_operation)(struct trial_node *node);
    // Called with rounds 0, 1 and so on, each time no operation is pending, until it returns false.
    bool (*probe)(struct trial *trial, unsigned round);
    void (*stopped)(struct trial_node *node); // optional; only after `joined`
    void (*end)(struct trial *trial);
    // Optional. It is called like `probe`, once all have joined and before any fault.
    bool (*warm_up)(struct trial *trial, unsigned round);
    int64_t operation_max_ns; // the longest that an operation may take; 0 for two minutes
    // Its storms may last hours, so it settles for as long as its longest fault needs, and until nothing is pending.
    bool settles_briefly;
};

struct trial {
    struct run *run;
    const struct trial_params *params;
    const struct trial_hooks *hooks;
    struct trial_node *nodes;
    struct random random;
    struct arena arena;
    void *state; // the specific trial's state
    bool is_warming_up, is_probing;

    struct list pending;
    struct task step;
    uint32_t started;
    unsigned warm_up_rounds, probe_rounds;
    int64_t storm_end_ns; // when the last fault has ended
    bool is_starting;     // set while operations are being started
};

// Returns a zeroed struct of that type, whose first field must be a `struct pending_op`. It lives as long as the trial.
#define PENDING_OP_BEGIN(node, type, name) ((type *)pending_op_begin((node), sizeof(type), (name)))
void *pending_op_begin(struct trial_node *node, size_t size, const char *name);
// Call it first in the operation's callback. Returns false if the peer is stopping or the run is over.
bool pending_op_complete(struct pending_op *op);

// Whether the peer is alive and has joined the DHT.
bool trial_node_is_ready(const struct trial_node *node);
// Returns a random ready peer. Peer 0 is always ready.
struct trial_node *trial_pick_node(struct trial *trial);
// Returns true with that probability.
bool trial_chance(struct trial *trial, double probability);

extern const struct trial_hooks DHT_HOOKS, EXPERTS_HOOKS, AVERAGING_HOOKS, ROUNDS_HOOKS, JOINING_HOOKS, TRANSFER_HOOKS;
// The list ends with NULL.
extern const struct workload *const TRIALS[];
