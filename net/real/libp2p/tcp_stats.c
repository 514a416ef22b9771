#include "net/real/libp2p/tcp_stats.h"

// glibc's struct tcp_info lacks the byte counters, and its header cannot be included together with the kernel's.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#define STALLED_TRIES 2
#define STALLED_MS 2000

struct link_stats tcp_stats_read(int descriptor)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    // Before the first sample, the deviation holds a default and no measurement.
    if (getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 || info.tcpi_rtt == 0)
        return (struct link_stats){0};
    return (struct link_stats){.received_bytes = info.tcpi_bytes_received,
                               .delivered_bytes = info.tcpi_bytes_acked,
                               .round_trip_ns = ((int64_t)info.tcpi_rtt + info.tcpi_rttvar) * NS_PER_US};
}

bool tcp_is_stalled(int descriptor)
{
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    return getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
           MAX(info.tcpi_retransmits, info.tcpi_probes) >= STALLED_TRIES && info.tcpi_last_ack_recv >= STALLED_MS;
}
