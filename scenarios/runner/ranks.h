// A run whose peers are spread over several processes, its ranks. Rank 0 is the lead: it begins the phases, strikes the
// faults and reports the run. A note from one rank arrives after every note that its sender had heard or sent before.
#pragma once

#include "base/samples.h"
#include "base/scheduler.h"

#include <jansson.h>

struct run;

// For workloads. Each takes the note and hands it to `hear`: in this process before it returns, elsewhere later.
void run_tell_lead(struct run *run, json_t *note);
void run_tell_host_of(struct run *run, uint32_t peer, json_t *note);
void run_tell_all(struct run *run, json_t *note);
// To the other half of a workload whose first peer is apart. It arrives later also where there is one process.
void run_tell(struct run *run, json_t *note);

// False unless the note has a peer's number under that key.
bool note_peer(const struct run *run, const json_t *note, const char *key, uint32_t *peer);

// For a workload's `pool`, which names the same figures in the same order in every process. The lead's then grow by
// those of the others.
struct pool_of_figures;
void pool_count(struct pool_of_figures *pool, uint64_t *count);
void pool_sum(struct pool_of_figures *pool, double *sum);
void pool_max(struct pool_of_figures *pool, double *most);
void pool_samples(struct pool_of_figures *pool, struct samples *samples);

// For stages.
void run_hear(struct run *run, uint32_t from_rank, const json_t *note);
// That process has gone. `cause` names it.
void run_lose_rank(struct run *run, uint32_t rank, const char *cause);

// For the runner.
struct ranks {
    struct task delivery, deadline;
    json_t *inbox;   // of run_tell, in one process
    json_t *figures; // the lead's, by rank: null until that one has handed in its own or is lost
    uint64_t told_things;
    int64_t told_advanced_ns;
};

void ranks_init(struct run *run);
// Takes the note.
void ranks_send(struct run *run, uint32_t rank, json_t *note);
// Lets the lead know how far this process has come.
void ranks_tell_progress(struct run *run);
// This process has finished. Once it has the figures that it needs, the workload reports and the run is over.
void ranks_conclude(struct run *run);
void ranks_free(struct run *run);
