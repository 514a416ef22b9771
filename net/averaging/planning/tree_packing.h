// Finds the trees along which a group reduces its tensors, and each tree's share of them.
//
// A tree's edge carries the tree's share once in each direction, which loads both members and the link between their
// sites. The best shares make the slowest resource finish as early as possible: a fractional packing of spanning trees.
// It is solved by pairwise Frank-Wolfe steps (Lacoste-Julien and Jaggi, 2015) on a high power of the resources' times.
// Every member solves it alone, so it uses only arithmetic that gives the same bits on every machine.
#pragma once

#include "net/averaging/planning/map.h"

#define TREES_MAX 255
// In place of a member's parent.
#define TREE_ROOT 254
#define TREE_ABSENT 255

struct member_roles {
    bool may_reduce[MAP_MEMBERS_MAX]; // others may send to it. At least one member may
    bool has_values[MAP_MEMBERS_MAX]; // it is in every tree. Any other is only in those that it helps
};

struct tree {
    double share;
    uint8_t parents[MAP_MEMBERS_MAX];
};

struct tree_packing {
    ARRAY(struct tree) trees;
    double s_per_byte; // of the tensors, on the slowest resource
};

// Trees with a share below `least_share` are left out. Free the result's `trees.items`.
struct tree_packing trees_pack(const struct network_map *map, const struct member_roles *roles, double least_share);
// Adds an edge that carries so many bytes each way to the loads, which are by resource.
void loads_add_edge(double *loads, const struct network_map *map, size_t member, size_t other, double bytes);
// The time that the loads take, and the resource that takes it.
double loads_time_s(const double *loads, const struct network_map *map, size_t *slowest);
// The longest round trip from a member to the root, and the most hops.
double tree_round_trip_s(const struct tree *tree, const struct network_map *map, unsigned *hops);
