#include "sim/pair_limits.h"

#include <math.h>
#include <stdlib.h>

struct resource *pair_limit_between(const struct host *from, const struct host *to)
{
    struct simulation *simulation = simulation_of(from);
    double bytes_per_s = route_between(from, to)->pair_bytes_per_s;
    if (isinf(bytes_per_s))
        return NULL;
    uint64_t hash = hash_word((uint64_t)host_number(from) << 32 | host_number(to));
    struct pair_limit *limit = table_find(&simulation->pair_limits, hash, NULL, NULL);
    if (!limit) {
        limit = *ARRAY_APPEND(simulation->pair_limits_in_order) = NEW(struct pair_limit);
        *limit = (struct pair_limit){{bytes_per_s}, host_number(from), host_number(to)};
        table_add(&simulation->pair_limits, hash, limit);
    }
    return &limit->resource;
}

void pair_limits_free(struct simulation *simulation)
{
    for (size_t i = 0; i < simulation->pair_limits_in_order.count; i++) {
        resource_free(&simulation->pair_limits_in_order.items[i]->resource);
        free(simulation->pair_limits_in_order.items[i]);
    }
    free(simulation->pair_limits_in_order.items);
    table_free(&simulation->pair_limits);
}
