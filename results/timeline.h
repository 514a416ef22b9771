// The format of a run's activity timeline. Each peer has a series, in which a point's time is the end of a span and its
// value is the peer's activity during that span.
#pragma once

#define TIMELINE_SERIES "peer_%u_activity"
#define TIMELINE_PATTERN "peer_*_activity"
#define TIMELINE_PEERS_MAX 32
// A series beside the timelines, whose values are no rates but a training run's held-out loss.
#define LOSS_SERIES "loss"

// These values are stored in the database: do not renumber.
#define ACTIVITY_NAMES "idle|compute|matchmaking|all-reduce|partial all-reduce|state download|down|failed"
enum peer_activity {
    ACTIVITY_IDLE,
    ACTIVITY_COMPUTE,
    ACTIVITY_MATCHMAKING,
    ACTIVITY_ALLREDUCE,
    ACTIVITY_PARTIAL,
    ACTIVITY_DOWNLOAD,
    ACTIVITY_DOWN,
    ACTIVITY_FAILED,
    ACTIVITY_COUNT,
};
