#include "net/moe/uid_choice.h"

#include "net/moe/directory.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#define DRAWS_PER_EXPERT 10
#define DRAWS_MIN 1000

// Parses "[first:end]" at the start of `*pattern`, and advances past it.
static bool parse_range(const char **pattern, uint64_t *first, uint64_t *end)
{
    char *rest;
    if (**pattern != '[')
        return false;
    *first = strtoull(*pattern + 1, &rest, 10);
    if (*rest != ':')
        return false;
    *end = strtoull(rest + 1, &rest, 10);
    if (*rest != ']' || *end <= *first)
        return false;
    *pattern = rest + 1;
    return true;
}

// Appends a uid that matches the pattern. Each range gives a random number, or its last number if `random` is NULL.
// Returns how many uids match the pattern.
static double instantiate(const char *pattern, struct random *random, struct buffer *uid)
{
    double choices = 1;
    for (uint64_t first, end; *pattern;) {
        if (!parse_range(&pattern, &first, &end)) {
            buffer_append_byte(uid, (uint8_t)*pattern++);
            continue;
        }
        buffer_print(uid, "%" PRIu64, random ? first + random_below(random, end - first) : end - 1);
        choices *= (double)(end - first);
    }
    return choices;
}

static const char *prefix_of(const struct uid_rule *rule)
{
    return rule->prefix ? rule->prefix : "expert";
}

static bool follows_rule(const struct uid_rule *rule, const char *uid)
{
    const char *pattern = rule->pattern;
    size_t length = strlen(prefix_of(rule));
    if (!pattern)
        return strncmp(uid, prefix_of(rule), length) == 0 && uid[length] == '.' && !strchr(uid + length + 1, '.');
    for (uint64_t first, end; *pattern;) {
        char *rest;
        if (parse_range(&pattern, &first, &end)) {
            uint64_t number = strtoull(uid, &rest, 10);
            if (rest == uid || number < first || number >= end)
                return false;
            uid = rest;
        } else if (*pattern++ != *uid++) {
            return false;
        }
    }
    return !*uid;
}

bool uid_rule_check(const struct uid_rule *rule, struct error *error)
{
    struct buffer uid = {0};
    double choices = INFINITY;
    if (rule->pattern)
        choices = instantiate(rule->pattern, NULL, &uid);
    else
        buffer_print(&uid, "%s.0", prefix_of(rule));
    bool valid =
        (expert_uid_is_valid(buffer_text(&uid)) && !strchr(buffer_text(&uid), '/')) ||
        FAIL(error,
             "\"%s\" is no uid; that is a word, and then numbers after dots, which a pattern may give as [first:end]",
             buffer_text(&uid));
    buffer_free(&uid);
    return valid && (choices >= (double)rule->count ||
                     FAIL(error, "expert_pattern gives %.0f uids, and num_experts is %" PRIu64, choices, rule->count));
}

static bool is_complete(const struct uid_choice *choice)
{
    return choice->uids.count >= choice->rule.count;
}

// Returns a copy of the uid in the arena, or NULL if the uid has been tried before.
static const char *mark_tried(struct uid_choice *choice, const char *uid)
{
    if (json_object_get(choice->tried, uid))
        return NULL;
    choice->tried = choice->tried ? choice->tried : json_object();
    json_object_set_new(choice->tried, uid, json_true());
    return arena_print(&choice->arena, "%s", uid);
}

void uid_choice_reuse(struct uid_choice *choice, const char *uid)
{
    if (!is_complete(choice) && expert_uid_is_valid(uid) && follows_rule(&choice->rule, uid) &&
        !json_object_get(choice->tried, uid))
        *ARRAY_APPEND(choice->uids) = mark_tried(choice, uid);
}

static void draw_candidates(struct uid_choice *choice);

static void on_found(void *context, const struct peer_id *servers, size_t count)
{
    struct uid_choice *choice = context;
    const struct peer_id *self = &dht_world(choice->dht)->self;
    for (size_t i = 0; i < count; i++)
        if (servers[i].size == 0 || peer_id_equal(&servers[i], self))
            *ARRAY_APPEND(choice->uids) = choice->candidates.items[i];
    draw_candidates(choice);
}

static void draw_candidates(struct uid_choice *choice)
{
    const struct uid_rule *rule = &choice->rule;
    struct buffer uid = {0};
    choice->candidates.count = 0;
    for (; choice->uids.count + choice->candidates.count < rule->count &&
           choice->draws < DRAWS_MIN + DRAWS_PER_EXPERT * rule->count;
         choice->draws++) {
        uid.size = 0;
        if (rule->pattern)
            instantiate(rule->pattern, &choice->random, &uid);
        else
            buffer_print(&uid, "%s.%" PRIu64, prefix_of(rule), choice->draws);
        const char *candidate = mark_tried(choice, buffer_text(&uid));
        if (candidate)
            *ARRAY_APPEND(choice->candidates) = candidate;
    }
    buffer_free(&uid);
    if (choice->candidates.count)
        experts_find(choice->dht, choice->candidates.items, choice->candidates.count, on_found, choice);
    else
        choice->done(choice, is_complete(choice)
                                 ? NULL
                                 : "too few of the uids that were drawn are free in this swarm; widen expert_pattern");
}

void uid_choice_number(struct uid_choice *choice, uint64_t first)
{
    for (uint64_t number = first; !is_complete(choice); number++)
        *ARRAY_APPEND(choice->uids) = arena_print(&choice->arena, "%s.%" PRIu64, prefix_of(&choice->rule), number);
}

void uid_choice_start(struct uid_choice *choice)
{
    choice->random = world_random(dht_world(choice->dht), "uids");
    draw_candidates(choice);
}

void uid_choice_free(struct uid_choice *choice)
{
    free(choice->uids.items);
    free(choice->candidates.items);
    json_decref(choice->tried);
    arena_free(&choice->arena);
}
