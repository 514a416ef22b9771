// The model of CPU contention on I/O threads and cores. When the peers are colocated on one machine, all I/O threads
// and jobs share its cores, as flows in the max-min solver.
#pragma once

#include "sim/simulation.h"

// Work that uses one core for each of its threads, or its fair share when there are too few cores.
struct core_work {
    struct flow flow;
    struct task *completion;
    struct simulation *simulation;
    struct list link;
    double undone, rate; // measured in the bytes of I/O that would take equally long
    int64_t settled_ns;
};

// Makes the hosts share I/O threads and job threads, grouped into the processes that `real` would use.
void cores_colocate(struct simulation *simulation, bool isolates_first_peer);
// `completion` runs after `alone_s`, or later if other work competes for the cores.
void cores_begin_work(struct simulation *simulation, struct core_work *work, uint64_t threads, double alone_s,
                      struct task *completion);
void cores_end_work(struct core_work *work);
// Queues work on the host's first I/O thread, and returns the time at which it ends. If bulk data saturates the I/O
// threads, or other work saturates the cores, that load is delayed by the same amount.
int64_t io_thread_work(struct host *host, double duration_s, int64_t from_ns);
