// Records which revision a donor has had when, so that a download can be held to what was on offer at its start.
#pragma once

#include "scenarios/runner/run.h"

// Zero-initialize it. It covers one life of a peer.
struct revision_log {
    ARRAY(struct revision_change {
        int64_t time_ns;
        uint64_t revision;
    })
    changes;
};

void revision_log_add(struct revision_log *log, struct run *run, uint64_t revision);
// The lowest revision that it has had from then until now. 0 if the log began later.
uint64_t revision_log_least_since(const struct revision_log *log, int64_t since_ns);
// The time between its last two changes, for each revision, or 0.
double revision_log_period_s(const struct revision_log *log);
void revision_log_free(struct revision_log *log);

// Whether both peers have run since then, with no partition between them.
bool have_been_in_touch(const struct run *run, uint32_t donor, uint32_t joiner, int64_t since_ns);
