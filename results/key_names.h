// The database has one name for each key of a scenario, however the user has spelled it.
#pragma once

#include "base/arena.h"

// Drops "params.", turns dashes into underscores, and replaces a parameter's second name by its first. The name of a
// list's item, as in "hosts.us-east.uplink", keeps its dashes.
const char *key_recorded_name(struct arena *arena, const char *key);
// Returns the second name of a parameter, or NULL if it has none.
const char *key_second_name(const char *first_name);
