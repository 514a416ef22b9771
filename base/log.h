// Logging for people, on standard error. Only the programs and the workloads print; protocol code reports to its
// caller.
#pragma once

#include "base/error.h"

// Exit statuses, the same in every program.
enum {
    EXIT_DONE = 0,
    EXIT_FAILED = 1,
    EXIT_BAD_INPUT = 2,
};

PRINTF_LIKE(1) void log_info(const char *format, ...);
PRINTF_LIKE(1) void log_warning(const char *format, ...);
PRINTF_LIKE(1) void log_error(const char *format, ...);

// Prints the error and returns `exit_status`.
int log_exit(int exit_status, const struct error *error);
