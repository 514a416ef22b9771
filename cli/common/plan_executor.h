// Executes a plan: starts each run in a child process, and records and prints the runs in the plan's order, even when
// several run at once.
#pragma once

#include "cli/common/plan.h"
#include "results/recorder.h"

// For rank 0, or the only process. Returns the exit status.
int plan_execute(const struct plan *plan, struct recorder *recorder);
// For the other ranks: hosts this rank's peers in each run, and records nothing. Returns the exit status.
int plan_execute_as_follower(const struct plan *plan);
