#include "sim/congestion.h"

#include "base/exact_math.h"
#include "sim/pair_limits.h"

// Ethernet frames, with TCP's timestamps. Each second segment is acknowledged (RFC 5681).
#define ACK_FRAME_BYTES 66.0
#define DATA_FRAME_BYTES 1514
#define SEGMENTS_PER_ACK 2

static double sending_window_bytes(const struct tcp_flow *tcp)
{
    return MIN(tcp->window_bytes, network_of(tcp)->tcp_window_bytes);
}

static double equal_share_bytes_per_s(const struct resource *link)
{
    return link->bytes_per_s / link->bulk->shared.user_count;
}

struct resource *congestion_find_full_link(struct host *from, struct host *to)
{
    struct resource *links[] = {&from->uplink, route_between(from, to)->link, pair_limit_between(from, to),
                                &to->downlink};
    struct resource *found = NULL;
    for (size_t i = 0; i < COUNT_OF(links); i++)
        if (resource_is_full(links[i]) && links[i]->bulk->shared.user_count &&
            (!found || equal_share_bytes_per_s(links[i]) < equal_share_bytes_per_s(found)))
            found = links[i];
    return found;
}

// What the windows hold beyond their flows' shares of the link waits in its queue.
static double queued_bytes(const struct shared_resource *link)
{
    double bytes = 0;
    for (size_t user = 0; user < link->users.count; user++) {
        const struct tcp_flow *tcp = CONTAINER_OF(link->users.items[user].flow, struct tcp_flow, flow);
        bytes += MAX(sending_window_bytes(tcp) - tcp->bytes_per_s * path_of(tcp)->rtt_s, 0);
    }
    return bytes;
}

// A queue serves packets in their order, so each flow passes one window in a round trip and the wait. The exception is
// the sender's own queue, in which Linux lets each socket have only a few packets (TCP Small Queues).
static double priority_at(const struct tcp_flow *tcp, const struct resource *link)
{
    if (!link || link == &tcp->from->uplink)
        return 1;
    double wait_s = MIN(queued_bytes(&link->bulk->shared) / link->bytes_per_s, network_of(tcp)->queue_delay_s);
    return sending_window_bytes(tcp) / (path_of(tcp)->rtt_s + wait_s) / equal_share_bytes_per_s(link);
}

// What the queue cannot hold is lost.
void congestion_end_round_trip(struct tcp_flow *tcp)
{
    const struct path_spec *path = path_of(tcp);
    const struct resource *link = congestion_find_full_link(tcp->from, tcp->to);
    double window_bytes = sending_window_bytes(tcp), window = window_bytes / SEGMENT_BYTES;
    bool is_queued = tcp->held_by == LIMIT_NONE && link;
    double needed_s = is_queued ? MAX(window_bytes / tcp->bytes_per_s, path->rtt_s) : path->rtt_s;
    double round_trip_s = MIN(needed_s, path->rtt_s + network_of(tcp)->queue_delay_s);
    double passing_share = (1 - path->loss) * round_trip_s / needed_s;
    cubic_watch_queue(&tcp->cubic, window, path->rtt_s, round_trip_s - path->rtt_s);
    if (passing_share < 1 && random_fraction(&tcp->from->noise) >= exact_exp(window * exact_log(passing_share)))
        tcp->window_bytes = SEGMENT_BYTES * cubic_back_off(&tcp->cubic, window);
    else if (is_queued || tcp->held_by == LIMIT_SLOW_START || tcp->held_by == LIMIT_LOSS)
        tcp->window_bytes = SEGMENT_BYTES * cubic_grow(&tcp->cubic, window, round_trip_s);
    else if (path->loss == 0)
        return; // nothing changes until its rate does
    tcp->flow.priority = priority_at(tcp, link);
    scheduler_after(host_scheduler(tcp->from), &tcp->growth, to_ns(round_trip_s));
}

double congestion_ack_bytes(size_t data_bytes)
{
    return (double)data_bytes * ACK_FRAME_BYTES / (SEGMENTS_PER_ACK * DATA_FRAME_BYTES);
}
