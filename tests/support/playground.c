#include "tests/support/playground.h"

#include "tests/support/vectors.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct playground playground;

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

void playground_wake(void)
{
    playground.run.over = true;
}

static void on_alarm(struct task *task)
{
    (void)task;
    playground.alarm_rang = true;
    playground_wake();
}

void playground_open(const struct run_backend *backend, unsigned peer_count, const char *tables, const char *security)
{
    playground = (struct playground){.alarm.run = on_alarm};
    load(&playground.scenario,
         arena_print(&test_arena, "workload = 'dht'\nparams.num_peers = %u\n%s", peer_count, tables));
    if (backend == &REAL_BACKEND && playground.scenario.io_threads == UNSET_COUNT)
        playground.scenario.io_threads = 4; // however many cores this machine has
    playground.env = open_env(backend, &playground.scenario, security);
    playground.run =
        (struct run){.scenario = &playground.scenario, .env = playground.env, .finished = true, .options.quiet = true};
}

struct world *playground_start(unsigned peer)
{
    struct error error;
    playground.peers[peer] = playground.env->ops->start(playground.env, peer, true, &error);
    cr_assert(playground.peers[peer], "%s", error.message);
    return playground.peers[peer];
}

const struct peer_id *playground_meet(unsigned peer, unsigned other)
{
    struct peer_id *id = ARENA_ARRAY(&test_arena, struct peer_id, 1);
    *id = playground.env->ops->introduce(playground.env, peer, other);
    return id;
}

bool playground_run(double limit_s)
{
    struct scheduler *scheduler = &playground.env->thread_context->scheduler;
    playground.run.over = playground.alarm_rang = false;
    scheduler_after(scheduler, &playground.alarm, to_ns(limit_s));
    playground.env->ops->perform(playground.env, &playground.run);
    scheduler_cancel(scheduler, &playground.alarm);
    return !playground.alarm_rang;
}

double playground_now_s(void)
{
    return to_seconds(scheduler_now_ns(&playground.env->thread_context->scheduler));
}

void playground_pass(double duration_s)
{
    double end_s = playground_now_s() + duration_s;
    while (playground_run(MAX(end_s - playground_now_s(), 0)))
        continue;
}

static void on_stopped(void *context)
{
    *(struct world **)context = NULL;
    playground_wake();
}

void playground_stop(unsigned peer)
{
    playground.env->ops->stop(playground.env, peer, on_stopped, &playground.peers[peer]);
    AWAIT(!playground.peers[peer]);
}

static void stop_all(void)
{
    for (unsigned peer = 0; peer < PLAYGROUND_MAX_PEERS; peer++)
        if (playground.peers[peer])
            playground.env->ops->stop(playground.env, peer, on_stopped, &playground.peers[peer]);
    for (unsigned peer = 0; peer < PLAYGROUND_MAX_PEERS; peer++)
        AWAIT(!playground.peers[peer]);
}

void playground_close(void)
{
    stop_all();
    playground.env->ops->close(playground.env);
    buffer_free(&playground.run.notes);
    scenario_free(&playground.scenario);
    playground = (struct playground){0};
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
    outcome = run_perform(&run, &scenario, open_env(backend, &scenario, NULL), &(struct run_options){.quiet = true});
    run_dismantle(&run);
    scenario_free(&scenario);
    free(text);
    return outcome;
}
