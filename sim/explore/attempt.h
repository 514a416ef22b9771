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

struct attempt {
    pid_t process; // 0 when none runs
    int output;
    struct buffer received;
};

// Like scenario_load, but also accepts the trial workloads. If `text` is NULL, it reads the file.
bool attempt_load(struct scenario *scenario, const char *path, const char *text, struct error *error);
// Whether this build can count allocated bytes, which the leak check needs.
bool attempt_finds_leaks(void);

// The caller may free the scenario at once. The run may use `limit_s` of CPU time; 0 means no limit.
void attempt_start(struct attempt *attempt, const struct scenario *scenario, unsigned limit_s);
// Call it when `output` is readable. Returns true, with the verdict, once the process has ended.
bool attempt_read(struct attempt *attempt, struct verdict *verdict);
// Starts the run and waits for its verdict.
void attempt_make(const struct scenario *scenario, unsigned limit_s, struct verdict *verdict);
void attempt_abandon(struct attempt *attempt);
