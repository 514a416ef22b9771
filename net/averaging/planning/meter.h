// Follows changes in the network from an all-reduce's own traffic.
//
// While an all-reduce keeps to its plan, only its duration is noted. Once it is late, each member samples how much it
// has sent to each other one that has not yet been delivered. That backlog stands in front of the bottleneck, so the
// coordinator can tell which resource has slowed down, and the duration tells by how much.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/planning/step_plan.h"
#include "net/wire/planning.pb-c.h"

struct meter;

// The group and the plan must live until meter_stop.
struct meter *meter_start(struct averaging_context *context, const struct group *group, const struct step_plan *plan);
// Appends a packed Measurement of the all-reduce so far.
void meter_write_measurement(struct meter *meter, struct buffer *bytes);
// It frees the meter, which may be NULL.
void meter_stop(struct meter *meter);

// Both take the members' measurements, any of which may be NULL or malformed.

// The resource in front of which data has waited, or NO_RESOURCE.
size_t meter_find_bottleneck(const struct step_plan *plan, const Pb__Measurement *const *measurements);
// Corrects the plan's map by an all-reduce that has ended.
void meter_update_map(struct network_map *map, const struct step_plan *plan,
                      const Pb__Measurement *const *measurements);
