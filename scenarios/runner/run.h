// One run of a scenario on a stage: its peers, phases, faults and figures.
#pragma once

#include "base/samples.h"
#include "scenarios/runner/progress.h"
#include "scenarios/runner/ranks.h"
#include "scenarios/runner/run_env.h"
#include "scenarios/runner/run_peers.h"
#include "scenarios/runner/series.h"
#include "scenarios/workloads/workload.h"

#include <signal.h>

struct run_options {
    const char *trace_path, *trace_peers; // optional
    bool progress_bar;
    bool quiet;                               // keep warnings for the record, without printing them
    const volatile sig_atomic_t *interrupted; // optional; the run ends soon after it is set
};

enum run_status {
    RUN_OK,
    RUN_FAILED,
    RUN_INTERRUPTED,
};

struct run {
    const struct scenario *scenario;
    struct run_env *env;
    struct run_options options;
    void *state; // the workload's
    struct run_peer *peers;
    uint32_t living; // peers that have started and not yet stopped
    struct fault_engine *faults;
    struct trace *trace;
    struct progress progress;
    struct series series; // of this phase

    int phase;
    int64_t phase_started_ns, wall_started_ns;
    struct task watchdog;
    int64_t advanced_ns; // when work last finished, or until when the workload rests
    struct ranks ranks;

    bool finished; // this process starts no more work
    bool over;     // and has nothing left to wait for
    bool dismantling;
    enum run_status status;
    json_t *metrics, *details, *samples, *rates;
    struct buffer notes;
};

// Runs to the end, and gives the result as `--json` prints it, with the rest that the database keeps.
json_t *run_perform(struct run *run, const struct scenario *scenario, struct run_env *env,
                    const struct run_options *options);
// Stops the peers, closes the stage and frees everything. A process that is about to exit may skip it.
void run_dismantle(struct run *run);

// For stages.
void run_poll(struct run *run);
// Text for the record: the fingerprint, the device and so on.
void run_set_detail(struct run *run, const char *name, const char *text);
// The fullest of all that are offered is the run's bottleneck.
PRINTF_LIKE(3) void run_offer_bottleneck(struct run *run, double share, const char *format, ...);

// For the ranks that follow the lead.
void run_enter_phase(struct run *run, int phase);

// For workloads. Phases are the lead's to begin, and elsewhere this does nothing; `total` counts the `things` that
// run_advance reports.
void run_begin_phase(struct run *run, int phase, uint64_t total, const char *things);
void run_advance(struct run *run, uint64_t things);
// Runs the task after a pause that is no stall.
void run_rest(struct run *run, struct task *task, double duration_s);
void run_set_metric(struct run *run, const char *name, double value);
// <stem>_p50_s and its kin. The record keeps the samples too, as <stem>_s.
void run_set_latencies(struct run *run, const char *stem, struct samples *samples_s);
// Printed, and kept with the run.
PRINTF_LIKE(2) void run_warn(struct run *run, const char *format, ...);
PRINTF_LIKE(2) void run_note(struct run *run, const char *format, ...);
// Ends the run. A failure in `report` still counts.
void run_finish(struct run *run);
PRINTF_LIKE(2) void run_fail(struct run *run, const char *format, ...);

static inline int64_t run_now_ns(struct run *run)
{
    return scheduler_now_ns(&run->env->thread_context->scheduler);
}

// Whether the peer belongs to this process.
static inline bool run_is_local(const struct run *run, uint32_t peer)
{
    return run_env_rank_of(run->env, run->scenario, peer) == run->env->rank;
}

static inline bool run_is_lead(const struct run *run)
{
    return run->env->rank == 0;
}

// 0 for nothing over nothing.
static inline double ratio_of(double amount, double whole)
{
    return whole > 0 ? amount / whole : 0;
}
