// Records what the peers do, for the ledger, the trace and, of the first peers, for the timeline of `results report`.
#pragma once

#include "results/timeline.h"
#include "scenarios/runner/run.h"

// Extends the peer's timeline: it did `activity` from its previous entry until `ago_ns` before now.
void run_add_activity(struct run *run, uint32_t peer, enum peer_activity activity, int64_t ago_ns);
