// Makes a scenario's faults happen.
#pragma once

#include "scenarios/loader/scenario.h"

struct fault_engine;
struct run;

// Crashes and restarts; the rest needs a simulated world.
bool fault_works_anywhere(const struct fault_spec *spec);

struct fault_engine *faults_create(struct run *run);
// Those that are due at the very start of the phase strike before this returns.
void faults_begin_phase(struct fault_engine *engine, int phase);
// Whether a fault with a duration is in force, so that waiting is not in vain.
bool faults_will_revive(const struct fault_engine *engine);
uint64_t faults_peers_struck(const struct fault_engine *engine);
// Nothing more happens. It warns of faults whose time never came.
void faults_end(struct fault_engine *engine);
void faults_free(struct fault_engine *engine);
