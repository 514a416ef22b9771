// The plan of one all-reduce: either hivemind's flat scheme, or trees with the piece that each of them reduces. Every
// member works it out alone from the same map.
#pragma once

#include "compute/tensor_set.h"
#include "net/averaging/group.h"
#include "net/averaging/planning/tree_packing.h"

struct step_plan {
    struct network_map map;
    struct member_roles roles;
    double total_bytes;   // of the encoded tensors
    double message_bytes; // of a part or a piece, on average

    // These are empty for the flat scheme.
    struct tree_packing packing;
    struct part_pieces pieces; // the parts, cut finer where that fills the pipeline sooner
    uint8_t *piece_trees;      // by piece
    size_t window_bytes;       // a member sends no piece that begins this far after its oldest unanswered one

    float *edge_bytes; // what member i sends to its reducer j, at i * member_count + j
    double loads[MAP_RESOURCES_MAX];
    size_t slowest;          // the resource that limits it
    double transfer_s;       // on that resource
    double round_trip_s;     // from a member to a root, at most
    double longest_edge_s;   // the round trip between a member and its reducer, at most
    double connection_bytes; // what each connection of the flat scheme carries
    unsigned hops;
};

enum plan_choice {
    CHOOSE_FASTER,
    CHOOSE_TREES,
};

struct member_roles member_roles_of(const struct group *group);
// `flat_ends` are the shares of the flat scheme (allreduce_plan). The plan refers to the tensors' memory.
struct step_plan *step_plan_create(const struct network_map *map, const struct group *group,
                                   const struct tensor_set *tensors, const size_t *flat_ends, enum plan_choice choice);
void step_plan_free(struct step_plan *plan);

static inline bool step_plan_has_trees(const struct step_plan *plan)
{
    return plan && plan->packing.trees.count > 0;
}

// What moves between two members in each direction.
static inline double step_plan_bytes_between(const struct step_plan *plan, size_t member, size_t other)
{
    size_t count = plan->map.member_count;
    return (double)plan->edge_bytes[member * count + other] + plan->edge_bytes[other * count + member];
}

// How many connections a member needs to one of its reducers.
unsigned step_plan_connections(const struct step_plan *plan, size_t member, size_t reducer);
// Appends the plan and what has limited it, in a line. `map` is the plan's own, as the all-reduce has corrected it.
void step_plan_describe(struct buffer *line, const struct step_plan *plan, const struct network_map *map,
                        const struct group *group);
// The same for a flat all-reduce without a map. `slowest` may be NULL.
void step_plan_describe_unmeasured(struct buffer *line, const struct group *group, const size_t *ends,
                                   const struct group_member *slowest);
