// The test runner for ThreadSanitizer builds. It runs each test whose "suite/name" matches a pattern in a process of
// its own, several at a time.
#include "base/machine.h"
#include "tests/races/criterion/criterion.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define TIMEOUT_S 300
#define EXIT_SKIPPED 77

static struct plain_test *tests, *current_suite, *current;
static bool has_failed;

void plain_register(struct plain_test *test)
{
    test->next = tests;
    tests = test;
}

void plain_fail(const char *file, int line, const char *condition, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: %s:", file, line, condition);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    has_failed = true;
}

_Noreturn void plain_end(bool is_skipped)
{
    static bool is_ending;
    if (!is_ending) {
        is_ending = true;
        if (current->fini)
            current->fini();
        if (current_suite && current_suite->fini)
            current_suite->fini();
    }
    exit(has_failed ? EXIT_FAILURE : is_skipped ? EXIT_SKIPPED : EXIT_SUCCESS);
}

static _Noreturn void run_test(struct plain_test *test)
{
    alarm(TIMEOUT_S);
    current = test;
    for (struct plain_test *suite = tests; suite; suite = suite->next)
        current_suite = !suite->name && strcmp(suite->suite, test->suite) == 0 ? suite : current_suite;
    if (current_suite && current_suite->init)
        current_suite->init();
    if (test->init)
        test->init();
    test->body();
    plain_end(false);
}

// Runs in a process between the runner and the test, so that the result is printed however the test ends.
static _Noreturn void supervise(struct plain_test *test, const char *name)
{
    int status = -1;
    int64_t started_ns = machine_monotonic_ns();
    if (fork() == 0)
        run_test(test);
    wait(&status);
    bool is_skipped = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED;
    printf("[%s] %s (%.1f s)\n",
           is_skipped ? "SKIP"
           : status   ? "FAIL"
                      : "PASS",
           name, (double)(machine_monotonic_ns() - started_ns) / 1e9);
    exit(status && !is_skipped);
}

int main(int count, char **arguments)
{
    unsigned started = 0, failed = 0;
    int status = 0;
    for (struct plain_test *test = tests; test; test = test->next) {
        char name[256];
        snprintf(name, sizeof name, "%s/%s", test->suite, test->name ? test->name : "");
        if (!test->name || (count > 1 && fnmatch(arguments[1], name, FNM_EXTMATCH) != 0))
            continue;
        if (started++ >= machine_cores())
            failed += wait(&status) < 0 || status != 0;
        if (fork() == 0)
            supervise(test, name);
    }
    while (wait(&status) > 0)
        failed += status != 0;
    printf("%u of %u tests failed\n", failed, started);
    return failed || !started;
}
