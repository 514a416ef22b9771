// What srun, mpirun or torchrun tells each process that it starts.
#pragma once

#include "scenarios/runner/run_env.h"

// `rendezvous` is the flag's "HOST:PORT", or NULL. Without a launcher there is one rank.
bool launcher_read(struct launch *launch, const char *rendezvous, struct error *error);
// From an environment variable, which must be set.
bool launcher_read_number(const char *variable, uint32_t *number, struct error *error);
// Moves past up to nine digits.
bool take_whole_number(const char **text, uint32_t *number);
