// One butterfly all-reduce. Every member sends each part to the member that owns it (sender.c), which answers with the
// difference to the mean, or with the mean itself (reducer.c).
#pragma once

#include "net/averaging/internal.h"

struct allreduce {
    struct averager *averager;
    struct group *group;
    const size_t *ends; // of each member's parts
    double weight;
    struct step_report report;
    bool has_changed;        // any value
    unsigned tasks;          // that must end before it does: the links, the reducer, and their streams, timers and jobs
    struct reducer *reducer; // NULL if this peer owns no part
    ARRAY(struct link *) links;
    void (*done)(struct averager *averager, struct step_report report);
};

static inline size_t first_part_of(const struct allreduce *allreduce, size_t member)
{
    return member ? allreduce->ends[member - 1] : 0;
}

// Whether this peer's parts may simply be replaced by the mean. If all members' may, a reducer answers with that, which
// is less work than a difference for each and leaves all with the same bits.
static inline bool takes_mean(const struct averager *averager)
{
    return averager->options.codec == CODEC_NONE && averager->options.alpha == 1 && !averager->options.on_device;
}

// Keeps the first cause for each member.
PRINTF_LIKE(3) void allreduce_lose(struct allreduce *allreduce, size_t member, const char *format, ...);
// The last of these ends and frees the all-reduce.
void allreduce_end_task(struct allreduce *allreduce);

struct link *link_start(struct allreduce *allreduce, size_t member);
void link_lose(struct link *link, const char *cause);
void link_free(struct link *link);
struct reducer *reducer_start(struct allreduce *allreduce);
// The sender counts in no part that has yet to be reduced.
void reducer_drop(struct reducer *reducer, size_t member, const char *cause);
void reducer_free(struct reducer *reducer);
