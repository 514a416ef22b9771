// One experiment, checked and with every default filled in. docs/scenarios.md describes the file.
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

// A place in a churn trace that is taken or given up. Nodes that do not overlap in time share one.
struct churn_event {
    double time_s;
    uint32_t slot;
    bool joins;
};

struct fault_spec {
    const char *origin; // file and line
    int kind, phase;
    double at_s, duration_s; // the duration is infinite if it never ends

    // Whom it strikes: `count` or a `share`, drawn from those named by `hosts` and `peers`, or else all of those.
    const char *hosts, *peers;
    uint64_t count;
    double share;
    struct peer_set named;

    const char *other_hosts; // partition: whom they lose, if not everybody else
    struct peer_set others;
    bool one_way;
    double factor; // slow

    double rate_per_s, downtime_s, speedup; // churn
    bool silent;
    ARRAY(struct churn_event) trace;
    uint32_t trace_slots;
};

struct expectation {
    const struct metric_spec *metric;
    const char *name, *text;
    bool below, equal, above; // which outcomes meet it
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
    const char *name; // of the preset, or the path of the file
    const struct workload *workload;
    void *params; // the workload's own struct
    uint64_t seed;
    int payload;
    bool colocated;
    uint64_t io_threads; // of each process or simulated host; IO_THREADS_AUTO, or UNSET_COUNT if not given
    double stall_timeout_s;
    uint32_t peer_count;
    struct topology topology;
    ARRAY(struct fault_spec) faults;
    ARRAY(struct expectation) expectations;
    struct buffer model_keys; // which of the tables that only `sim` applies were given, as a list for people
    struct arena arena;
};

struct scenario_source {
    const char *preset, *path; // one of them
    const char *text;          // optional, in place of the file's contents
    const struct override *overrides;
    size_t override_count;
    const char *other_flags;                      // "a|b|c", to suggest for a mistyped parameter flag
    const struct workload *const *more_workloads; // optional, and ending with NULL: besides the benchmarks
};

// Call scenario_free after a failure too.
bool scenario_load(struct scenario *scenario, const struct scenario_source *source, struct error *error);
// A scenario file that gives the same run, and refers to no other file.
void scenario_write(const struct scenario *scenario, struct buffer *text);
void scenario_free(struct scenario *scenario);
