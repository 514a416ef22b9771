// Simulates compute jobs on a host's cores and devices. A job queues for a free one, takes the time that the host's
// profile gives, and actually executes when that time is over.
#pragma once

#include "sim/simulation.h"

struct run;

// These implement functions of `struct world_backend`.
void jobs_submit(struct job_operation *job);
bool jobs_withdraw(struct job_operation *job);

void jobs_start_measuring(struct host *host);
void jobs_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns);
