// The state of the simulator: hosts, links and routes. docs/model.md describes the model.
//
// A message passes through the files of this folder in this order:
//
//   rpc.c           turns a call or stream into ordered frames, with flow control
//   dial.c          connects the two peers, if they are not connected yet; behind NAT with circuits.c and nat_pair.c
//   tcp_flow.c      sends a large frame at the rate that max_min_solver.c allocates; small frames skip this
//   network_path.c  adds queueing and propagation delay, jitter and loss, then hands the frame back to rpc.c
#pragma once

#include "base/table.h"
#include "net/core/channel.h"
#include "net/nat/auto_relay.h"
#include "scenarios/runner/run_env.h"
#include "sim/resource.h"

// The payload of one TCP segment.
#define SEGMENT_BYTES 1460
// What a new connection may send at once (RFC 6928). A message up to this size skips the solver.
#define INITIAL_WINDOW_BYTES (10 * SEGMENT_BYTES)

// The path between two regions.
struct route {
    struct path_spec path;
    struct resource *link;   // shared by both directions; NULL if bandwidth is unlimited
    double pair_bytes_per_s; // the most from one host to another; infinite if there is no such limit
    uint64_t bytes;          // that it has carried
};

struct group_traffic {
    uint64_t bytes_sent, bytes_received;
};

// The serial numbers of the older peers that a peer is connected to, as an open-addressing hash set. 0 marks a free
// slot.
struct connection_set {
    uint32_t *serials;
    uint32_t count, capacity;
};

// The relays that a hidden peer announces.
struct host_relays {
    struct peer_id ids[RELAYS_MAX];
    size_t count;
};

struct host {
    struct peer peer;
    const struct host_group *group;
    uint32_t serial;    // numbers each start of any host, from 1; 0 while the host is down
    uint32_t id_serial; // the serial in its peer id: that of the first start with this identity
    uint32_t incarnations;
    bool listens, frozen, keeps_identity;
    uint16_t io_threads; // as configured; io_threads_at_once caps it by the number of cores
    double slowdown;
    double clock_jumps_s; // added to its calendar clock, also after a restart
    struct random noise;  // the random stream for jitter and loss
    struct host *process; // the host whose I/O and job threads it uses: itself, unless colocated
    struct resource processor, uplink, downlink;
    struct connection_set connections;
    struct list dials;
    struct list tcp_flows_out, tcp_flows_in;
    struct job_pools *pools;    // NULL until its first job
    struct watch_list *watches; // those of other peers on this one; see watches.h
    struct host_relays *relays; // NULL until it has had one
};

struct simulation {
    struct run_env env;
    struct thread_context thread_context;
    const struct topology *topology;
    uint64_t seed;
    struct host *hosts;
    uint8_t *addresses;      // one for each host; see addresses.h
    struct error wrong_hint; // set when a peer is taught a wrong address, which fails the run
    uint32_t host_count, last_serial;
    uint32_t root;                       // the peer that starts the swarm, which is always reachable
    struct route *routes;                // indexed by source region, then by destination
    struct resource *links;              // in the order of topology->links
    struct group_traffic *group_traffic; // in the order of topology->groups
    struct table pair_limits;            // see pair_limits.h
    ARRAY(struct pair_limit *) pair_limits_in_order;
    struct list partitions, held; // `held` lists the frames that a partition is blocking
    struct list frames;           // all other frames in flight
    struct resource *cores;       // the shared machine's cores; NULL unless the peers are colocated
    struct list core_work;
    struct solver solver;
    struct task solve;
    int64_t solve_pause_ends_ns; // after solving very many flows, the next solve waits until this time
    struct table tcp_flows;
    struct list relayed_flows;
    struct table nat_pairs;
    struct arena nat_arena;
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

static inline struct route *route_between(const struct host *from, const struct host *to)
{
    const struct simulation *simulation = simulation_of(from);
    return &simulation->routes[from->group->region * simulation->topology->regions.count + to->group->region];
}

// Whether a partition blocks traffic in that direction.
static inline bool is_partitioned(const struct host *from, const struct host *to)
{
    LIST_EACH (partition, &simulation_of(to)->partitions, struct partition, link) {
        unsigned sender = partition->sides[host_number(from)], receiver = partition->sides[host_number(to)];
        if ((sender == PARTITION_INSIDE && receiver == PARTITION_OUTSIDE) ||
            (sender == PARTITION_OUTSIDE && receiver == PARTITION_INSIDE && !partition->one_way))
            return true;
    }
    return false;
}

// TCP's retransmission timeout: the round trip plus Linux's minimum of 200 ms.
static inline int64_t retransmission_timeout_ns(const struct path_spec *path)
{
    return to_ns(path->rtt_s + 0.2);
}

// Mixes an event into the run's fingerprint, together with its host and the current time.
static inline void fingerprint_add(const struct host *host, uint64_t what)
{
    struct simulation *simulation = simulation_of(host);
    uint64_t place = hash_combine((uint64_t)simulation->thread_context.scheduler.now_ns, host_number(host));
    simulation->fingerprint = hash_combine(simulation->fingerprint, place ^ what);
}
