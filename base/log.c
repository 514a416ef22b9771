#include "base/log.h"

#include "base/command_name.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

__attribute__((format(printf, 2, 0))) static void write_line(const char *prefix, const char *format, va_list arguments)
{
    char message[2048], line[sizeof message];
    vsnprintf(message, sizeof message, format, arguments);
    command_name_expand(line, sizeof line, message);
    // Each line is one write, so that lines of parallel runs stay whole. On a terminal it first wipes a progress bar.
    fprintf(stderr, "%s%s%s\n", isatty(STDERR_FILENO) ? "\r\033[K" : "", prefix, line);
}

#define DEFINE_LOG(name, prefix)                                                                                       \
    void name(const char *format, ...)                                                                                 \
    {                                                                                                                  \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        write_line(prefix, format, arguments);                                                                         \
        va_end(arguments);                                                                                             \
    }

DEFINE_LOG(log_info, "")
DEFINE_LOG(log_warning, "warning: ")
DEFINE_LOG(log_error, "error: ")

int log_exit(int exit_status, const struct error *error)
{
    log_error("%s", error->message);
    return exit_status;
}
