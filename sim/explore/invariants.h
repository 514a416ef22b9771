// The invariants that `sim explore` checks, and the first violation of one. That is a global, because a process checks
// only one scenario at a time.
#pragma once

#include "base/error.h"

struct run;

#define INVARIANT_NAMES                                                                                                \
    "none|only_stored|not_expired|replica_found|group_agreed|weighted_mean|own_reply|applied_once|whole_content|"      \
    "completes_once|no_leak|recovers|deterministic|workload_check|no_crash|one_result|nobody_lost|no_round_skipped|"   \
    "speed_returns|one_revision|newest_state|never_backwards|joiner_returns|hidden_reached"
enum invariant {
    INVARIANT_NONE,
    INVARIANT_ONLY_STORED,
    INVARIANT_NOT_EXPIRED,
    INVARIANT_REPLICA_FOUND,
    INVARIANT_GROUP_AGREED,
    INVARIANT_WEIGHTED_MEAN,
    INVARIANT_OWN_REPLY,
    INVARIANT_APPLIED_ONCE,
    INVARIANT_WHOLE_CONTENT,
    INVARIANT_COMPLETES_ONCE,
    INVARIANT_NO_LEAK,
    INVARIANT_RECOVERS,
    INVARIANT_DETERMINISTIC,
    INVARIANT_WORKLOAD_CHECK,
    INVARIANT_NO_CRASH,
    INVARIANT_ONE_RESULT,
    INVARIANT_NOBODY_LOST,
    INVARIANT_NO_ROUND_SKIPPED,
    INVARIANT_SPEED_RETURNS,
    INVARIANT_ONE_REVISION,
    INVARIANT_NEWEST_STATE,
    INVARIANT_NEVER_BACKWARDS,
    INVARIANT_JOINER_RETURNS,
    INVARIANT_HIDDEN_REACHED,
};

struct violation {
    enum invariant invariant;
    struct error what;
};

extern struct violation first_violation;

// Records the first violation, and fails the run unless `run` is NULL or has finished.
PRINTF_LIKE(3) void violate(struct run *run, enum invariant invariant, const char *format, ...);
