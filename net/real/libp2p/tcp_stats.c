#include "net/real/libp2p/tcp_stats.h"

// glibc's struct tcp_info lacks the byte counters, and its header cannot be included together with the kernel's.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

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
