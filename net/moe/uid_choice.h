// Chooses the uids of a server's experts: it draws some, and keeps those that no other server has declared in the DHT.
// It matches hivemind's _generate_uids.
#pragma once

#include "base/json.h"
#include "net/dht/dht.h"

struct uid_rule {
    const char *pattern; // such as "ffn.[0:16].[0:16]", or NULL for PREFIX.0, PREFIX.1 and so on
    const char *prefix;  // NULL for "expert"
    uint64_t count;
};

// Set the first three fields, and zero the rest.
struct uid_choice {
    struct uid_rule rule;
    struct dht *dht;
    void (*done)(struct uid_choice *choice, const char *error);
    ARRAY(const char *) uids; // the owner may add some before the start

    ARRAY(const char *) candidates;
    json_t *tried; // its keys are the uids that have been tried
    uint64_t draws;
    struct random random;
    struct arena arena;
};

// Checks that the rule gives enough valid uids.
bool uid_rule_check(const struct uid_rule *rule, struct error *error);
// Before the start: takes the numbers from `first` on, whether they are free or not.
void uid_choice_number(struct uid_choice *choice, uint64_t first);
// Before the start: takes a uid, such as one that has a checkpoint, if it follows the rule and more are needed.
void uid_choice_reuse(struct uid_choice *choice, const char *uid);
// `done` may be called before this returns.
void uid_choice_start(struct uid_choice *choice);
void uid_choice_free(struct uid_choice *choice);
