// How many threads a process does its I/O on. Real runs and the simulator's profiles follow the same rule.
#pragma once

#include "base/error.h"

#include <stdint.h>

#define IO_THREADS_AUTO 0
#define IO_THREADS_AUTO_MAX 16
#define IO_THREADS_MAX 256

// Returns the number of threads that `auto` chooses for that many cores.
unsigned io_threads_for_cores(uint64_t cores);
// Returns `wanted`, or for IO_THREADS_AUTO the count that suits the cores that this process may use.
unsigned io_threads_resolve(unsigned wanted);
// Returns the lesser of the resolved count and `bound`, such as a server's num_handlers.
unsigned io_threads_resolve_within(unsigned wanted, uint64_t bound);
// Reads "auto" as IO_THREADS_AUTO, or a count from 1 to IO_THREADS_MAX.
bool io_threads_parse(const char *text, uint64_t *wanted, struct error *error);
// Accepts IO_THREADS_AUTO, and 1 to IO_THREADS_MAX.
bool io_threads_check(uint64_t wanted, struct error *error);
