// The run_backend of `real`: hosts a run's peers on real sockets, on loopback or across the ranks of a launcher.
#pragma once

#include "scenarios/runner/run_env.h"

extern const struct run_backend REAL_BACKEND;

// Parses the value of --security.
bool security_parse(const char *text, bool *allow_plaintext, struct error *error);
