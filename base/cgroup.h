// The limits that Linux's control groups (cgroups), of version 1 or 2, put on this process.
#pragma once

#include <stdint.h>

// Each field is the tightest among the process's own group and all its ancestors that it can see, or UINT64_MAX.
struct cgroup_memory {
    uint64_t limit_bytes;
    uint64_t free_bytes; // a group's limit, less what its processes hold that the kernel cannot drop
};

// `root` is put before every path, /proc/self included. Pass "" for the running system.
struct cgroup_memory cgroup_memory(const char *root);
// Returns the tightest quota of processor time, rounded up to whole cores, or UINT64_MAX.
uint64_t cgroup_cores(const char *root);
