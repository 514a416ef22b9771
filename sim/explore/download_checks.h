// What the joining trial holds each download to. Every state that a peer has between operations is recorded with its
// revision, and so is the time at which each donor reached it.
#pragma once

#include "scenarios/workloads/averaging_revisions.h"
#include "sim/explore/step_checks.h"

struct held_state {
    uint64_t revision, digest;
};

struct state_history {
    ARRAY(struct held_state) states;
};

// A peer's state in the joining trial starts with this.
struct holder {
    struct participant participant;
    uint8_t *further;    // the bytes of its further tensor, if the trial has one
    uint8_t metadata[9]; // likewise
    struct revision_log revisions;
};

struct download_record {
    struct pending_op op;
    struct held_state before;
    bool allows_older, is_cancelled;
};

struct held_state holder_state(struct trial_node *node);
// Call it whenever the peer's state has changed, before another peer can have read it.
void holder_record_state(struct trial_node *node, struct state_history *history);
// Call it in the download's callback, before the new state is recorded.
void check_download(const struct download_record *record, const struct download_report *report,
                    const struct state_history *history);
