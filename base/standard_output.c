#include "base/standard_output.h"

#include "base/files.h"
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool has_failed;

static void report_failure(void)
{
    if (!has_failed)
        log_error("cannot write to standard output: %s", strerror(errno));
    has_failed = true;
}

static ssize_t write_or_report(void *cookie, const char *bytes, size_t size)
{
    (void)cookie;
    if (write_fully(STDOUT_FILENO, span_of(bytes, size)))
        return (ssize_t)size;
    report_failure();
    return 0;
}

void standard_output_watch(void)
{
    // The number of a closed stream would go to the next file or socket, and the output with it. Writes to this
    // placeholder fail.
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            break;
    // A limit on the size of files then gives an error that names the file, and no core dump.
    signal(SIGXFSZ, SIG_IGN);
    // The ordinary stream remembers that a write has failed, but not why.
    FILE *watched = fopencookie(NULL, "w", (cookie_io_functions_t){.write = write_or_report});
    if (!watched)
        return;
    setvbuf(watched, NULL, isatty(STDOUT_FILENO) ? _IOLBF : _IOFBF, BUFSIZ);
    stdout = watched;
}

int standard_output_finish(int status)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        report_failure();
    // A network file system may report a failed write only when the file is closed.
    int copy = dup(STDOUT_FILENO);
    if (copy >= 0 && close(copy) != 0)
        report_failure();
    return has_failed && status == EXIT_DONE ? EXIT_FAILED : status;
}
