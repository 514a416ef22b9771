// Carries out a plan: starts its runs, and records and prints them in the plan's order, however many run at once.
#pragma once

#include "cli/common/plan.h"
#include "results/database.h"

// Gives the exit status.
int campaign_run(const struct plan *plan, sqlite3 *database);
// For a rank other than 0: hosts its share of each run, and records nothing.
int campaign_follow(const struct plan *plan);
