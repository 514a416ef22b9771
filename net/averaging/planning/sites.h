// Finds a group's sites: the members that share their paths to the others. Too many sites only make a plan more
// careful, while too few hide a bottleneck, so a member in doubt gets a site of its own.
#pragma once

#include "net/averaging/planning/inference.h"

// What the flows of a survey say about each pair of members.
struct pair_evidence {
    bool are_apart[MAP_MEMBERS_MAX][MAP_MEMBERS_MAX];    // something between them has held a flow back
    float bytes_per_s[MAP_MEMBERS_MAX][MAP_MEMBERS_MAX]; // the most that has gone either way
};

// Sets the map's count of sites, and each member's site.
void sites_find(struct network_map *map, const struct survey_data *data, const struct pair_evidence *evidence);
