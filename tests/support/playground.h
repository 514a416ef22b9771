// Peers of either world, for a test to drive by hand. Criterion gives each test a process, so there is just one.
#pragma once

#include "cli/real/run/backend.h"
#include "scenarios/runner/run.h"
#include "sim/backend.h"

#include <criterion/criterion.h>

#define PLAYGROUND_MAX_PEERS 128

extern struct playground {
    struct scenario scenario;
    struct run_env *env;
    struct run run;
    struct world *peers[PLAYGROUND_MAX_PEERS]; // NULL unless up
    struct task alarm;
    bool alarm_rang;
} playground;

// `tables` are those of a scenario, such as [network]. No peer runs yet.
void playground_open(const struct run_backend *backend, unsigned peer_count, const char *tables, const char *security);
struct world *playground_start(unsigned peer);
// The id of `other`, which `peer` can then dial.
const struct peer_id *playground_meet(unsigned peer, unsigned other);
// Returns once it has stopped.
void playground_stop(unsigned peer);
// Stops the rest, and fails the test if memory has leaked.
void playground_close(void);

// Callbacks call this, so that AWAIT looks at its condition again.
void playground_wake(void);
// Until something wakes it; false if nothing did within that time.
bool playground_run(double limit_s);
void playground_pass(double duration_s);
double playground_now_s(void);

#define AWAIT(condition)                                                                                               \
    while (!(condition))                                                                                               \
    cr_assert(playground_run(playground.env->ops->freeze ? 1e5 : 100), "nothing more happens, and still not %s",       \
              #condition)

// One body, as a test in each world.
#define IN_BOTH_WORLDS(suite, name)                                                                                    \
    static void name(const struct run_backend *backend);                                                               \
    Test(suite##_sim, name)                                                                                            \
    {                                                                                                                  \
        name(&SIM_BACKEND);                                                                                            \
    }                                                                                                                  \
    Test(suite##_real, name)                                                                                           \
    {                                                                                                                  \
        name(&REAL_BACKEND);                                                                                           \
    }                                                                                                                  \
    static void name(const struct run_backend *backend)

// A whole run in this process, taken apart afterwards. The outcome lives until the next one.
PRINTF_LIKE(2) const json_t *run_scenario(const struct run_backend *backend, const char *format, ...);
// Under AddressSanitizer; elsewhere it cannot tell.
void expect_no_leaks(void);
