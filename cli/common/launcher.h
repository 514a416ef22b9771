// Reads the rank, world size and rendezvous address from the environment that srun, mpirun or torchrun sets.
#pragma once

#include "scenarios/runner/run_env.h"

// `rendezvous` is the value of --rendezvous, "HOST:PORT", or NULL. Without a launcher there is one rank.
bool launcher_read(struct launch *launch, const char *rendezvous, struct error *error);
// Returns the value of an environment variable, or NULL if it is not set or is empty.
const char *launcher_variable(const char *name);
// Reads a whole number from an environment variable. Fails if the variable is not set.
bool launcher_read_number(const char *variable, uint32_t *number, struct error *error);
// Parses the digits at the start of `*text`, and advances past them. Returns false unless there are one to nine.
bool parse_whole_number(const char **text, uint32_t *number);
