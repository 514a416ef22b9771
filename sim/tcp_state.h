// The state of one TCP flow, which tcp_flow.c and congestion.c share.
#pragma once

#include "sim/cubic.h"
#include "sim/simulation.h"

enum limit {
    LIMIT_SLOW_START,
    LIMIT_WINDOW,
    LIMIT_LOSS,
    LIMIT_SOCKET,
    LIMIT_COUNT,
    LIMIT_NONE = LIMIT_COUNT
};

// There is one for each direction of a connection that has ever carried bulk data. A peer's restart resets its window.
struct tcp_flow {
    struct flow flow;
    struct list out_link, in_link, frames;
    struct host *from, *to;
    struct host *relay; // NULL for a direct connection
    struct list in_relayed;
    uint64_t serials;
    uint64_t dialed_bits, dialed_serials; // on the usual connection's flow: the extra connections that `from` has made
    struct tcp_flow *next_extra;          // a chain from the usual connection's flow through the extra and relayed ones
    double moved_bytes;                   // up to `settled_ns`
    struct task completion, growth;
    bool is_flowing;     // it is in the solver
    double bytes_per_s;  // since `settled_ns`
    double window_bytes; // the congestion window, as slow start grows it
    struct cubic cubic;  // all zeros, unless it follows_cubic
    int64_t settled_ns;
    // A small message's wait is fixed when it is sent. The round trip must show that, even if the flow speeds up.
    int64_t delays_until_ns;
    double tcp_cap; // in bytes a second
    enum limit tcp_limit, cap_is, held_by;
    int64_t held_ns[LIMIT_COUNT];
};

// A relayed flow is two TCP connections in a row, and the one with the longer round trip holds it back.
static inline const struct path_spec *path_of(const struct tcp_flow *tcp)
{
    if (!tcp->relay)
        return &route_between(tcp->from, tcp->to)->path;
    const struct path_spec *first = &route_between(tcp->from, tcp->relay)->path;
    const struct path_spec *second = &route_between(tcp->relay, tcp->to)->path;
    return second->rtt_s > first->rtt_s ? second : first;
}

static inline const struct network_spec *network_of(const struct tcp_flow *tcp)
{
    return &simulation_of(tcp->from)->topology->network;
}

static inline bool follows_cubic(const struct tcp_flow *tcp)
{
    return network_of(tcp)->congestion == CONGESTION_CUBIC && !tcp->relay && to_ns(path_of(tcp)->rtt_s) > 0;
}
