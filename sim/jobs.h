// A host's cores and devices. A job waits for a free one, takes the time that its profile gives, and runs at the end.
#pragma once

#include "sim/model.h"

struct run;

// The parts of a `struct world_backend`.
void jobs_submit(struct job_operation *job);
bool jobs_withdraw(struct job_operation *job);

void jobs_start_measuring(struct host *host);
void jobs_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns);
