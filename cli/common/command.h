// `sim` or `real` with a scenario or a preset.
#pragma once

#include "scenarios/runner/run_env.h"

// `arguments` are those after the program's name. `usage` opens the help. Gives the exit status.
int command_main(const struct run_backend *backend, const char *usage, char **arguments);
