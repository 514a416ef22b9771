// The run environment: the interface through which the runner starts and stops peers and injects faults. sim/backend.c
// implements it for the simulator, and cli/real/run/backend.c for sockets.
#pragma once

#include "compute/device.h"
#include "net/core/peer.h"
#include "net/transfer/transport.h"
#include "scenarios/loader/scenario.h"

#include <jansson.h>
#include <netinet/in.h>

#define ALL_OTHER_RANKS UINT32_MAX

struct run;
struct run_env;

// A network partition between the hosts inside it and those outside.
struct partition {
    struct list link; // for the run environment's own use
    enum {
        PARTITION_UNAFFECTED,
        PARTITION_INSIDE,
        PARTITION_OUTSIDE
    } * sides;    // by peer
    bool one_way; // only traffic from inside to outside is blocked
};

struct run_env_ops {
    // A peer that is started again has a new id.
    struct world *(*start)(struct run_env *env, uint32_t peer, bool listens, struct error *error);
    // Works like peer_stop. The peer's connections break.
    void (*stop)(struct run_env *env, uint32_t peer, stopped_fn *stopped, void *context);
    // Gives `peer` the address of `other`, which must have been started, and returns the id of `other`.
    struct peer_id (*introduce)(struct run_env *env, uint32_t peer, uint32_t other);
    // Whether a peer that has no connection to this one can dial it.
    bool (*is_reachable)(struct run_env *env, uint32_t peer);
    // Opens a tensor transport other than tcp, which the caller must close. Returns NULL and sets the error if the
    // transport cannot run here.
    struct tensor_transport *(*open_transport)(struct run_env *env, enum tensor_transport_kind kind,
                                               struct error *error);
    // Runs the event loop until run->over, and calls run_poll at least ten times a second.
    void (*run_loop)(struct run_env *env, struct run *run);
    // Called when the join phase ends. Only the time from then on counts toward the bottleneck.
    void (*start_measuring)(struct run_env *env);
    // Adds the environment's own metrics to the run.
    void (*report)(struct run_env *env, struct run *run);
    // Optional. Called when the process exits without run_destroy, to end anything that would outlive it.
    void (*before_exit)(struct run_env *env);
    // Called after all peers have stopped.
    void (*close)(struct run_env *env);

    // Needed only with several ranks. `rank` may be ALL_OTHER_RANKS. Messages arrive in order, at run_receive_message.
    void (*send_message)(struct run_env *env, uint32_t rank, const json_t *message);

    // Only the simulator has the remaining functions.
    void (*freeze)(struct run_env *env, uint32_t peer, bool frozen);
    void (*slow)(struct run_env *env, uint32_t peer, double factor); // 1 is full speed
    // Moves the calendar clock of the peer's host forward, or back if `jump_s` is negative. Timers are not affected.
    void (*jump_clock)(struct run_env *env, uint32_t peer, double jump_s);
    void (*partition)(struct run_env *env, struct partition *partition, bool active);
    bool (*is_busy)(struct run_env *env); // bytes are moving or jobs are running
    // The least time in which these peers could average encoded tensors of that size.
    double (*allreduce_bound_s)(struct run_env *env, const uint32_t *peers, size_t count, double bytes);
};

struct run_env {
    const struct run_env_ops *ops;
    struct thread_context *thread_context;
    uint32_t rank, rank_count;   // among the processes that host the peers
    bool is_forked;              // the ranks are a process and its child, and so share their files
    bool on_one_machine;         // false under a launcher
    char host[INET6_ADDRSTRLEN]; // the IP address on which this process's peers listen
    bool shadow_payloads;
    bool models_network;            // it applies the scenario's hosts and links, and tells the ledger of all traffic
    struct device *gpu;             // the GPU that this process's jobs run on, or NULL
    enum precision precision;       // as requested; set in every process
    unsigned io_threads;            // of this process, or the most that a simulated host has
    unsigned first_peer_io_threads; // set in the process that hosts peer 0
    int64_t opened_ns;              // on the thread_context's clock; the same on both sides of a fork
};

// This process's rank among those that a launcher started. If rank_count is below 2, the other fields are unused.
struct launch {
    uint32_t rank, rank_count;
    char host[256]; // where rank 0 waits for the others
    uint16_t port;
    double timeout_s; // how long a rank may take to arrive, or stay silent
};

// Options from the command line.
struct run_env_options {
    const char *device, *precision, *security; // NULL unless given
    struct launch launch;
};

// The backend of one program, `sim` or `real`, which creates its run environments.
struct run_backend {
    const char *name;
    bool takes_ranks;      // whether a launcher can spread one run over machines
    bool runs_in_parallel; // whether concurrent runs leave each other's results unaffected
    // Whether the scenario can run here. It starts nothing, so that a refusal comes before any run.
    bool (*check)(const struct scenario *scenario, const struct run_env_options *options, struct error *error);
    double (*memory_bytes)(const struct scenario *scenario); // an estimate
    // Creates the environment. If it forks, it returns in both processes, each with its own rank.
    struct run_env *(*open)(const struct scenario *scenario, const struct run_env_options *options,
                            struct error *error);
};

static inline bool run_env_is_spread(const struct run_env *env)
{
    return env->rank_count > 1;
}

// Peers are assigned to ranks round-robin. An isolated first peer has the last rank to itself.
uint32_t run_env_rank_of(const struct run_env *env, const struct scenario *scenario, uint32_t peer);

// The most I/O threads that the workload allows the process of its first peer.
uint64_t run_env_first_peer_io_threads_max(const struct scenario *scenario);

// Refuses a run that needs more memory than the machine has.
bool run_env_check_memory(const struct scenario *scenario, double needed_bytes, const char *advice,
                          struct error *error);
// Prefixes the error with "<name> cannot run here". Always returns false.
bool run_env_refuse_transport(enum tensor_transport_kind kind, struct error *error);
