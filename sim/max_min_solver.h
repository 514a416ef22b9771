// Computes max-min fair rates for flows that share resources, by progressive filling. After a change it solves only the
// flows that are connected to the change through shared resources.
#pragma once

#include "base/heap.h"

#define FLOW_MAX_RESOURCES 14

struct resource_user {
    struct flow *flow;
    unsigned use; // an index into its `uses`
};

struct shared_resource {
    double capacity;
    bool full; // saturated in the last solve
    // In no order. They are an array, so that the cache misses of many flows overlap.
    ARRAY(struct resource_user) users;
    uint32_t user_count; // the sum of their weights

    // The remaining fields are private to the solver.
    uint64_t epoch;
    double unclaimed;
    uint32_t open_flows;
    double open_claims;
    struct heap_node node;
};

struct flow_use {
    struct shared_resource *resource;
    size_t place; // among the resource's users, while the flow is in the solver
};

struct flow {
    double cap; // may be infinite; at least one of its resources or its cap must be finite
    double rate;
    bool capped; // it is limited by its cap, not by a resource
    // It stands for so many equal flows, and `cap` and `rate` are their sums. 0 means 1. Set it before solver_add.
    uint32_t weight;
    double priority; // flows that fill a resource share it in proportion to this and to their weights. 0 means 1
    unsigned use_count;
    void (*rated)(struct flow *flow); // the caller of solver_solve calls this to apply the new rate

    // The remaining fields are private to the solver.
    uint64_t epoch;
    bool open;
    struct heap_node node;

    // These come last, since most flows use few of them, and the rest then shares a cache line.
    struct flow_use uses[FLOW_MAX_RESOURCES];
};

// Zero-initialize it for an empty solver. After solver_solve, `flows` and `resources` list everything that may have
// changed.
struct solver {
    ARRAY(struct shared_resource *) changed, resources;
    ARRAY(struct flow *) flows;
    struct heap shares, caps;
    uint64_t epoch;
};

void shared_resource_init(struct shared_resource *resource, double capacity);
void shared_resource_free(struct shared_resource *resource);
// Call it before solver_add. A flow needs at least one resource. A resource that is added twice is charged the rate
// twice.
void flow_use(struct flow *flow, struct shared_resource *resource);

void solver_add(struct solver *solver, struct flow *flow);
void solver_remove(struct solver *solver, struct flow *flow);
// Call it when the resource's capacity, or the cap or priority of one of its flows, has changed. The resource must live
// until the next solve.
void solver_touch(struct solver *solver, struct shared_resource *resource);
// Gives a provisional rate, until the next solve, to a flow that is new or has a new cap: the spare capacity, or an
// equal share if that is more.
void solver_estimate(struct flow *flow);
void solver_solve(struct solver *solver);
void solver_free(struct solver *solver);
