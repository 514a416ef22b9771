#include "results/key_names.h"

#include "base/memory.h"

#include <string.h>

static const struct {
    const char *first, *second;
} NAMES[] = {{"seed", "random_seed"}, {"averaging_expiration", "min_matchmaking_time"}};

const char *key_recorded_name(struct arena *arena, const char *key)
{
    char *name = arena_print(arena, "%s", key + (strncmp(key, "params.", strlen("params.")) ? 0 : strlen("params.")));
    if (strncmp(name, "expect.", strlen("expect.")) == 0) // a metric's name may have a dash
        return name;
    for (char *dash = strrchr(name, '.') ? strrchr(name, '.') : name; (dash = strchr(dash, '-'));)
        *dash = '_';
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strcmp(name, NAMES[i].second) == 0)
            return NAMES[i].first;
    return name;
}

const char *key_second_name(const char *first_name)
{
    for (size_t i = 0; i < COUNT_OF(NAMES); i++)
        if (strcmp(first_name, NAMES[i].first) == 0)
            return NAMES[i].second;
    return NULL;
}
