// What small messages queue for and bulk flows share, and for how long it was busy.
#pragma once

#include "base/scheduler.h"
#include "sim/max_min_solver.h"

// A link, or a host's I/O threads. Small messages queue for it (using only the first thread), and bulk flows share its
// rate.
struct resource {
    double bytes_per_s;
    int64_t free_ns;         // when the queued small messages will all have passed
    int64_t busy_ns;         // since measuring began
    struct bulk_share *bulk; // NULL until a flow has used it
};

struct bulk_share {
    struct shared_resource shared;
    struct resource *resource;
    int64_t full_since_ns; // NEVER_NS unless it is full
    int64_t full_ns;       // the part of the resource's `busy_ns` in which bulk flows saturated it
    size_t delays;         // how often one of its flows has been charged for other work
};

// Returns the solver's view of the resource, which is created on first use.
struct shared_resource *resource_shared(struct resource *resource);
// Frees what resource_shared has made.
void resource_free(struct resource *resource);
// Brings the resource's `busy_ns` up to date.
void resource_settle(struct resource *resource, int64_t now_ns);

// Whether bulk flows saturate it. It may be NULL.
static inline bool resource_is_full(const struct resource *resource)
{
    return resource && resource->bulk && resource->bulk->shared.full;
}

// Queues for the resource, and returns the time at which the use ends.
static inline int64_t resource_occupy(struct resource *resource, int64_t from_ns, int64_t duration_ns)
{
    resource->busy_ns = time_after(resource->busy_ns, duration_ns);
    return resource->free_ns = time_after(MAX(from_ns, resource->free_ns), duration_ns);
}
