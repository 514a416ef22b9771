// Executes one run of a scenario in a run environment (run_env.h), and keeps its peers, phases, faults and metrics.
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
    double trace_bytes;                   // the most that the trace may take; may be infinite
    bool progress_bar;
    bool quiet;                               // record warnings without printing them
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
    void *state; // the workload's own state
    struct run_peer *peers;
    uint32_t living; // peers that have started and not yet stopped
    struct fault_engine *faults;
    struct ledger *ledger;
    struct trace *trace;
    struct progress progress;
    struct series series; // progress over time in the current phase

    int phase;
    int64_t phase_started_ns, wall_started_ns;
    struct task watchdog;
    int64_t advanced_ns; // when work last finished, or the end of a deliberate pause
    struct ranks ranks;

    bool finished; // this process starts no more work
    bool over;     // it is finished and has nothing left to wait for
    bool destroying;
    enum run_status status;
    json_t *metrics, *details, *samples, *rates;
    struct buffer notes;
};

// Runs the scenario to its end. Returns the result that `--json` prints, plus the other data that the database stores.
json_t *run_execute(struct run *run, const struct scenario *scenario, struct run_env *env,
                    const struct run_options *options);
// Stops the peers, closes the run environment and frees everything. A process that is about to exit may skip it.
void run_destroy(struct run *run);

// The run environment calls this regularly, to report progress and to check for an interrupt.
void run_poll(struct run *run);
// Records a text with the run, such as the fingerprint or the device.
void run_set_detail(struct run *run, const char *name, const char *text);
// Proposes a resource that was full for that share of the time. The highest share becomes the run's bottleneck.
PRINTF_LIKE(3) void run_offer_bottleneck(struct run *run, double share, const char *format, ...);

// Switches this process to the phase. Other ranks call it when rank 0 tells them to.
void run_enter_phase(struct run *run, int phase);

// For workloads. Only rank 0 begins phases; on other ranks this does nothing. `total` is how many items run_advance
// will report in the phase, and `items` is their name.
void run_begin_phase(struct run *run, int phase, uint64_t total, const char *items);
void run_advance(struct run *run, uint64_t items);
// The time from now on that a deliberate wait may take does not count toward stall_timeout.
void run_allow_pause(struct run *run, double duration_s);
// Runs the task after a deliberate pause, which does not count toward stall_timeout.
void run_after_pause(struct run *run, struct task *task, double duration_s);
void run_set_metric(struct run *run, const char *name, double value);
// Sets <stem>_p50_s, <stem>_p99_s and <stem>_max_s. The samples are recorded too, as <stem>_s.
void run_set_latencies(struct run *run, const char *stem, struct samples *samples_s);
// These print a line and record it with the run.
PRINTF_LIKE(2) void run_warn(struct run *run, const char *format, ...);
PRINTF_LIKE(2) void run_note(struct run *run, const char *format, ...);
// Ends the run. The workload's `report` can still fail it.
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

static inline bool run_is_rank_zero(const struct run *run)
{
    return run->env->rank == 0;
}
