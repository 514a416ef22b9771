#include "base/thread.h"

#if __has_include(<nccl.h>)

#include "net/real/transports/cuda/nccl_library.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Earlier versions can hang in ncclCommAbort, and have a race when one thread uses two communicators that do not block.
#define OLDEST_MINOR 26
#define LOG_VARIABLE "NCCL_DEBUG_FILE"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct nccl_library functions;
static int log_descriptor = -1;

static bool check_version(struct error *error)
{
    int code = 0;
    functions.ncclGetVersion(&code);
    int per_major = code < 10000 ? 1000 : 10000; // the code got another digit with 2.9
    return code >= NCCL_VERSION(2, OLDEST_MINOR, 0) ||
           FAIL(error,
                "this is NCCL %d.%d.%d, and Apiary needs 2.%d or later to give up on a dead peer without hanging",
                code / per_major, code % per_major / 100, code % 100, OLDEST_MINOR);
}

// The version is checked first, since an old version explains a missing function.
static bool accept_nccl(void *library, struct error *error)
{
    bool is_bound = true;
    LIBRARY_BIND(ncclGetVersion)
    is_bound = is_bound && check_version(error);
    NCCL_FUNCTIONS(LIBRARY_BIND)
    return is_bound;
}

static void copy_log(void)
{
    char text[4096];
    flockfile(stderr);
    for (ssize_t size; (size = read(log_descriptor, text, sizeof text)) > 0;)
        fwrite(text, 1, (size_t)size, stderr);
    funlockfile(stderr);
}

static void *forward_log(void *context)
{
    struct pollfd readable = {log_descriptor, POLLIN};
    while (poll(&readable, 1, -1) < 0 || readable.revents == POLLIN)
        copy_log();
    return context;
}

// NCCL logs to standard output, which is for results, or else to a file that it truncates. It would truncate
// /dev/stderr too where that is a file, so it gets a pipe, which is copied to standard error until the process ends.
static bool redirect_log(struct error *error)
{
    const char *wanted = getenv(LOG_VARIABLE);
    if (log_descriptor >= 0 || (wanted && strcmp(wanted, "/dev/stderr") != 0))
        return true;
    int ends[2];
    pthread_t thread;
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
        return FAIL(error, "cannot create a pipe for NCCL's log: %s", strerror(errno));
    log_descriptor = ends[0];
    if (!thread_try_start(&thread, "apiary-nccl-log", forward_log, NULL, error)) {
        close(ends[0]);
        close(ends[1]);
        log_descriptor = -1;
        return false;
    }
    pthread_detach(thread);
    atexit(copy_log);
    char path[64]; // not /proc/self, which would mean another file in a child
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)getpid(), ends[1]);
    setenv(LOG_VARIABLE, path, true);
    return true;
}

static bool find(struct error *error)
{
    static const char *const FILES[] = {"libnccl.so.2", NULL};
    if (!LIBRARY_IS_EMULATED(NCCL_VARIABLE))
        return library_find(&(struct library_search){"NCCL", NCCL_VARIABLE, FILES, accept_nccl}, &functions.path,
                            error);
    functions.path = accept_nccl(NULL, error) ? "the emulation" : NULL;
    return functions.path != NULL;
}

const struct nccl_library *nccl_load(struct error *error)
{
    pthread_mutex_lock(&lock);
    bool is_loaded = (functions.path || find(error)) && redirect_log(error);
    pthread_mutex_unlock(&lock);
    return is_loaded ? &functions : NULL;
}

#endif
