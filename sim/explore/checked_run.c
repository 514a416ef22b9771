#include "sim/explore/checked_run.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "sim/backend.h"
#include "sim/explore/seam_check.h"
#include "sim/explore/trial.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

// One seed in this many runs twice, to check that the run is deterministic.
#define REPEATED_ONE_IN 16
#define CRASH_MESSAGE_BYTES 400

// NOLINTBEGIN(bugprone-reserved-identifier): the names of whichever of these the program is linked with
__attribute__((weak)) int mallctl(const char *name, void *value, size_t *size, void *new_value, size_t new_size);
__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void);
__attribute__((weak)) void __gcov_dump(void);
// NOLINTEND(bugprone-reserved-identifier)

bool checked_run_finds_leaks(void)
{
    return __sanitizer_get_current_allocated_bytes || mallctl;
}

static uint64_t jemalloc_counter(const char *name)
{
    uint64_t value = 0;
    mallctl(name, &value, &(size_t){sizeof value}, NULL, 0);
    return value;
}

// jemalloc's per-thread counters are enough, because the process has only one thread.
static size_t allocated_bytes(void)
{
    block_pool_empty();
    if (__sanitizer_get_current_allocated_bytes)
        return __sanitizer_get_current_allocated_bytes();
    return mallctl ? jemalloc_counter("thread.allocated") - jemalloc_counter("thread.deallocated") : 0;
}

bool checked_run_load(struct scenario *scenario, const char *path, const char *text, struct error *error)
{
    return scenario_load(scenario, &(struct scenario_source){.path = path, .text = text, .more_workloads = TRIALS},
                         error) &&
           SIM_BACKEND.check(scenario, &(struct run_env_options){0}, error);
}

// A benchmark gives up on a peer that faults keep from joining, which is not a bug. The trials retry forever instead.
static bool is_justified(const struct scenario *scenario, const char *error)
{
    return scenario->faults.count > 0 && strstr(error, "cannot join: no initial peer answered");
}

// Returns a hash of the run's fingerprint.
static uint64_t run_once(const struct scenario *scenario, struct verdict *verdict)
{
    struct error error;
    struct run run;
    struct run_env *env = SIM_BACKEND.open(scenario, &(struct run_env_options){0}, &error);
    seam_check_begin();
    json_t *outcome = run_execute(&run, scenario, env, &(struct run_options){.quiet = true});
    const char *failure = json_text_at(outcome, "error");
    uint64_t fingerprint = hash_bytes(0, span_of_text(json_text_at(outcome, "fingerprint")));
    verdict->gave_up = failure && is_justified(scenario, failure);
    if (failure && !verdict->gave_up)
        violate(NULL, strstr(failure, "stalled") ? INVARIANT_RECOVERS : INVARIANT_WORKLOAD_CHECK, "%s", failure);
    json_decref(outcome);
    run_destroy(&run);
    seam_check_end();
    return fingerprint;
}

// Libraries keep what they allocate on first use, so growth counts as a leak only if a second run adds to it.
static void run_and_check(const struct scenario *scenario, struct verdict *verdict)
{
    size_t first_bytes = allocated_bytes();
    uint64_t fingerprint = run_once(scenario, verdict);
    size_t second_bytes = allocated_bytes();
    if (first_violation.invariant || (second_bytes <= first_bytes && scenario->seed % REPEATED_ONE_IN != 0))
        return;
    if (run_once(scenario, verdict) != fingerprint)
        violate(NULL, INVARIANT_DETERMINISTIC, "a second run had other events");
    size_t third_bytes = allocated_bytes();
    if (third_bytes > second_bytes)
        violate(NULL, INVARIANT_NO_LEAK, "%zu bytes are still allocated after all peers have stopped",
                third_bytes - second_bytes);
}

// The child writes its verdict last, after any output from an assertion or a sanitizer.
static _Noreturn void child_main(int output, const struct scenario *scenario, unsigned limit_s)
{
    struct verdict verdict = {0};
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (limit_s)
        setrlimit(RLIMIT_CPU, &(struct rlimit){limit_s, limit_s + 1});
    dup2(output, STDERR_FILENO);
    mark_counts = verdict.marks;
    run_and_check(scenario, &verdict);
    verdict.violation = first_violation;
    bool written = write_fully(output, span_of(&verdict, sizeof verdict));
    if (__gcov_dump)
        __gcov_dump();
    _exit(!written);
}

void checked_run_start(struct checked_run *checked_run, const struct scenario *scenario, unsigned limit_s)
{
    int ends[2];
    dht_id_of_text(""); // initializes OpenSSL once, instead of in every child
    fflush(NULL);
    pid_t process = pipe(ends) == 0 ? fork() : -1;
    if (process < 0) {
        log_error("cannot start a process: %s", strerror(errno));
        exit(EXIT_FAILED);
    }
    if (process == 0)
        child_main(ends[1], scenario, limit_s);
    close(ends[1]);
    *checked_run = (struct checked_run){process, ends[0]};
}

static int await_end(struct checked_run *checked_run)
{
    int status = 0;
    while (waitpid(checked_run->process, &status, 0) < 0 && errno == EINTR)
        continue;
    close(checked_run->output);
    checked_run->process = 0;
    return status;
}

static void describe_death(struct violation *violation, int status, struct buffer *output)
{
    char words[CRASH_MESSAGE_BYTES];
    const char *summary = strstr(buffer_text(output), "SUMMARY: ");
    const char *start = summary ? summary : buffer_text(output);
    text_sanitize(words, sizeof words, span_of(start, strcspn(start, "\n")));
    bool is_endless = WIFSIGNALED(status) && WTERMSIG(status) == SIGXCPU;
    violation->invariant = is_endless ? INVARIANT_COMPLETES_ONCE : INVARIANT_NO_CRASH;
    if (is_endless)
        error_set(&violation->what, "the run does not end");
    else if (WIFSIGNALED(status))
        error_set(&violation->what, "%s%s%s", strsignal(WTERMSIG(status)), *words ? ": " : "", words);
    else
        error_set(&violation->what, "it exited with status %d: %s", WEXITSTATUS(status), words);
}

bool checked_run_read(struct checked_run *checked_run, struct verdict *verdict)
{
    if (read_some(checked_run->output, &checked_run->received) > 0)
        return false;
    int status = await_end(checked_run);
    *verdict = (struct verdict){0};
    if (status == 0 && checked_run->received.size >= sizeof *verdict)
        memcpy(verdict, checked_run->received.data + checked_run->received.size - sizeof *verdict, sizeof *verdict);
    else
        describe_death(&verdict->violation, status, &checked_run->received);
    buffer_free(&checked_run->received);
    return true;
}

void checked_run_execute(const struct scenario *scenario, unsigned limit_s, struct verdict *verdict)
{
    struct checked_run checked_run;
    checked_run_start(&checked_run, scenario, limit_s);
    while (!checked_run_read(&checked_run, verdict))
        continue;
}

void checked_run_abandon(struct checked_run *checked_run)
{
    if (!checked_run->process)
        return;
    kill(checked_run->process, SIGKILL);
    await_end(checked_run);
    buffer_free(&checked_run->received);
}
