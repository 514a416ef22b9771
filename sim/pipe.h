// Bulk data. Each direction of a connection is one flow for the solver, and carries whole frames in turn.
#pragma once

#include "sim/exchange.h"

struct run;

void pipes_init(struct simulation *simulation);
// Ends in exchange_frame_left.
void pipe_add(struct frame *frame);
void pipe_remove(struct frame *frame);
bool pipe_is_moving(const struct frame *frame);
// Further connections between two peers are known by their pipes.
bool pipe_is_connected(const struct exchange *exchange);
void pipe_connect(const struct exchange *exchange);
// How long a small message waits behind the bulk data of its own connection.
int64_t pipe_backlog_ns(const struct frame *frame);

// An I/O thread of the host spends that time on something else, while `full` has none to spare: its I/O threads, or the
// cores that they share. Their pipes take turns to make up for it.
void pipes_delay_one(struct host *host, double duration_s, const struct resource *full);
// The host has changed its speed. The new caps take effect with pipes_reconsider.
void pipes_update_caps(struct host *host);
// The host has frozen, thawed, changed its speed, or been cut off or joined again.
void pipes_reconsider(struct host *host);
// At the current time, but after all else that is due then: changes of one instant are solved together.
void solve_soon(struct simulation *simulation);
// For the solver.
struct shared_resource *resource_shared(struct resource *resource);
// Brings the resource's `busy_ns` up to date.
void resource_settle(struct resource *resource, int64_t now_ns);
void pipes_start_measuring(struct host *host);
// Offers the caps of the host's connections.
void pipes_offer_bottlenecks(struct host *host, struct run *run, int64_t measured_ns);
// Once no frame is left in any.
void pipes_free(struct simulation *simulation);
