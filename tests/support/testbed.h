// The testbed: a fixture with peers of either world, which a test drives step by step. It is a global, since Criterion
// gives each test its own process.
#pragma once

#include "cli/real/run/backend.h"
#include "scenarios/runner/run.h"
#include "sim/backend.h"

#include <criterion/criterion.h>

#define TESTBED_MAX_PEERS 128

extern struct testbed {
    struct scenario scenario;
    struct run_env *env;
    struct run run;
    struct world *peers[TESTBED_MAX_PEERS]; // NULL unless that peer is running
    struct task alarm;
    bool alarm_rang;
} testbed;

// `tables` is TOML to add to the scenario, such as a [network] table. No peer runs yet.
void testbed_open(const struct run_backend *backend, unsigned peer_count, const char *tables, const char *security);
struct world *testbed_start(unsigned peer);
// Tells `peer` how to dial `other`, and returns the id of `other`.
const struct peer_id *testbed_introduce(unsigned peer, unsigned other);
// Returns once the peer has stopped.
void testbed_stop(unsigned peer);
// Stops the remaining peers, and fails the test if memory has leaked.
void testbed_close(void);

// Callbacks call this, so that AWAIT looks at its condition again.
void testbed_wake(void);
// Runs the world until a callback wakes the testbed. Returns false if none did within the limit.
bool testbed_run(double limit_s);
void testbed_run_for(double duration_s);
double testbed_now_s(void);

#define AWAIT(condition)                                                                                               \
    while (!(condition))                                                                                               \
    cr_assert(testbed_run(testbed.env->ops->freeze ? 1e5 : 100), "nothing more happens, and still not %s", #condition)

// Defines two tests with one body: suite_sim/name and suite_real/name.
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

// Runs a whole scenario in this process, and frees the run. The returned outcome lives until the next call.
PRINTF_LIKE(2) const json_t *run_scenario(const struct run_backend *backend, const char *format, ...);
// This works only under AddressSanitizer, and does nothing elsewhere.
void expect_no_leaks(void);
