// One scenario under all checkers, in a process of its own, so that a crash or an endless loop is a finding too.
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

// As scenario_load, and it knows the trials. `text` may be NULL, to read the file.
bool attempt_load(struct scenario *scenario, const char *path, const char *text, struct error *error);
// Whether this build can count what is allocated.
bool attempt_finds_leaks(void);

// The scenario may be freed at once. It gets `limit_s` of CPU time, or with 0 any.
void attempt_start(struct attempt *attempt, const struct scenario *scenario, unsigned limit_s);
// Call it when `output` is readable. True once the process has ended.
bool attempt_read(struct attempt *attempt, struct verdict *verdict);
// Both, until it has ended.
void attempt_make(const struct scenario *scenario, unsigned limit_s, struct verdict *verdict);
void attempt_abandon(struct attempt *attempt);
