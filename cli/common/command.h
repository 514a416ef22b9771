// The command line that `sim` and `real` share: parses the flags, and runs a scenario or a preset.
#pragma once

#include "scenarios/runner/run_env.h"

// `arguments` are those after the program's name. `usage` is printed at the top of --help. Returns the exit status.
int command_main(const struct run_backend *backend, const char *usage, char **arguments);
