// Fits a group's all-reduce to its network. It is Apiary's own, and only for atomic steps.
//
// A group measures its network in a survey (survey.h), and keeps the resulting map (map.h) from step to step. Each
// member works out the same plan from it (step_plan.h). Measurements travel in the votes of the agreement and the new
// map in its verdict, so each probe is an attempt of the step, and a death during one is handled like any other.
//
// when                  who              what
// a group forms         the leader       sends its map for these members, or begins a survey, or sends neither
// an attempt begins     each member      runs the map's next probe (probe.h), or else the all-reduce of its plan
// a probe has ended     the coordinator  infers a new map from all measurements (inference.h)
// an all-reduce commits the coordinator  corrects the map if the all-reduce was late or early (meter.h)
// a member is lost      each survivor    takes it off the map; a survey starts over
#pragma once

#include "net/averaging/agreement/verdict.h"
#include "net/averaging/planning/meter.h"
#include "net/averaging/planning/probe.h"

// Members work the plan out alone, so a group plans only if all have the same version. Raise it with any change that
// can give another plan or probe from the same map.
#define PLANNER_VERSION 2

// Fills in what this peer tells its group about planning.
void planning_add_info(struct member_info *info, const struct averaging_context *context);
// For a leader. Appends the packed map with which the group begins, or nothing if it is to use the flat scheme.
void planning_open(struct buffer *bytes, const struct averaging_context *context, const struct group *group);
// Keeps the map of a step that has ended, whose members are those of `group`. `map` may be NULL.
void planning_remember(struct averaging_context *context, const struct network_map *map, const struct group *group,
                       int64_t allreduce_ns, int64_t survey_ns);

// Turns a map of the group into one of its survivors, in their order. False if no plan can be made with those.
bool planning_keep_survivors(struct network_map *map, const struct group *group, const struct group *survivors);
struct step_plan *planning_make_plan(const struct network_map *map, const struct group *group,
                                     const struct tensor_set *tensors, const size_t *flat_ends);

// These are for a coordinator, and add to its verdict, in the arena.
void planning_review_probe(struct verdict *verdict, const struct ballot *ballots, const struct network_map *map,
                           const struct group *group, double total_bytes, double survey_s, struct arena *arena);
void planning_review_allreduce(struct verdict *verdict, const struct ballot *ballots, const struct step_plan *plan,
                               struct arena *arena);
// 1 + the member that holds an unfinished all-reduce up, or 0. Along trees, those who wait cannot tell by themselves.
size_t planning_find_slowest(const struct ballot *ballots, const struct step_plan *plan);
