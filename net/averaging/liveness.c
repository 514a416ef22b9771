#include "net/averaging/liveness.h"

// More than keepalives and pings come to. A frozen process's kernel still acknowledges those.
#define BULK_BYTES (4 * KIB)
#define EXCUSE_FACTOR 12

void peer_watch_reset(struct peer_watch *watch, struct world *world)
{
    watch->heard_ns = watch->checked_ns = world_now_ns(world);
    watch->has_sample = false;
}

int64_t peer_watch_excuse_ns(const struct peer_watch *watch, int64_t timeout_ns)
{
    return EXCUSE_FACTOR * timeout_ns + ROUND_TRIPS_OF_GRACE * watch->longest_round_trip_ns;
}

static uint64_t distance(uint64_t a, uint64_t b)
{
    return a > b ? a - b : b - a;
}

bool peer_watch_is_silent(struct peer_watch *watch, struct world *world, const struct peer_id *peer, int64_t timeout_ns,
                          enum link_evidence evidence)
{
    int64_t now_ns = world_now_ns(world);
    // If this peer was itself suspended, the other's messages are still waiting to be read.
    if (now_ns - watch->checked_ns > timeout_ns / 2)
        peer_watch_reset(watch, world);
    watch->checked_ns = now_ns;
    // While messages keep coming, the connections need not be asked.
    if (!watch->has_sample && now_ns - watch->heard_ns <= timeout_ns / CHECKS_PER_TIMEOUT / 2)
        return false;
    struct link_stats stats = world_link_stats(world, peer);
    bool has_moved =
        distance(stats.received_bytes, watch->sample.received_bytes) >= (evidence == EVIDENCE_BULK ? BULK_BYTES : 1) ||
        distance(stats.delivered_bytes, watch->sample.delivered_bytes) >= BULK_BYTES;
    if (watch->has_sample && has_moved)
        watch->heard_ns = now_ns;
    if (!watch->has_sample || has_moved)
        watch->sample = stats;
    watch->sample.round_trip_ns = MAX(watch->sample.round_trip_ns, stats.round_trip_ns);
    watch->longest_round_trip_ns = MAX(watch->longest_round_trip_ns, stats.round_trip_ns);
    // Its next keepalive is sent within this time, and meets the queues as they are then.
    if (now_ns - watch->heard_ns <= timeout_ns / 2)
        watch->queued_until_ns = MAX(watch->queued_until_ns, now_ns + stats.round_trip_ns);
    watch->has_sample = true;
    // A queue that has just drained no longer shows in the round trip, though its last messages are still on their way.
    return now_ns > watch->queued_until_ns + timeout_ns / 2 &&
           now_ns - watch->heard_ns - ROUND_TRIPS_OF_GRACE * watch->sample.round_trip_ns >= timeout_ns;
}
