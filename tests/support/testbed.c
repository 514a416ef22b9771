#include "tests/support/testbed.h"

#include "tests/support/vectors.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct testbed testbed;

// NOLINTNEXTLINE(bugprone-reserved-identifier): the sanitizer's own name
__attribute__((weak)) int __lsan_do_recoverable_leak_check(void);

void expect_no_leaks(void)
{
    if (__lsan_do_recoverable_leak_check)
        cr_expect_eq(__lsan_do_recoverable_leak_check(), 0, "memory has leaked");
}

static void load(struct scenario *scenario, const char *text)
{
    struct error error;
    cr_assert(scenario_load(scenario, &(struct scenario_source){.path = "test.toml", .text = text}, &error), "%s",
              error.message);
}

static struct run_env *open_env(const struct run_backend *backend, const struct scenario *scenario,
                                const char *security)
{
    struct error error;
    struct run_env *env = backend->open(scenario, &(struct run_env_options){.security = security}, &error);
    cr_assert(env, "%s", error.message);
    return env;
}

void testbed_wake(void)
{
    testbed.run.over = true;
}

static void on_alarm(struct task *task)
{
    (void)task;
    testbed.alarm_rang = true;
    testbed_wake();
}

void testbed_open(const struct run_backend *backend, unsigned peer_count, const char *tables, const char *security)
{
    testbed = (struct testbed){.alarm.run = on_alarm};
    load(&testbed.scenario,
         arena_print(&test_arena, "workload = 'dht'\nparams.num_peers = %u\n%s", peer_count, tables));
    if (backend == &REAL_BACKEND && testbed.scenario.io_threads == UNSET_COUNT)
        testbed.scenario.io_threads = 4; // however many cores this machine has
    testbed.env = open_env(backend, &testbed.scenario, security);
    testbed.run =
        (struct run){.scenario = &testbed.scenario, .env = testbed.env, .finished = true, .options.quiet = true};
}

struct world *testbed_start(unsigned peer)
{
    struct error error;
    testbed.peers[peer] = testbed.env->ops->start(testbed.env, peer, true, &error);
    cr_assert(testbed.peers[peer], "%s", error.message);
    return testbed.peers[peer];
}

const struct peer_id *testbed_introduce(unsigned peer, unsigned other)
{
    struct peer_id *id = ARENA_ARRAY(&test_arena, struct peer_id, 1);
    *id = testbed.env->ops->introduce(testbed.env, peer, other);
    return id;
}

bool testbed_run(double limit_s)
{
    struct scheduler *scheduler = &testbed.env->thread_context->scheduler;
    testbed.run.over = testbed.alarm_rang = false;
    scheduler_after(scheduler, &testbed.alarm, to_ns(limit_s));
    testbed.env->ops->run_loop(testbed.env, &testbed.run);
    scheduler_cancel(scheduler, &testbed.alarm);
    return !testbed.alarm_rang;
}

double testbed_now_s(void)
{
    return to_seconds(scheduler_now_ns(&testbed.env->thread_context->scheduler));
}

void testbed_run_for(double duration_s)
{
    double end_s = testbed_now_s() + duration_s;
    while (testbed_run(MAX(end_s - testbed_now_s(), 0)))
        continue;
}

static void on_stopped(void *context)
{
    *(struct world **)context = NULL;
    testbed_wake();
}

void testbed_stop(unsigned peer)
{
    testbed.env->ops->stop(testbed.env, peer, on_stopped, &testbed.peers[peer]);
    AWAIT(!testbed.peers[peer]);
}

static void stop_all(void)
{
    for (unsigned peer = 0; peer < TESTBED_MAX_PEERS; peer++)
        if (testbed.peers[peer])
            testbed.env->ops->stop(testbed.env, peer, on_stopped, &testbed.peers[peer]);
    for (unsigned peer = 0; peer < TESTBED_MAX_PEERS; peer++)
        AWAIT(!testbed.peers[peer]);
}

void testbed_close(void)
{
    stop_all();
    testbed.env->ops->close(testbed.env);
    buffer_free(&testbed.run.notes);
    scenario_free(&testbed.scenario);
    testbed = (struct testbed){0};
    expect_no_leaks();
}

const json_t *run_scenario(const struct run_backend *backend, const char *format, ...)
{
    static json_t *outcome;
    char *text;
    va_list arguments;
    va_start(arguments, format);
    cr_assert_geq(vasprintf(&text, format, arguments), 0);
    va_end(arguments);
    struct scenario scenario;
    struct run run;
    load(&scenario, text);
    json_decref(outcome);
    outcome = run_execute(&run, &scenario, open_env(backend, &scenario, NULL), &(struct run_options){.quiet = true});
    run_destroy(&run);
    scenario_free(&scenario);
    free(text);
    return outcome;
}
