#include "base/machine.h"

#include "base/cgroup.h"
#include "base/memory.h"
#include "base/units.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

// This is eight times the most processors that Linux can be built for.
#define PROCESSORS_MAX 65536

static int64_t read_clock_ns(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * NS_PER_S + time.tv_nsec;
}

int64_t machine_monotonic_ns(void)
{
    return read_clock_ns(CLOCK_MONOTONIC);
}

int64_t machine_thread_time_ns(void)
{
    return read_clock_ns(CLOCK_THREAD_CPUTIME_ID);
}

double machine_unix_time_s(void)
{
    return to_seconds(read_clock_ns(CLOCK_REALTIME));
}

static uint64_t allowed_processors(void)
{
    // The kernel refuses a mask with fewer bits than it has processors, and one cpu_set_t has only 1,024.
    cpu_set_t allowed[PROCESSORS_MAX / CPU_SETSIZE];
    return sched_getaffinity(0, sizeof allowed, allowed) == 0 ? (uint64_t)CPU_COUNT_S(sizeof allowed, allowed)
                                                              : (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
}

unsigned machine_cores(void)
{
    uint64_t cores = allowed_processors(), quota = cgroup_cores("");
    return (unsigned)MAX(MIN(cores, quota), 1);
}

bool machine_is_bound_to_one_core(void)
{
    struct buffer smt = {0};
    struct error ignored;
    bool has_smt =
        buffer_read_file(&smt, "/sys/devices/system/cpu/smt/active", KIB, &ignored) && *buffer_text(&smt) == '1';
    buffer_free(&smt);
    uint64_t allowed = allowed_processors();
    return allowed <= (has_smt ? 2 : 1) && allowed < (uint64_t)sysconf(_SC_NPROCESSORS_ONLN);
}

static size_t installed_memory_bytes(void)
{
    return (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
}

size_t machine_memory_bytes(void)
{
    size_t installed = installed_memory_bytes(), limit = cgroup_memory("").limit_bytes;
    return MIN(installed, limit);
}

// Returns the number after `key` in a file of /proc, or 0 if there is none.
static uint64_t read_entry(const char *path, const char *key)
{
    struct buffer text = {0};
    struct error ignored;
    buffer_read_file(&text, path, 16 * KIB, &ignored);
    const char *line = strstr(buffer_text(&text), key);
    uint64_t value = line ? strtoull(line + strlen(key), NULL, 10) : 0;
    buffer_free(&text);
    return value;
}

size_t machine_free_memory_bytes(void)
{
    size_t available = read_entry("/proc/meminfo", "MemAvailable:") * KIB, left = cgroup_memory("").free_bytes;
    available = available ? available : installed_memory_bytes();
    return MIN(available, left);
}

size_t machine_peak_rss_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (size_t)usage.ru_maxrss * KIB;
}

size_t machine_raise_descriptor_limit(void)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    return setrlimit(RLIMIT_NOFILE, &raised) == 0 ? raised.rlim_cur : limit.rlim_cur;
}

void machine_describe_processor(struct buffer *text)
{
    struct buffer info = {0};
    struct error ignored;
    buffer_read_file(&info, "/proc/cpuinfo", 4 * KIB, &ignored); // the first processor is enough
    const char *line = strstr(buffer_text(&info), "model name");
    const char *name = line ? strstr(line, ": ") : NULL;
    name = name ? name + 2 : "unknown processor";
    unsigned cores = machine_cores();
    buffer_print(text, "%.*s, %u core%s", (int)strcspn(name, "\n"), name, cores, cores == 1 ? "" : "s");
    buffer_free(&info);
}

void machine_describe(struct buffer *text)
{
    struct utsname system = {0};
    uname(&system);
    buffer_print(text, "%s: ", system.nodename);
    machine_describe_processor(text);
    buffer_print(text, ", %s, %s %s %s", unit_format(UNIT_BYTES, (double)machine_memory_bytes()).text, system.sysname,
                 system.release, system.machine);
}

bool machine_check_memory(const char *what, double needed_bytes, const char *advice, struct error *error)
{
    double available_bytes = (double)machine_memory_bytes();
    return needed_bytes <= available_bytes ||
           FAIL(error, "%s need about %s of memory, and this machine has %s; %s", what,
                unit_format(UNIT_BYTES, needed_bytes).text, unit_format(UNIT_BYTES, available_bytes).text, advice);
}
