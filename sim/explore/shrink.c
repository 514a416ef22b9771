#include "sim/explore/shrink.h"

#include "base/machine.h"
#include "base/text.h"
#include "scenarios/runner/child_process.h"

#include <stdio.h>
#include <stdlib.h>

#define SHRINK_TIMEOUT_NS (60 * NS_PER_S)
// These keys are never removed: without them a fault would change its nature, or never end.
#define KEPT_KEYS "workload|seed|kind|peers|duration|count|rate|downtime"
// Lowering these keys makes a scenario simpler.
#define REDUCED_KEYS                                                                                                   \
    "num_peers|num_clients|num_servers|num_trainers|num_experts|num_batches_per_client|num_steps|num_rounds|"          \
    "num_values|num_receivers|storm|count"

struct shrinking {
    struct buffer *text;
    struct violation *violation;
    unsigned limit_s;
    int64_t deadline_ns;
};

// Keeps the change if the scenario is valid and still fails in the same way.
static bool try_replacing(struct shrinking *shrinking, size_t start, size_t end, const char *replacement)
{
    if (caught_signal || machine_monotonic_ns() > shrinking->deadline_ns)
        return false;
    struct buffer changed = {0};
    buffer_print(&changed, "%.*s%s%s", (int)start, buffer_text(shrinking->text), replacement,
                 buffer_text(shrinking->text) + end);
    struct scenario scenario;
    struct error error;
    struct verdict verdict = {0};
    if (checked_run_load(&scenario, "shrunk.toml", buffer_text(&changed), &error))
        checked_run_execute(&scenario, shrinking->limit_s, &verdict);
    scenario_free(&scenario);
    bool still_fails = verdict.violation.invariant == shrinking->violation->invariant && !caught_signal;
    buffer_free(still_fails ? shrinking->text : &changed);
    if (still_fails) {
        *shrinking->text = changed;
        *shrinking->violation = verdict.violation;
    }
    return still_fails;
}

// Tries to remove each table except [params], whose defaults are usually larger than the generated values.
static bool drop_tables(struct shrinking *shrinking)
{
    bool has_shrunk = false;
    for (size_t start = 0;;) {
        const char *text = buffer_text(shrinking->text), *table = strstr(text + start, "\n[");
        if (!table)
            return has_shrunk;
        const char *next = strstr(table + 1, "\n[");
        start = (size_t)(table - text);
        if (strncmp(table, "\n[params]", strlen("\n[params]")) != 0 &&
            try_replacing(shrinking, start, next ? (size_t)(next - text) : shrinking->text->size, ""))
            has_shrunk = true;
        else
            start++;
    }
}

static bool reduce(struct shrinking *shrinking, size_t start, size_t end, unsigned long value)
{
    const unsigned long candidates[] = {value / 4, value / 2, value - 1};
    for (size_t i = 0; value > 1 && i < COUNT_OF(candidates); i++) {
        char digits[24];
        snprintf(digits, sizeof digits, "%lu", candidates[i]);
        if (candidates[i] > 0 && try_replacing(shrinking, start, end, digits))
            return true;
    }
    return false;
}

static bool simplify_keys(struct shrinking *shrinking)
{
    bool has_shrunk = false, is_in_params = false;
    for (size_t start = 0; start < shrinking->text->size;) {
        const char *line = buffer_text(shrinking->text) + start;
        size_t end = start + strcspn(line, "\n");
        char key[48] = "";
        int value_at = 0;
        if (*line == '[')
            is_in_params = strncmp(line, "[params]", strlen("[params]")) == 0;
        sscanf(line, "%47[a-z_] = %n", key, &value_at);
        bool is_reduced = value_at && text_choice_index(REDUCED_KEYS, key) >= 0;
        bool is_dropped = value_at && !is_in_params && text_choice_index(KEPT_KEYS, key) < 0;
        if (is_reduced ? reduce(shrinking, start + (size_t)value_at, end, strtoul(line + value_at, NULL, 10))
                       : is_dropped && try_replacing(shrinking, start, MIN(end + 1, shrinking->text->size), ""))
            has_shrunk = true;
        else
            start = end + 1;
    }
    return has_shrunk;
}

void shrink(struct buffer *text, struct violation *violation, unsigned limit_s)
{
    struct shrinking shrinking = {text, violation, limit_s, machine_monotonic_ns() + SHRINK_TIMEOUT_NS};
    while (drop_tables(&shrinking) || simplify_keys(&shrinking))
        continue;
}
