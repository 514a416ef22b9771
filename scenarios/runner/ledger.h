// Keeps the accounts of a run: where each host group's time went, what it sent, and what all that cost. It also times
// the peers' local computation, so that a host which is slowed computes more slowly.
#pragma once

#include "results/timeline.h"
#include "scenarios/runner/run.h"

#define UNKNOWN_PEER UINT32_MAX

// For workloads whose peers compute and exchange in turn. A peer's time counts only while it works.
void ledger_set_working(struct ledger *ledger, uint32_t peer, bool is_working);
// Runs the task when the peer has computed for `duration_s` at its host's full speed. The task must then call
// ledger_end_compute. Cancelling it is allowed only when the peer stops working.
void ledger_begin_compute(struct ledger *ledger, uint32_t peer, struct task *task, double duration_s);
// `worth_s` is how long the same work takes on the scenario's reference host. Returns how long it has taken here.
double ledger_end_compute(struct ledger *ledger, uint32_t peer, double worth_s);
// All that the peer has computed so far has gone into an average, or has been lost with its state. Returns the worth
// that it has credited.
double ledger_settle_compute(struct ledger *ledger, uint32_t peer, bool was_useful);
// Takes that credit back, for an average that turns out to be of a part that had split off from the swarm.
void ledger_disown_step(struct ledger *ledger, uint32_t peer, double worth_s);
void ledger_lose_step(struct ledger *ledger, uint32_t peer);
// What a workload knows of its traffic. It is ignored where the run environment counts every message itself. Either
// peer may be UNKNOWN_PEER.
void ledger_add_known_traffic(struct ledger *ledger, uint32_t from, uint32_t to, uint64_t bytes);
// The compute time of the reference host: the workload's own, or if that is 0, the shortest of any host group.
double ledger_reference_compute_s(const struct scenario *scenario, double workload_compute_s);

// For a run environment that models the network.
void ledger_add_group_traffic(struct ledger *ledger, size_t group, uint64_t bytes_sent, uint64_t bytes_received);
void ledger_add_region_traffic(struct ledger *ledger, uint32_t from, uint32_t to, uint64_t bytes);

// The rest is for the runner only.
struct ledger *ledger_create(struct run *run);
// The peer did `activity` from the end of its previous one until `end_ns`.
void ledger_add_activity(struct ledger *ledger, uint32_t peer, enum peer_activity activity, int64_t end_ns);
// Calls with false and true come in pairs, which may overlap.
void ledger_set_rented(struct ledger *ledger, uint32_t peer, bool is_rented);
void ledger_set_slowdown(struct ledger *ledger, uint32_t peer, double slowdown);
// Ends all accounts of time now.
void ledger_close(struct ledger *ledger);
void ledger_merge(struct ledger *ledger, struct stats_merge *merge);
// Sets the metrics. Call it after the bottleneck is known.
void ledger_report(struct ledger *ledger);
void ledger_free(struct ledger *ledger);
