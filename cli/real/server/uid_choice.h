// Chooses the uids of a server's experts. Uids that the flags name are used as given. Otherwise it first reuses those
// that have checkpoints, and then draws uids that no other server has declared in the DHT.
#pragma once

#include "cli/real/server/server_settings.h"

struct uid_choice {
    const struct server_settings *settings;
    struct dht *dht;
    ARRAY(const char *) uids;
    void (*done)(struct uid_choice *choice, const char *error);

    ARRAY(const char *) candidates;
    json_t *tried; // its keys are the uids that have been tried
    uint64_t draws;
    struct random random;
    struct arena arena;
};

// Checks that the pattern, or the prefix and offset, give enough valid uids.
bool uid_rule_check(const struct server_settings *settings, struct error *error);
// Set `settings`, `dht` and `done` first, and zero the rest. `done` may be called before this returns.
void uid_choice_start(struct uid_choice *choice);
void uid_choice_free(struct uid_choice *choice);
