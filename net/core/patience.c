#include "net/core/patience.h"

#include "base/scheduler.h"

// The kernel of a frozen peer still acknowledges small requests, which must not count as movement.
#define MOVEMENT_MIN_BYTES (1 * KIB)
// A peer that sends other things and never answers must not be waited for without end. Streams take turns, so the
// largest request and reply have had theirs within this much traffic.
#define MOVEMENT_MAX_BYTES (8 * CALL_MAX_BYTES)
// The largest call takes less than 6 minutes at 100 kbit/s.
#define MOVEMENT_MAX_NS (600 * NS_PER_S)
// A remote peer can inflate its round trip by holding back acknowledgements.
#define ROUND_TRIP_MAX_NS (30 * NS_PER_S)

struct patience patience_start(int64_t timeout_ns, int64_t now_ns)
{
    return (struct patience){.timeout_ns = timeout_ns, .next_look_ns = time_after(now_ns, timeout_ns / 2)};
}

bool patience_look(struct patience *patience, struct link_stats stats, unsigned round_trips, int64_t started_ns,
                   int64_t now_ns)
{
    patience->timeout_ns = MAX(patience->timeout_ns, round_trips * MIN(stats.round_trip_ns, ROUND_TRIP_MAX_NS));
    patience->next_look_ns = time_after(now_ns, patience->timeout_ns / 2 + 1);
    uint64_t bytes = stats.received_bytes + stats.delivered_bytes;
    // The counters go down when a connection closes.
    if (!patience->has_looked || bytes < patience->counted_bytes)
        patience->first_bytes = patience->counted_bytes = bytes;
    patience->has_looked = true;
    if (bytes - patience->counted_bytes < MOVEMENT_MIN_BYTES)
        return false;
    patience->counted_bytes = bytes;
    return bytes - patience->first_bytes < MOVEMENT_MAX_BYTES && now_ns - started_ns < MOVEMENT_MAX_NS;
}
