// The interface of a workload, which drives peers through the phases of a benchmark, checks their results and measures
// them. A workload uses only `struct run` and net/world.h, so the same code runs in `sim` and in `real`.
#pragma once

#include "scenarios/loader/fields.h"

#include <jansson.h>

struct scenario;
struct stats_merge;
struct run;

// An array of these ends with an entry whose name is NULL.
struct metric_spec {
    const char *name; // may contain *, to match names that the run generates
    enum unit unit;
    bool headline; // shown in the table at the end of a run
};

#define LATENCY_METRICS(stem, is_headline)                                                                             \
    {stem "_p50_s", UNIT_SECONDS, is_headline}, {stem "_p99_s", UNIT_SECONDS, is_headline},                            \
    {                                                                                                                  \
        stem "_max_s", UNIT_SECONDS                                                                                    \
    }

// What the ledger (scenarios/runner/ledger.h) reports of a workload whose peers compute and exchange in turn.
#define TIME_METRICS                                                                                                   \
    {"matchmaking_share", UNIT_FRACTION}, {"allreduce_share", UNIT_FRACTION}, {"download_share", UNIT_FRACTION},       \
        {"lost_share", UNIT_FRACTION}, {"useful_compute_s", UNIT_SECONDS}, {"cost_per_useful_hour", UNIT_MONEY, true}, \
        {"group_*_utilization", UNIT_FRACTION}, {"group_*_waiting_s", UNIT_SECONDS},                                   \
    {                                                                                                                  \
        "group_*_steps_lost", UNIT_COUNT                                                                               \
    }

// A rough estimate of the resources that a whole run needs.
struct requirements {
    double state_bytes;  // memory for protocol state
    double tensor_bytes; // additional memory, unless payloads are shadows
    double moved_bytes, flops;
    const char *to_shorten;             // advice for a long run, or NULL
    const char *to_shrink;              // advice for a run that does not fit in memory, or NULL
    bool prefers_bytes;                 // shadows change its results, so `auto` takes them only for a far larger run
    bool touches_all;                   // all of the memory will be used, so it must be free now
    bool device_per_peer;               // two processes each open a device, on separate GPUs if possible
    unsigned transports;                // a bit for each required `enum tensor_transport_kind`
    uint64_t first_peer_io_threads_max; // for an isolated first peer; 0 means no limit
};

// A parameter's value under `stock = true`. An array of these ends with an entry whose key is NULL.
struct stock_param {
    const char *key, *value;
    bool is_fixed; // hivemind offers no choice, so this replaces what the scenario says
};

struct workload {
    const char *name;
    const char *phases; // "join|...", in order
    const struct field *params;
    size_t params_size;
    const struct metric_spec *metrics;
    const struct stock_param *stock_params; // NULL if the workload cannot stand for hivemind
    bool needs_device;                      // in `real`, every process opens one
    bool needs_bytes;                       // computed values affect its behaviour, so it cannot use shadows
    bool takes_named_gpu;     // it needs no device, but keeps its tensors on a GPU if --device asks for one
    bool root_is_last;        // the last peer starts the swarm and is always reachable; otherwise the first is
    bool isolates_first_peer; // in `real`, peer 0 has a process and the device to itself

    // Fills in defaults that depend on other parameters, and validates them all. After a failure, `faulty_key` may name
    // the parameter at fault.
    bool (*prepare)(void *params, uint32_t *peer_count, const char **faulty_key, struct error *error);
    // Optional. Validates the host groups, once they have been read.
    bool (*check_hosts)(const struct scenario *scenario, struct error *error);
    struct requirements (*requirements)(const void *params);
    // Optional. Returns the encoded size of what a group averages, and sets how many members it has.
    double (*allreduce_bytes)(const void *params, size_t *group_size);
    // Whether this peer is skipped when a fault picks its victims by share or count.
    bool (*is_fault_exempt)(const void *params, uint32_t peer);

    // Called in every process. Returns the state that the other callbacks receive. The workload ends the run with
    // run_finish or run_fail.
    void *(*begin)(struct run *run);
    // Optional. A fault has crashed or frozen the peer. This and the next two callbacks run in the peer's own process.
    void (*peer_lost)(void *state, uint32_t peer, bool permanent);
    // The peer has no pending operations left, so its protocol objects can be freed.
    void (*peer_stopped)(void *state, uint32_t peer);
    // Restarts a crashed peer.
    void (*peer_back)(void *state, uint32_t peer);
    // Optional. Receives a message from one of the send functions of ranks.h. The message is borrowed.
    void (*on_message)(void *state, const json_t *message);
    // Optional. Passes each statistic that rank 0 needs from the other processes to merge_count and the like.
    void (*merge)(void *state, struct stats_merge *merge);
    // Sets the metrics from the work that has finished so far. If two processes set the same metric, rank 0's value
    // wins.
    void (*report)(void *state);
    // Frees the state, after all peers have stopped.
    void (*end)(void *state);
};

// In the order of WORKLOADS.
#define WORKLOAD_NAMES "dht|throughput|mixture|averaging|transfer|training"
extern const struct workload *const WORKLOADS[];
extern const struct workload DHT_WORKLOAD, THROUGHPUT_WORKLOAD, MIXTURE_WORKLOAD, AVERAGING_WORKLOAD, TRANSFER_WORKLOAD,
    TRAINING_WORKLOAD;
extern const struct metric_spec COMMON_METRICS[];

// Finds a metric among the workload's own and the common ones. Returns NULL if there is none of that name.
const struct metric_spec *workload_metric(const struct workload *workload, const char *name);
