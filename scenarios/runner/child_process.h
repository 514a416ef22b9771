// Executes one run in a child process, so that its peak memory is measured alone and a crash can still be recorded.
#pragma once

#include "scenarios/runner/run.h"

#include <sys/types.h>

struct child {
    pid_t process; // 0 once it has ended
    int output;
    struct buffer received;
};

// After child_catch_signals, SIGINT, SIGTERM and SIGHUP store their number here. Child processes inherit the handlers.
extern volatile sig_atomic_t caught_signal;
void child_catch_signals(void);

bool child_start(struct child *child, const struct run_backend *backend, const struct scenario *scenario,
                 const struct run_env_options *run_env_options, const struct run_options *run_options,
                 struct error *error);
// Call it when `output` is readable. Returns the run's outcome once the process has ended, and NULL until then.
json_t *child_read(struct child *child);
