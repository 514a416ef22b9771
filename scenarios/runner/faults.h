// Fault injection: schedules a scenario's crashes, restarts, freezes, partitions, slowdowns and churn.
#pragma once

#include "scenarios/loader/scenario.h"

struct fault_engine;
struct run;

// True for crashes, restarts and churn that is not silent. All other faults need the simulator.
bool fault_works_anywhere(const struct fault_spec *spec);

struct fault_engine *faults_create(struct run *run);
// Schedules the phase's faults. Except in the join phase, those that are due at once are injected before this returns.
void faults_begin_phase(struct fault_engine *engine, int phase);
// Whether a temporary fault or a churn trace is still active, so that a run without progress may yet recover.
bool faults_will_revive(const struct fault_engine *engine);
// Whether a partition has been between two peers at any time since then.
bool faults_have_separated(const struct fault_engine *engine, uint32_t peer, uint32_t other, int64_t since_ns);
// Whether a fault of one of these kinds, each a bit, has held that peer at any time since then.
bool faults_have_held(const struct fault_engine *engine, uint32_t peer, unsigned kinds, int64_t since_ns);
uint64_t faults_peers_struck(const struct fault_engine *engine);
// Cancels all pending faults, and warns about those that never started.
void faults_end(struct fault_engine *engine);
void faults_free(struct fault_engine *engine);
