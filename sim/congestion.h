// What `congestion = "cubic"` adds to a flow: the queue at a full link, losses, and acknowledgements. cubic.h has the
// window's arithmetic.
#pragma once

#include "sim/tcp_state.h"

// Sets the flow's window and priority for its next round trip, and schedules `growth` for the end of that.
void congestion_end_round_trip(struct tcp_flow *tcp);
// Of the full links from one host to another, returns the one with the least for each flow. NULL if none is full.
struct resource *congestion_find_full_link(struct host *from, struct host *to);
// How much of a link's payload the acknowledgements of so much data displace.
double congestion_ack_bytes(size_t data_bytes);
