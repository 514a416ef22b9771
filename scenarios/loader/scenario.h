// Loads and validates a scenario, and fills in every default. docs/scenarios.md describes the file format.
//
// scenario_load reads the TOML into a tree (settings.c) and applies the command line's overrides. Then fields_read in
// fields.c parses each key, as described by its table's array of fields:
//
//   top level                        SCENARIO_FIELDS in scenario.c
//   [params]                         the workload's `params`, in scenarios/workloads/
//   [network], [[hosts]], [[links]]  NETWORK_FIELDS, HOST_FIELDS and LINK_FIELDS in topology.c
//   profile                          PROFILE_FIELDS in profile.c
//   [[faults]]                       FAULT_FIELDS in faults.c
//
// The keys of [expect] are metric names, which expectations.c parses.
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "scenarios/loader/peer_set.h"
#include "scenarios/loader/topology.h"

#define FAULT_KINDS "crash|freeze|restart|partition|slow|churn"
enum fault_kind {
    FAULT_CRASH,
    FAULT_FREEZE,
    FAULT_RESTART,
    FAULT_PARTITION,
    FAULT_SLOW,
    FAULT_CHURN,
};

// A node of a churn trace joins or leaves. Nodes that are never present at the same time can share a slot.
struct churn_event {
    double time_s;
    uint32_t slot;
    bool joins;
};

struct fault_spec {
    const char *origin; // file and line
    int kind, phase;
    double at_s, duration_s; // the duration is infinite if it never ends

    // The candidates are the peers that `hosts` and `peers` name. The fault hits `count` or a `share` of them, chosen
    // at random, or all of them if neither is given.
    const char *hosts, *peers;
    uint64_t count;
    double share;
    struct peer_set named;

    const char *other_hosts; // partition: the hosts on the other side; NULL means all others
    struct peer_set others;
    bool one_way;
    double factor; // slow: how many times slower the host becomes

    double rate_per_s, downtime_s, speedup; // churn only, like the fields below
    bool silent;
    ARRAY(struct churn_event) trace;
    uint32_t trace_slots;
};

struct expectation {
    const struct metric_spec *metric;
    const char *name, *text;
    bool below, equal, above; // whether a value below, equal to or above `bound` passes
    double bound;
};

#define PAYLOAD_MODES "auto|bytes|shadow"
enum payload_mode {
    PAYLOAD_AUTO,
    PAYLOAD_BYTES,
    PAYLOAD_SHADOW,
};

// A key that the command line sets.
struct override {
    const char *key, *value;
    const char *flag; // as it was typed, for messages
    bool is_parameter_flag;
};

struct scenario {
    const char *name; // the preset's name, or the file's path
    const struct workload *workload;
    void *params; // the workload's own struct
    uint64_t seed;
    int payload;
    bool colocated;
    bool stock;          // the peers behave as hivemind's do
    bool part_by_part;   // no parts of an all-reduce are bundled
    uint64_t io_threads; // of each process or simulated host; IO_THREADS_AUTO, or UNSET_COUNT if not given
    double stall_timeout_s;
    uint32_t peer_count;
    struct topology topology;
    ARRAY(struct fault_spec) faults;
    ARRAY(struct expectation) expectations;
    struct buffer model_keys; // the given tables that only `sim` applies, listed for a message
    struct buffer warnings;   // a line for each thing that the simulator will assume
    struct arena arena;
};

struct scenario_source {
    const char *preset, *path; // set exactly one of these
    const char *text;          // optional, in place of the file's contents
    const struct override *overrides;
    size_t override_count;
    const char *other_flags;                      // "a|b|c", to suggest for a mistyped parameter flag
    const struct workload *const *more_workloads; // extra workloads besides WORKLOADS; NULL-terminated, optional
};

// Call scenario_free after a failure too.
bool scenario_load(struct scenario *scenario, const struct scenario_source *source, struct error *error);
// Appends a self-contained scenario file that reproduces the same run.
void scenario_write(const struct scenario *scenario, struct buffer *text);
void scenario_free(struct scenario *scenario);
