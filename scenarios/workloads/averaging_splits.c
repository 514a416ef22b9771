#include "scenarios/workloads/averaging_splits.h"

#include "scenarios/workloads/averaging_values.h"

#include <stdlib.h>

#define STEPS_MAX 4000000

struct recorded_step {
    double round, peer, first_member, is_full, worth_s;
};

#define NUMBERS_PER_STEP (sizeof(struct recorded_step) / sizeof(double))

// A node of a union-find forest. All but `parent` counts only at a root.
struct node {
    uint32_t parent, size;
    bool is_in_first_round, is_in_last_round;
};

void splits_add_step(struct splits *splits, uint32_t peer, uint64_t rounds_done, const struct step_report *report,
                     double worth_s)
{
    struct value_sample first;
    if (splits->numbers.values.count >= STEPS_MAX * NUMBERS_PER_STEP ||
        !value_sample_read(&first, report->members[0].user_data))
        return;
    double numbers[NUMBERS_PER_STEP] = {(double)rounds_done, peer, first.peer, report->status == STEP_FULL, worth_s};
    for (size_t i = 0; i < NUMBERS_PER_STEP; i++)
        samples_add(&splits->numbers, numbers[i]);
}

static int by_round_and_peer(const void *a, const void *b)
{
    const struct recorded_step *first = a, *second = b;
    if (first->round != second->round)
        return first->round < second->round ? -1 : 1;
    return (first->peer > second->peer) - (first->peer < second->peer);
}

static struct node *part_of(struct node *nodes, double peer)
{
    uint32_t at = (uint32_t)peer;
    while (nodes[at].parent != at)
        at = nodes[at].parent = nodes[nodes[at].parent].parent;
    return &nodes[at];
}

// Joins the peers that met in these steps, and returns the largest part.
static const struct node *find_parts(struct node *nodes, const struct recorded_step *steps, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        nodes[(uint32_t)steps[i].peer] = (struct node){(uint32_t)steps[i].peer, 1};
        nodes[(uint32_t)steps[i].first_member] = (struct node){(uint32_t)steps[i].first_member, 1};
    }
    for (size_t i = 0; i < count; i++) {
        struct node *own = part_of(nodes, steps[i].peer), *other = part_of(nodes, steps[i].first_member);
        other->size += own != other ? own->size : 0;
        own->parent = other->parent;
    }
    const struct node *largest = part_of(nodes, steps->peer);
    for (size_t i = 0; i < count; i++) {
        struct node *part = part_of(nodes, steps[i].peer);
        part->is_in_first_round |= steps[i].round == steps->round;
        part->is_in_last_round |= steps[i].round == steps[count - 1].round;
        largest = part->size > largest->size ? part : largest;
    }
    return largest;
}

// Peers that have only just come, or have left, are in no part that lasts.
static bool lasts(const struct node *part)
{
    return part->is_in_first_round && part->is_in_last_round;
}

struct split_summary splits_summarize(struct splits *splits, struct ledger *ledger, size_t peer_count,
                                      size_t group_size)
{
    struct recorded_step *steps = (struct recorded_step *)splits->numbers.values.items;
    size_t count = 0, later_rounds = 1;
    for (size_t i = 0; i < splits->numbers.values.count / NUMBERS_PER_STEP; i++)
        if (MIN(steps[i].peer, steps[i].first_member) >= 0 &&
            MAX(steps[i].peer, steps[i].first_member) < (double)peer_count)
            steps[count++] = steps[i];
    for (size_t mixed = group_size; mixed < peer_count; mixed *= group_size)
        later_rounds++;
    if (count)
        qsort(steps, count, sizeof *steps, by_round_and_peer);
    struct node *nodes = NEW_ARRAY(struct node, peer_count);
    bool *are_counted = NEW_ARRAY(bool, count);
    struct split_summary summary = {0};
    for (size_t first = 0, end = 0; first < count; first++) {
        double last_round = steps[first].round + (double)later_rounds;
        while (end < count && steps[end].round <= last_round)
            end++;
        if ((first > 0 && steps[first - 1].round == steps[first].round) || steps[end - 1].round < last_round)
            continue;
        const struct node *largest = find_parts(nodes, steps + first, end - first);
        for (size_t i = first; i < end && lasts(largest); i++) {
            const struct node *part = part_of(nodes, steps[i].peer);
            if (part == largest || !lasts(part) || are_counted[i])
                continue;
            if (summary.steps == 0)
                summary = (struct split_summary){0, 0, (uint64_t)steps[i].round, (uint32_t)steps[i].peer, part->size};
            are_counted[i] = true;
            ledger_disown_step(ledger, (uint32_t)steps[i].peer, steps[i].worth_s);
            summary.steps++;
            summary.full_steps += steps[i].is_full != 0;
        }
    }
    free(are_counted);
    free(nodes);
    return summary;
}
