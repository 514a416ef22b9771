#include "net/real/loop/send_limit.h"

#include "base/machine.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#define MIN_BYTES (4 * KIB)
#define FIRST_BYTES (16 * KIB)
// The limit is what the connection sends in this time, so it binds only below 20 Mbit/s.
#define BACKLOG_NS (100 * NS_PER_MS)
// A socket takes about twice its limit without sending anything, so only more than that says something about the rate.
#define SAMPLE_LIMITS 4
#define SAMPLE_FULL_NS NS_PER_S
#define GROWTH_MAX 4
#define UNACKNOWLEDGED_TIMEOUT_MS 90000
// The kernel counts that time from the first loss of a recovery, even if data is acknowledged meanwhile. On a slow
// connection one recovery can last minutes.
#define SLOW_UNACKNOWLEDGED_TIMEOUT_MS 900000

// Both options are only tuning, so errors are ignored.
static void apply(struct send_limit *limit, int descriptor, size_t bytes)
{
    if (bytes == limit->bytes)
        return;
    int unsent_bytes = (int)bytes;
    int timeout_ms = bytes < FIRST_BYTES ? SLOW_UNACKNOWLEDGED_TIMEOUT_MS : UNACKNOWLEDGED_TIMEOUT_MS;
    setsockopt(descriptor, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent_bytes, sizeof unsent_bytes);
    setsockopt(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof timeout_ms);
    limit->bytes = bytes;
}

void send_limit_init(struct send_limit *limit, int descriptor)
{
    *limit = (struct send_limit){0};
    apply(limit, descriptor, FIRST_BYTES);
}

void send_limit_count(struct send_limit *limit, int descriptor, size_t written_bytes, bool is_full)
{
    if (is_full)
        limit->full_since_ns = machine_monotonic_ns();
    // Small messages never fill a socket, however slow it is.
    if (is_full || written_bytes >= limit->bytes / 2)
        limit->written_bytes += written_bytes;
    if (limit->written_bytes < SAMPLE_LIMITS * limit->bytes && limit->full_ns < SAMPLE_FULL_NS)
        return;
    double fitting_bytes = (double)limit->written_bytes * BACKLOG_NS / (double)(limit->full_ns + 1);
    size_t most_bytes = MIN(GROWTH_MAX * limit->bytes, SEND_LIMIT_MAX_BYTES);
    apply(limit, descriptor, (size_t)MAX(MIN(fitting_bytes, (double)most_bytes), (double)MIN_BYTES));
    limit->written_bytes = 0;
    limit->full_ns = 0;
}

void send_limit_resume(struct send_limit *limit)
{
    if (limit->full_since_ns)
        limit->full_ns += machine_monotonic_ns() - limit->full_since_ns;
    limit->full_since_ns = 0;
}

void send_limit_lift(struct send_limit *limit, int descriptor)
{
    apply(limit, descriptor, SEND_LIMIT_MAX_BYTES);
    *limit = (struct send_limit){.bytes = limit->bytes};
}
