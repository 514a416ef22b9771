// A set of peer numbers, stored as ranges. Zero-initialize it for an empty set.
#pragma once

#include "base/error.h"
#include "base/memory.h"

#include <stdint.h>

struct peer_range {
    uint32_t first, end;
};

struct peer_set {
    ARRAY(struct peer_range) ranges;
};

void peer_set_add(struct peer_set *set, uint32_t first, uint32_t end);
// Adds a list such as "0, 5-9".
bool peer_set_parse(struct peer_set *set, const char *list, uint32_t peer_count, struct error *error);
bool peer_set_has(const struct peer_set *set, uint32_t peer);
void peer_set_free(struct peer_set *set);
