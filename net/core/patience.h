// Stretches the timeout of a call or stream that has asked for it (`round_trips` in world.h) to what its link needs.
// The link is first looked at after half the timeout, so an operation that ends sooner pays nothing.
#pragma once

#include "net/world.h"

struct patience {
    int64_t timeout_ns; // it only grows, since a queue that has drained may still have delayed the answer
    int64_t next_look_ns;
    uint64_t first_bytes, counted_bytes; // the link's traffic at the first look, and when it last counted as moving
    bool has_looked;
};

struct patience patience_start(int64_t timeout_ns, int64_t now_ns);
// Updates the timeout and the time of the next look. Returns true if the timeout should start anew, because the link is
// busy with bytes that the operation may be part of, or queued behind.
bool patience_look(struct patience *patience, struct link_stats stats, unsigned round_trips, int64_t started_ns,
                   int64_t now_ns);
