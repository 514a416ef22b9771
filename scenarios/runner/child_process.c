#include "scenarios/runner/child_process.h"

#include "base/files.h"
#include "base/json.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

volatile sig_atomic_t caught_signal;

static void record_signal(int number)
{
    caught_signal = number;
}

void child_catch_signals(void)
{
    static const int NUMBERS[] = {SIGINT, SIGTERM, SIGHUP};
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++) {
        struct sigaction before;
        sigaction(NUMBERS[i], NULL, &before);
        if (NUMBERS[i] != SIGHUP || before.sa_handler != SIG_IGN) // under nohup, SIGHUP stays ignored
            sigaction(NUMBERS[i], &(struct sigaction){.sa_handler = record_signal, .sa_flags = SA_RESTART}, NULL);
    }
    // With these ignored, a failed write returns an error, and the results can still be printed.
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

// The child exits without freeing the run: freeing a million peers is slow, and a running job cannot be cancelled.
static _Noreturn void child_main(int output, const struct run_backend *backend, const struct scenario *scenario,
                                 const struct run_env_options *run_env_options, const struct run_options *run_options)
{
    struct error error;
    struct run run;
    struct run_env *env = backend->open(scenario, run_env_options, &error);
    json_t *outcome = env ? run_execute(&run, scenario, env, run_options)
                          : json_pack("{s:s, s:o}", "status", caught_signal ? "interrupted" : "failed", "error",
                                      json_text(error.message));
    if (!env && run_env_options->launch.rank_count > 1)
        json_object_set_new(outcome, "lost_rank", json_true());
    if (env && env->ops->before_exit)
        env->ops->before_exit(env);
    struct buffer text = {0};
    json_append(&text, outcome);
    _exit(env && env->is_forked && env->rank > 0 ? 0 : !write_fully(output, buffer_span(&text)));
}

bool child_start(struct child *child, const struct run_backend *backend, const struct scenario *scenario,
                 const struct run_env_options *run_env_options, const struct run_options *run_options,
                 struct error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL(error, "cannot make a pipe: %s", strerror(errno));
    fflush(NULL);
    pid_t parent = getpid(), process = fork();
    if (process == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (getppid() != parent)
            _exit(1);
        close(ends[0]);
        child_main(ends[1], backend, scenario, run_env_options, run_options);
    }
    if (process < 0) {
        error_set(error, "cannot start a process: %s", strerror(errno));
        close(ends[0]);
    }
    close(ends[1]);
    *child = (struct child){.process = MAX(process, 0), .output = ends[0]};
    return process > 0;
}

static json_t *describe_death(int status)
{
    struct error cause;
    if (WIFSIGNALED(status))
        error_set(&cause, "the run's process was ended by a signal (%s)%s", strsignal(WTERMSIG(status)),
                  WTERMSIG(status) == SIGKILL && !caught_signal ? "; the machine may have run out of memory" : "");
    else
        error_set(&cause, "the run's process exited with status %d and no result", WEXITSTATUS(status));
    return json_pack("{s:s, s:o}", "status", caught_signal ? "interrupted" : "failed", "error",
                     json_text(cause.message));
}

json_t *child_read(struct child *child)
{
    if (read_some(child->output, &child->received) > 0)
        return NULL;
    int status = 0;
    waitpid(child->process, &status, 0);
    close(child->output);
    json_t *outcome = json_loads(buffer_text(&child->received), 0, NULL);
    buffer_free(&child->received);
    child->process = 0;
    return outcome ? outcome : describe_death(status);
}
