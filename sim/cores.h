// Work that competes for a processor. Where all peers run on one machine, its I/O threads and jobs share its cores, as
// flows of the solver.
#pragma once

#include "sim/model.h"

// Work that takes as many cores as it has threads, or its share of them if they are short.
struct core_work {
    struct flow flow;
    struct task *completion;
    struct simulation *simulation;
    struct list link;
    double undone, rate; // in bytes of I/O that would take as long
    int64_t settled_ns;
};

// Lets the hosts share the I/O threads and the job threads of the processes that `real` would have.
void cores_colocate(struct simulation *simulation, bool first_peer_apart);
// `completion` runs after `alone_s` if nothing else wants the cores.
void cores_begin_work(struct simulation *simulation, struct core_work *work, uint64_t threads, double alone_s,
                      struct task *completion);
void cores_end_work(struct core_work *work);
// Takes a turn at the host's first I/O thread, and gives the time at which it ends. If bulk data has filled the I/O
// threads, or work the cores, they lose as much.
int64_t io_thread_work(struct host *host, double duration_s, int64_t from_ns);
