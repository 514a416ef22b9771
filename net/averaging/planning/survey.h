// The course of a survey: which probe comes next, and who sends to whom in it.
//
// probe       who sends                                       it shows
// PROBE_PING  everybody to each reducer, a few calls          round trips, and so most sites; also each processor's
// rate PROBE_HUBS  everybody to half of the reducers, both ways;   the slow members and the full links. If all sent to
// all,
//             then to the other half                          one fast member would look like the slow ones
// PROBE_PLAN  the edges of the plan that would be best if     whether that plan works. It is repeated while it gains
//             all that is not full could do four times more
#pragma once

#include "net/averaging/planning/inference.h"

// What one member does in a probe.
struct probe_schedule {
    // By member. This peer opens streams to those with connections, and both ends send at that rate in all.
    unsigned connections[MAP_MEMBERS_MAX];
    double bytes_per_s[MAP_MEMBERS_MAX];
    // These count from the start. All requests go out before any filler, behind which they would queue. The rates are
    // measured from `warm_s` to `measured_s`.
    double request_s, send_s, warm_s, measured_s, end_s;
    double callee_delays_s[MAP_MEMBERS_MAX]; // from a request's arrival to `send_s`
};

// Of two members, at most one calls the other.
bool survey_calls(const struct member_roles *roles, size_t member, size_t other);
// About how long a survey takes.
double survey_duration_s(double round_trip_s);
// For a probe that moves data. `total_bytes` is the size of the encoded tensors.
struct probe_schedule survey_schedule(const struct network_map *map, const struct member_roles *roles, size_t own,
                                      double total_bytes);
// Updates the map after its probe, and chooses the next one.
void survey_advance(struct network_map *map, const struct survey_data *data, double total_bytes);
