// A workload drives peers through the phases of a benchmark, checks what they do and measures it. It is written once:
// it sees `struct run` and world.h, and neither world.
#pragma once

#include "scenarios/loader/fields.h"

#include <jansson.h>

struct pool_of_figures;
struct run;

// A list of these ends with a NULL name.
struct metric_spec {
    const char *name; // with a * it stands for a family, whose names the run makes up
    enum unit unit;
    bool headline; // shown in the table at the end of a run
};

#define LATENCY_METRICS(stem, is_headline)                                                                             \
    {stem "_p50_s", UNIT_SECONDS, is_headline}, {stem "_p99_s", UNIT_SECONDS, is_headline},                            \
    {                                                                                                                  \
        stem "_max_s", UNIT_SECONDS                                                                                    \
    }

// What a run needs, roughly and in all.
struct demand {
    double state_bytes;  // of the protocols, in any case
    double tensor_bytes; // more, unless payloads are shadows
    double moved_bytes, flops;
    const char *to_shorten;             // advice for a long run, or NULL
    const char *to_shrink;              // and for one that does not fit
    bool touches_all;                   // the bytes are no estimate, so they must be free now
    bool device_per_peer;               // each of two processes opens a device, and another GPU if there is one
    unsigned transports;                // a bit for each `enum tensor_transport_kind` that it cannot do without
    uint64_t first_peer_io_threads_max; // for a first peer that is apart; 0 sets no bound
};

struct workload {
    const char *name;
    const char *phases; // "join|...", in order
    const struct field *params;
    size_t params_size;
    const struct metric_spec *metrics;
    bool needs_bytes;      // what it computes steers it, so shadows cannot stand in
    bool takes_named_gpu;  // it needs no device, but keeps its tensors on a GPU if --device asks for one
    bool root_is_last;     // that peer is reachable whatever its host group says, as the first always is
    bool first_peer_apart; // in `real` it has a process and the device to itself

    // Fills in defaults that depend on others, and checks the whole. After a failure `faulty_key` may name a parameter.
    bool (*prepare)(void *params, uint32_t *peer_count, const char **faulty_key, struct error *error);
    struct demand (*demand)(const void *params);
    // Whether faults that are drawn by share or count pass this peer over.
    bool (*spares)(const void *params, uint32_t peer);

    // In every process. Gives the state that the rest take. It ends the run with run_finish or run_fail.
    void *(*begin)(struct run *run);
    // A fault has crashed or frozen the peer. Optional. This and the next two come in the process that hosts it.
    void (*peer_lost)(void *state, uint32_t peer, bool for_good);
    // Nothing of the peer is pending any more: free its protocol objects.
    void (*peer_stopped)(void *state, uint32_t peer);
    // A crashed peer is to be started again.
    void (*peer_back)(void *state, uint32_t peer);
    // A note from run_tell or its kin, which is borrowed. Optional.
    void (*hear)(void *state, const json_t *note);
    // Names the figures that the lead needs of the other processes. Optional.
    void (*pool)(void *state, struct pool_of_figures *pool);
    // Sets the metrics, from the work that has finished so far. Where two processes set one, the lead's counts.
    void (*report)(void *state);
    // After all peers have stopped.
    void (*end)(void *state);
};

// In the order of WORKLOADS.
#define WORKLOAD_NAMES "dht|throughput|mixture|averaging|transfer"
extern const struct workload *const WORKLOADS[];
extern const struct workload DHT_WORKLOAD, THROUGHPUT_WORKLOAD, MIXTURE_WORKLOAD, AVERAGING_WORKLOAD, TRANSFER_WORKLOAD;
extern const struct metric_spec COMMON_METRICS[];

// Its own or a common one; NULL if there is none of that name.
const struct metric_spec *workload_metric(const struct workload *workload, const char *name);
