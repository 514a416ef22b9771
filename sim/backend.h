// The simulator's backend for the runner: it sets up the hosts, runs the discrete-event loop and applies faults.
#pragma once

#include "scenarios/runner/run_env.h"

extern const struct run_backend SIM_BACKEND;

// From now on the peer keeps its id when it is started again, like a real one with an identity file.
void sim_keep_identity(struct run_env *env, uint32_t peer);
