#include "base/io_threads.h"

#include "base/machine.h"
#include "base/memory.h"

#include <inttypes.h>

unsigned io_threads_for_cores(uint64_t cores)
{
    return (unsigned)MAX(MIN(cores, IO_THREADS_AUTO_MAX), 1);
}

unsigned io_threads_resolve(unsigned wanted)
{
    return wanted == IO_THREADS_AUTO ? io_threads_for_cores(machine_cores()) : wanted;
}

bool io_threads_check(uint64_t wanted, struct error *error)
{
    return wanted <= IO_THREADS_MAX ||
           FAIL(error, "io_threads must be auto or from 1 to %d, and is %" PRIu64, IO_THREADS_MAX, wanted);
}
