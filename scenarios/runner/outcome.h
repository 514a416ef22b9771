// Checks a finished run against its [expect] table, and converts its results to JSON.
#pragma once

#include "base/json.h"

struct run;

// Checks the expectations first. The returned object has `status`, `metrics` in their documented order, `notes`, and
// the details.
json_t *outcome_of_run(struct run *run);
