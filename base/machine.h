// The clocks, cores and memory of the computer that this process runs on. Protocol code must use net/world.h instead.
#pragma once

#include "base/buffer.h"

int64_t machine_monotonic_ns(void);
// The processor time of the calling thread.
int64_t machine_thread_time_ns(void);
double machine_unix_time_s(void);
// The cores that this process may use, within its affinity mask and the quotas of its cgroup and those above.
unsigned machine_cores(void);
// Whether its affinity mask has one core, with that core's hardware threads, of a machine that has more.
bool machine_is_bound_to_one_core(void);
// The memory that this process may use, within the limits of its cgroup and those above.
size_t machine_memory_bytes(void);
// Fails, with both figures, if `what` needs more than that.
bool machine_check_memory(const char *what, double needed_bytes, const char *advice, struct error *error);
// How much memory this process could allocate now, without swapping.
size_t machine_free_memory_bytes(void);
size_t machine_peak_rss_bytes(void);
// Raises the limit on open descriptors as far as is allowed, and returns the new limit.
size_t machine_raise_descriptor_limit(void);
void machine_describe_processor(struct buffer *text);
// Appends the host name, processor, cores, memory and kernel, on one line.
void machine_describe(struct buffer *text);
