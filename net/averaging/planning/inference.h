// Turns the measurements of a survey into a map.
//
// TCP shares a bottleneck about equally among its flows. So a resource can have held a flow back only if that flow was
// among its fastest, and if the resource carried about as much as it ever has. Where neither end of a flow can have,
// something between them has, and they are in different sites.
#pragma once

#include "net/averaging/planning/tree_packing.h"
#include "net/wire/planning.pb-c.h"

// All members' measurements, which measurement_is_sound has passed.
struct survey_data {
    const Pb__Measurement *members[MAP_MEMBERS_MAX];
    size_t member_count, round_count;
    const struct member_roles *roles;
};

// Whether it has what a survey of that many members and rounds gives.
bool measurement_is_sound(const Pb__Measurement *measurement, size_t member_count, size_t round_count);
// Sets the map's members and links.
void infer_map(struct network_map *map, const struct survey_data *data);

// Only one of each pair asks, so this looks at both. It is 0 where neither has.
static inline double survey_round_trip_s(const struct survey_data *data, size_t member, size_t other)
{
    return MAX(data->members[member]->round_trips[other], data->members[other]->round_trips[member]);
}
