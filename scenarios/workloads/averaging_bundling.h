// Tells a simulated averager whether it may bundle its parts (net/averaging/allreduce/bundles.h).
#pragma once

#include "scenarios/workloads/averaging.h"

enum bundling averaging_bundling(const struct run *run, enum codec codec);
