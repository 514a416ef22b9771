#include "scenarios/workloads/averaging_outcomes.h"

#include "base/hash.h"

#include <stdlib.h>

// The numbers of one outcome. The indices of the members that it names as lost follow them.
enum {
    OUTCOME_STEP,
    OUTCOME_DIGEST,
    OUTCOME_MEMBER,
    OUTCOME_HAS_RESULT,
    OUTCOME_IS_ATOMIC,
    OUTCOME_LOST_COUNT,
    OUTCOME_NUMBERS
};

// A double holds 53 bits exactly.
static double number_of_hash(uint64_t hash)
{
    return (double)(hash >> 11);
}

bool outcome_needs_digest(const struct step_report *report)
{
    return report->guarantee == GUARANTEE_SAME_BITS ||
           (report->guarantee == GUARANTEE_NONE && report->status == STEP_PARTIAL);
}

void outcomes_add(struct outcomes *outcomes, const struct peer_id *self, const struct step_report *report,
                  uint64_t values_digest)
{
    // A peer that is told to download knows that it may differ.
    if (report->member_count == 0 || report->must_download)
        return;
    uint64_t step = 0, digest = hash_combine(report->status, report->guarantee);
    double numbers[OUTCOME_NUMBERS] = {0};
    for (size_t i = 0; i < report->member_count; i++) {
        const struct group_member *member = &report->members[i];
        step = hash_bytes(hash_bytes(step, span_of(member->peer.bytes, member->peer.size)), member->user_data);
        digest = hash_combine(digest, 2U * (member->loss != NULL) + member->is_stale);
        numbers[OUTCOME_LOST_COUNT] += member->loss != NULL;
        if (peer_id_equal(&member->peer, self))
            numbers[OUTCOME_MEMBER] = (double)i;
    }
    numbers[OUTCOME_STEP] = number_of_hash(step);
    numbers[OUTCOME_DIGEST] = number_of_hash(hash_combine(digest, outcome_needs_digest(report) ? values_digest : 0));
    numbers[OUTCOME_HAS_RESULT] = report->status != STEP_FAILED;
    numbers[OUTCOME_IS_ATOMIC] = report->guarantee != GUARANTEE_NONE;
    for (size_t i = 0; i < OUTCOME_NUMBERS; i++)
        samples_add(&outcomes->numbers, numbers[i]);
    for (size_t i = 0; i < report->member_count; i++)
        if (report->members[i].loss)
            samples_add(&outcomes->numbers, (double)i);
}

void outcomes_merge(struct outcomes *outcomes, struct stats_merge *merge)
{
    merge_samples(merge, &outcomes->numbers);
}

static bool names_as_lost(const double *outcome, double member)
{
    for (size_t i = 0; i < (size_t)outcome[OUTCOME_LOST_COUNT]; i++)
        if (outcome[OUTCOME_NUMBERS + i] == member)
            return true;
    return false;
}

// An atomic step has only one result. Otherwise, a result speaks only for the members that it counts as survivors.
static bool contradicts(const double *outcome, const double *other)
{
    return outcome[OUTCOME_HAS_RESULT] != 0 && outcome[OUTCOME_DIGEST] != other[OUTCOME_DIGEST] &&
           ((outcome[OUTCOME_IS_ATOMIC] != 0 && other[OUTCOME_IS_ATOMIC] != 0) ||
            !names_as_lost(outcome, other[OUTCOME_MEMBER]));
}

static bool has_diverged(const double *const *members, size_t count)
{
    size_t alike = 1;
    while (alike < count && members[alike][OUTCOME_DIGEST] == members[0][OUTCOME_DIGEST])
        alike++;
    for (size_t i = 0; alike < count && i < count * count; i++)
        if (contradicts(members[i / count], members[i % count]))
            return true;
    return false;
}

static int by_step(const void *a, const void *b)
{
    double first = (*(const double *const *)a)[OUTCOME_STEP], second = (*(const double *const *)b)[OUTCOME_STEP];
    return (first > second) - (first < second);
}

uint64_t outcomes_count_diverged(const struct outcomes *outcomes)
{
    ARRAY(const double *) sorted = {0};
    size_t total = outcomes->numbers.values.count;
    for (size_t next = 0; next + OUTCOME_NUMBERS <= total;) {
        const double *outcome = &outcomes->numbers.values.items[next];
        next += OUTCOME_NUMBERS;
        // Some of the numbers come from other processes.
        if (!(outcome[OUTCOME_LOST_COUNT] >= 0 && outcome[OUTCOME_LOST_COUNT] <= (double)(total - next)))
            break;
        next += (size_t)outcome[OUTCOME_LOST_COUNT];
        *ARRAY_APPEND(sorted) = outcome;
    }
    if (sorted.count)
        qsort(sorted.items, sorted.count, sizeof *sorted.items, by_step);
    uint64_t diverged = 0;
    for (size_t first = 0, end = 0; first < sorted.count; first = end) {
        while (end < sorted.count && by_step(&sorted.items[first], &sorted.items[end]) == 0)
            end++;
        diverged += has_diverged(&sorted.items[first], end - first);
    }
    free(sorted.items);
    return diverged;
}

void outcomes_free(struct outcomes *outcomes)
{
    samples_free(&outcomes->numbers);
}
