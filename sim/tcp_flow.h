// The flow-level TCP model for bulk data, with slow start and limits from the window and from loss. Each direction of a
// connection is one flow in the max-min solver, and sends whole frames one after another.
#pragma once

#include "sim/rpc.h"

struct run;

void tcp_flows_init(struct simulation *simulation);
// Queues a bulk frame. rpc_frame_sent is called once it has been sent.
void tcp_flow_add_frame(struct frame *frame);
void tcp_flow_remove_frame(struct frame *frame);
// Counts a stream's message that has arrived without the solver, if it is large enough to be data.
void tcp_flow_count_small(const struct frame *frame);
bool tcp_flow_is_moving(const struct frame *frame);
// These record the extra connections between two peers (`connection` above 0), of which dial.h knows nothing.
bool tcp_flow_is_connected(const struct rpc *rpc);
void tcp_flow_connect(const struct rpc *rpc);
// How long a small message waits behind the bulk data of its own connection.
int64_t tcp_flow_backlog_ns(const struct frame *frame);

// How much the flows that fill a link keep in its queue.
double tcp_flows_queued_bytes(const struct shared_resource *link);

struct flow_totals {
    uint64_t moved_bytes; // up to this instant
    int64_t backlog_ns;   // the longest
};

// Covers one direction of all connections between the peers that now run on these hosts.
struct flow_totals tcp_flows_between(const struct host *from, const struct host *to);

// Charges `duration_s` of other work on one of the host's I/O threads to one of its flows, chosen round-robin. `full`
// is the saturated resource: the host's I/O threads, or the cores that they share.
void tcp_flows_delay_one(struct host *host, double duration_s, const struct resource *full);
// Call it when the host's speed has changed. The new caps take effect with tcp_flows_refresh.
void tcp_flows_update_caps(struct host *host);
// Call it when the host has frozen, thawed or changed its speed, or when a partition around it has begun or healed.
void tcp_flows_refresh(struct host *host);
// Schedules a solve at the current time, after everything else that is due then, so that simultaneous changes are
// solved together.
void solve_soon(struct simulation *simulation);
void tcp_flows_start_measuring(struct host *host);
// Proposes the rate limits of the host's connections as bottlenecks.
void tcp_flows_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns);
// Call it only when no flow holds a frame any more.
void tcp_flows_free(struct simulation *simulation);
