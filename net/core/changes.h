// Changes in the network that a backend reports to the peer's observer (world_observe). The observer runs later, from
// the scheduler.
#pragma once

#include "net/core/peer.h"

// Ends a world_watch. The observer hears of it after `delay_ns`.
void peer_report_lost(struct peer *peer, const struct peer_id *other, int64_t delay_ns);
void peer_report_moved(struct peer *peer);
// That peer has connected to this one through a relay.
void peer_report_circuit(struct peer *peer, const struct peer_id *caller, int64_t delay_ns);
