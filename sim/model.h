// The state of a simulated world, shared by the files of this folder. docs/model.md gives the model in words.
#pragma once

#include "base/table.h"
#include "net/core/channel.h"
#include "scenarios/runner/run_env.h"
#include "sim/solver.h"

// Of a TCP segment.
#define SEGMENT_BYTES 1460
// What a new connection may send at once (RFC 6928). A message up to this size skips the solver.
#define INITIAL_WINDOW_BYTES (10 * SEGMENT_BYTES)

// A link, or a host's I/O threads. Small messages queue for it, on the first of the threads, and bulk flows share it.
struct resource {
    double bytes_per_s;
    int64_t free_ns;         // when the small messages that are queued will have passed
    int64_t busy_ns;         // since measuring began
    struct bulk_share *bulk; // NULL until a flow has used it
};

struct bulk_share {
    struct shared_resource shared;
    struct resource *resource;
    int64_t full_since_ns; // NEVER_NS unless it is full
    int64_t full_ns;       // that part of the resource's `busy_ns`
};

// Between two regions.
struct route {
    struct path_spec path;
    struct resource *link; // NULL if it sets no limit; one for both directions
};

// The serial numbers of older peers with which a peer has a connection, by open addressing; 0 is a free slot.
struct acquaintances {
    uint32_t *serials;
    uint32_t count, capacity;
};

struct host {
    struct peer peer;
    const struct host_group *group;
    uint32_t serial; // counts the starts of all hosts, from 1; 0 while it is down
    uint32_t lives;
    bool listens, frozen;
    uint16_t io_threads; // as it is configured; io_threads_at_once has those that its cores can run
    double slowdown;
    struct random noise;  // jitter and loss
    struct host *process; // whose I/O threads and job threads it uses: itself, unless the peers are colocated
    struct resource processor, uplink, downlink;
    struct acquaintances acquaintances;
    struct list dials;
    struct list pipes_out, pipes_in;
    struct job_pools *pools; // NULL until its first job
};

struct simulation {
    struct run_env env;
    struct thread_context thread_context;
    const struct topology *topology;
    uint64_t seed;
    struct host *hosts;
    uint32_t host_count, last_serial;
    uint32_t root;          // always reachable, as the first peer is
    struct route *routes;   // region by region
    struct resource *links; // in the order of the topology's
    struct list cuts, held; // `held` has the frames that wait at a cut
    struct list frames;     // all others that are under way
    struct resource *cores; // of the one machine; NULL unless the peers are colocated
    struct list core_work;
    struct solver solver;
    struct task solve;
    int64_t solve_pause_ends_ns; // after a solve of very many flows, the next waits until then
    struct table pipes;
    uint32_t moving_flows, running_jobs;
    struct device *device;
    struct device_queue *queue;
    uint64_t fingerprint, events;
    int64_t measuring_since_ns;
};

static inline struct simulation *simulation_of(const struct host *host)
{
    return CONTAINER_OF(host->peer.thread_context, struct simulation, thread_context);
}

static inline struct host *host_of(struct peer *peer)
{
    return CONTAINER_OF(peer, struct host, peer);
}

static inline unsigned io_threads_at_once(const struct host *host)
{
    return (unsigned)MIN(host->process->io_threads, host->group->profile.cores);
}

static inline struct resource *io_threads_of(const struct host *host)
{
    return &host->process->processor;
}

static inline uint32_t host_number(const struct host *host)
{
    return (uint32_t)(host - simulation_of(host)->hosts);
}

static inline struct scheduler *host_scheduler(const struct host *host)
{
    return &host->peer.thread_context->scheduler;
}

static inline const struct route *route_between(const struct host *from, const struct host *to)
{
    const struct simulation *simulation = simulation_of(from);
    return &simulation->routes[from->group->region * simulation->topology->regions.count + to->group->region];
}

// Whether a partition stops what goes that way.
static inline bool is_cut_off(const struct host *from, const struct host *to)
{
    LIST_EACH (cut, &simulation_of(from)->cuts, struct cut, link) {
        unsigned sender = cut->sides[host_number(from)], receiver = cut->sides[host_number(to)];
        if ((sender == CUT_INSIDE && receiver == CUT_OUTSIDE) ||
            (sender == CUT_OUTSIDE && receiver == CUT_INSIDE && !cut->one_way))
            return true;
    }
    return false;
}

// Takes a turn at the resource, and gives the time at which it ends.
static inline int64_t resource_occupy(struct resource *resource, int64_t from_ns, int64_t duration_ns)
{
    resource->busy_ns = time_after(resource->busy_ns, duration_ns);
    return resource->free_ns = time_after(MAX(from_ns, resource->free_ns), duration_ns);
}

// TCP's, with Linux's floor.
static inline int64_t retransmission_timeout_ns(const struct path_spec *path)
{
    return to_ns(path->rtt_s + 0.2);
}

// Adds to the fingerprint that this has happened at the host just now.
static inline void witness(const struct host *host, uint64_t what)
{
    struct simulation *simulation = simulation_of(host);
    uint64_t place = hash_combine((uint64_t)simulation->thread_context.scheduler.now_ns, host_number(host));
    simulation->fingerprint = hash_combine(simulation->fingerprint, place ^ what);
}
