// Runs one scenario under all invariant checks. It uses a child process, so that a crash or an endless loop is reported
// as a violation too.
#pragma once

#include "net/marks.h"
#include "scenarios/loader/scenario.h"
#include "sim/explore/invariants.h"

#include <sys/types.h>

struct verdict {
    struct violation violation;
    bool gave_up; // the workload ended early, for a reason that the faults justify
    uint32_t marks[MARK_COUNT];
};

struct checked_run {
    pid_t process; // 0 when none runs
    int output;
    struct buffer received;
};

// Like scenario_load, but also accepts the trial workloads. If `text` is NULL, it reads the file.
bool checked_run_load(struct scenario *scenario, const char *path, const char *text, struct error *error);
// Whether this build can count allocated bytes, which the leak check needs.
bool checked_run_finds_leaks(void);

// The caller may free the scenario at once. The run may use `limit_s` of CPU time; 0 means no limit.
void checked_run_start(struct checked_run *checked_run, const struct scenario *scenario, unsigned limit_s);
// Call it when `output` is readable. Returns true, with the verdict, once the process has ended.
bool checked_run_read(struct checked_run *checked_run, struct verdict *verdict);
// Starts the run and waits for its verdict.
void checked_run_execute(const struct scenario *scenario, unsigned limit_s, struct verdict *verdict);
void checked_run_abandon(struct checked_run *checked_run);
