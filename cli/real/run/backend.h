// The real world, as the runner sees it: a run's peers on this machine's loopback interface.
#pragma once

#include "scenarios/runner/run_env.h"

extern const struct run_backend REAL_BACKEND;

// The value of --security.
bool security_parse(const char *text, bool *allow_plaintext, struct error *error);
