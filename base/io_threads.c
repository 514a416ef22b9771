#include "base/io_threads.h"

#include "base/machine.h"
#include "base/memory.h"
#include "base/text.h"
#include "base/units.h"

#include <inttypes.h>

unsigned io_threads_for_cores(uint64_t cores)
{
    return (unsigned)MAX(MIN(cores, IO_THREADS_AUTO_MAX), 1);
}

unsigned io_threads_resolve(unsigned wanted)
{
    return wanted == IO_THREADS_AUTO ? io_threads_for_cores(machine_cores()) : wanted;
}

unsigned io_threads_resolve_within(unsigned wanted, uint64_t bound)
{
    unsigned count = io_threads_resolve(wanted);
    return (unsigned)MIN(count, bound);
}

bool io_threads_parse(const char *text, uint64_t *wanted, struct error *error)
{
    double count = IO_THREADS_AUTO;
    if (text_choice_index("auto", text) < 0 &&
        !(unit_parse(UNIT_COUNT, text, &count, error) && count >= 1 && count <= IO_THREADS_MAX))
        return FAIL(error, "\"%s\" is neither auto nor a whole number from 1 to %d", text, IO_THREADS_MAX);
    *wanted = (uint64_t)count;
    return true;
}

bool io_threads_check(uint64_t wanted, struct error *error)
{
    return wanted <= IO_THREADS_MAX ||
           FAIL(error, "io_threads must be auto or from 1 to %d, and is %" PRIu64, IO_THREADS_MAX, wanted);
}
