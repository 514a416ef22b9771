// One run in a process of its own, so that its peak memory is its own and a crash still leaves a record.
#pragma once

#include "scenarios/runner/run.h"

#include <sys/types.h>

struct child {
    pid_t process; // 0 once it has ended
    int output;
    struct buffer received;
};

// Set by SIGINT, SIGTERM and SIGHUP once child_catch_signals has been called; children inherit that.
extern volatile sig_atomic_t caught_signal;
void child_catch_signals(void);

bool child_start(struct child *child, const struct run_backend *backend, const struct scenario *scenario,
                 const struct run_env_options *run_env_options, const struct run_options *run_options,
                 struct error *error);
// Call it when `output` is readable. Gives the run's outcome once the process has ended, and NULL until then.
json_t *child_read(struct child *child);
