// The simulator's backend for the runner: it sets up the hosts, runs the discrete-event loop and applies faults.
#pragma once

#include "scenarios/runner/run_env.h"

extern const struct run_backend SIM_BACKEND;
