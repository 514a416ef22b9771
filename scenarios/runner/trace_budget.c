#include "scenarios/runner/trace_budget.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// A cut takes this fraction of a kind's events.
#define CUT_DIVISOR 16

struct trace_kind *trace_budget_kind(struct trace_budget *budget, const char *name, unsigned weight)
{
    for (struct trace_kind *kind = budget->kinds.items; kind < budget->kinds.items + budget->kinds.count; kind++)
        if (strncmp(kind->name, name, sizeof kind->name - 1) == 0)
            return kind;
    if (budget->kinds.count == TRACE_KINDS_MAX)
        return &budget->kinds.items[TRACE_KINDS_MAX - 1];
    struct trace_kind *kind = ARRAY_APPEND(budget->kinds);
    *kind = (struct trace_kind){.weight = weight};
    snprintf(kind->name, sizeof kind->name, "%s", budget->kinds.count < TRACE_KINDS_MAX ? name : "other events");
    return kind;
}

static void cut_largest(struct trace_budget *budget)
{
    struct trace_kind *largest = budget->kinds.items;
    for (struct trace_kind *kind = largest; kind < budget->kinds.items + budget->kinds.count; kind++)
        if (kind->text.size * largest->weight > largest->text.size * kind->weight)
            largest = kind;
    size_t count = largest->entries.count / CUT_DIVISOR + 1;
    largest->entries.count -= count;
    largest->left_out += count;
    struct trace_entry first_cut = largest->entries.items[largest->entries.count];
    largest->cut_ns = first_cut.time_ns;
    budget->bytes -= largest->text.size - first_cut.offset;
    largest->text.size = first_cut.offset;
}

void trace_budget_add(struct trace_budget *budget, struct trace_kind *kind, int64_t time_ns, struct span text)
{
    if (kind->left_out) {
        kind->left_out++;
        return;
    }
    *ARRAY_APPEND(kind->entries) = (struct trace_entry){kind->text.size, time_ns};
    buffer_append(&kind->text, text);
    for (budget->bytes += text.size; budget->bytes > budget->most_bytes;)
        cut_largest(budget);
}

void trace_budget_free(struct trace_budget *budget)
{
    for (size_t i = 0; i < budget->kinds.count; i++) {
        buffer_free(&budget->kinds.items[i].text);
        free(budget->kinds.items[i].entries.items);
    }
    free(budget->kinds.items);
}
