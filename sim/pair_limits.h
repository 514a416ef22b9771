// A link's `throughput`: the most that one host can send to one other, over all their connections together.
#pragma once

#include "sim/simulation.h"

struct pair_limit {
    struct resource resource;
    uint32_t from, to;
};

// Returns NULL if the route sets no such limit. The resource lives as long as the simulation.
struct resource *pair_limit_between(const struct host *from, const struct host *to);
void pair_limits_free(struct simulation *simulation);
