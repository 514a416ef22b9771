// The simulated world, as the runner sees it.
#pragma once

#include "scenarios/runner/run_env.h"

extern const struct run_backend SIM_BACKEND;
