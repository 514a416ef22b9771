// Which experts a server has: those named, else first those that it has checkpoints of, then ones that the swarm lacks.
#pragma once

#include "cli/real/server/server_settings.h"

struct uid_choice {
    const struct server_settings *settings;
    struct dht *dht;
    ARRAY(const char *) uids;
    void (*done)(struct uid_choice *choice, const char *error);

    ARRAY(const char *) candidates;
    json_t *tried; // a set
    uint64_t draws;
    struct random random;
    struct arena arena;
};

// Whether the pattern, or the prefix and offset, give enough valid uids.
bool uid_rule_check(const struct server_settings *settings, struct error *error);
// Start with `settings`, `dht` and `done`, which may come before this returns.
void uid_choice_start(struct uid_choice *choice);
void uid_choice_free(struct uid_choice *choice);
