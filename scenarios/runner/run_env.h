// What a run needs of a world as a whole: starting and stopping peers, and doing them harm. Each world has one.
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

// Hosts that cannot reach each other.
struct cut {
    struct list link; // for the stage's use
    enum {
        CUT_SPARED,
        CUT_INSIDE,
        CUT_OUTSIDE
    } * sides;    // by peer
    bool one_way; // only what goes from inside to outside is lost
};

struct run_env_ops {
    // A peer that is started again has a new id.
    struct world *(*start)(struct run_env *env, uint32_t peer, bool listens, struct error *error);
    // As peer_stop. Its connections break.
    void (*stop)(struct run_env *env, uint32_t peer, stopped_fn *stopped, void *context);
    // Tells a peer where to find another that has been started, and gives that one's id.
    struct peer_id (*introduce)(struct run_env *env, uint32_t peer, uint32_t other);
    // Whether strangers can dial it.
    bool (*is_reachable)(struct run_env *env, uint32_t peer);
    // Not for tcp. The caller closes it. NULL, with the reason, if it cannot run here.
    struct tensor_transport *(*open_transport)(struct run_env *env, enum tensor_transport_kind kind,
                                               struct error *error);
    // Runs tasks until run->over, with a call to run_poll at least ten times a second.
    void (*perform)(struct run_env *env, struct run *run);
    // The join phase is over: the bottleneck is looked for from here on.
    void (*start_measuring)(struct run_env *env);
    // Adds the world's own figures.
    void (*report)(struct run_env *env, struct run *run);
    // Optional. For a process that exits without taking the run apart: ends whatever would outlive it.
    void (*leave)(struct run_env *env);
    // After all peers have stopped.
    void (*close)(struct run_env *env);

    // Only where there are several ranks. Notes arrive in order, at run_hear in that process or in ALL_OTHER_RANKS.
    void (*send_note)(struct run_env *env, uint32_t rank, const json_t *note);

    // Only where the world is simulated.
    void (*freeze)(struct run_env *env, uint32_t peer, bool frozen);
    void (*slow)(struct run_env *env, uint32_t peer, double factor); // 1 is full speed
    void (*cut)(struct run_env *env, struct cut *cut, bool active);
    bool (*is_busy)(struct run_env *env); // bytes are moving or jobs are running
};

struct run_env {
    const struct run_env_ops *ops;
    struct thread_context *thread_context;
    uint32_t rank, rank_count;   // of the processes that host the peers
    bool is_forked;              // the ranks are a process and its child, and so share their files
    bool on_one_machine;         // false under a launcher
    char host[INET6_ADDRSTRLEN]; // the IP address at which this process's peers listen
    bool shadow_payloads;
    struct device *gpu;             // the one that this process's jobs run on, or NULL
    enum precision precision;       // as asked for, in every process
    unsigned io_threads;            // of this process, or the most that a simulated host has
    unsigned first_peer_io_threads; // where that peer is hosted
    int64_t opened_ns;              // on the thread_context's clock; the same on both sides of a fork
};

// This process's place among those that a launcher has started. With fewer than two, the rest means nothing.
struct launch {
    uint32_t rank, rank_count;
    char host[256]; // where rank 0 waits for the others
    uint16_t port;
    double timeout_s; // for a rank to arrive, and of its silence
};

// From the command line.
struct run_env_options {
    const char *device, *precision, *security; // NULL unless given
    struct launch launch;
};

// A program's world.
struct run_backend {
    const char *name;
    bool takes_ranks;      // whether a launcher can spread one run over machines
    bool runs_in_parallel; // whether runs side by side leave each other's results alone
    // Whether the scenario can run here. It starts nothing, so that a refusal comes before any run.
    bool (*check)(const struct scenario *scenario, const struct run_env_options *options, struct error *error);
    double (*memory_bytes)(const struct scenario *scenario); // an estimate
    // It may fork: then it returns in both processes, each with its rank.
    struct run_env *(*open)(const struct scenario *scenario, const struct run_env_options *options,
                            struct error *error);
};

static inline bool run_env_is_spread(const struct run_env *env)
{
    return env->rank_count > 1;
}

// The ranks take the peers in turn. A first peer that is apart has the last rank to itself.
uint32_t run_env_rank_of(const struct run_env *env, const struct scenario *scenario, uint32_t peer);

// The most I/O threads that the workload allows the process of its first peer.
uint64_t run_env_first_peer_io_threads_max(const struct scenario *scenario);

// Refuses a run that needs more memory than the machine has.
bool run_env_check_memory(const struct scenario *scenario, double needed_bytes, const char *advice,
                          struct error *error);
// Puts "<name> cannot run here" before the reason. Always false.
bool run_env_refuse_transport(enum tensor_transport_kind kind, struct error *error);
