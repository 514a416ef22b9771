// Runs this peer's part of a survey's probes (survey.h), and answers those of the other members.
//
// message         direction         meaning
// an empty call   caller to callee  a ping, which is answered at once
// a ProbeRequest  caller to callee  on a stream: send filler at this rate, from then on, for this long
// filler          either way        the receiver reads its rate from the connections' counters
//
// A probe always ends by itself and blames nobody. A member that has died is noticed by the agreement.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/group.h"
#include "net/averaging/planning/survey.h"

struct prober;

struct prober *prober_create(struct averaging_context *context);
void prober_retire(struct prober *prober);
// Call it after the peer has stopped.
void prober_free(struct prober *prober);

// Only members of that group get filler from this peer. NULL ends that, and forgets what has been measured.
void prober_admit(struct prober *prober, const struct group *group);
// Runs the map's next probe. A PROBE_PING reads the tensors. The group must live until `done`, which comes in a
// callback of its own.
void prober_start(struct prober *prober, const struct group *group, const struct network_map *map,
                  void (*done)(void *owner), void *owner);
// Makes a running probe end soon.
void prober_cancel(struct prober *prober);
// Appends a packed Measurement, with all that has been measured since the latest PROBE_PING.
void prober_write_measurement(const struct prober *prober, struct buffer *bytes);
