// `sim --explain`: prints a scenario's hosts and links as they were understood, and runs nothing.
#pragma once

#include "cli/common/plan.h"

#include <stdio.h>

// Explains each point of the plan.
bool explain_plan(const struct plan *plan, FILE *output, struct error *error);
