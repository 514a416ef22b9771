// Where an atomic step keeps the answers for all parts until the group has agreed to apply them. They stay in the
// blocks that they arrived in, in the host's memory.
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/group.h"

struct staging {
    struct averaging_context *context;
    const struct part *parts;
    struct part_answer *answers; // by part
    size_t part_count, staged_count;

    // If the owner sets these after staging_begin, the exchange takes the answers in place of the parts.
    const struct exchange *exchange;
    void *exchange_context;
    const struct group *group;

    size_t running_jobs;
    bool is_applied;
    void (*applied)(void *owner, bool is_whole);
    void *owner;
};

// Begins an attempt, and drops the answers of an earlier one. The staging must have been zeroed at first. The parts
// must live until the next call, or until the result has been applied.
void staging_begin(struct staging *staging, struct averaging_context *context, const struct part *parts, size_t count);
// Takes over the answer's data, which part_accepts must have passed.
void staging_put(struct staging *staging, size_t part, struct part_answer answer);
bool staging_is_complete(const struct staging *staging);
// Writes a complete result into the tensors. It is whole unless the device fails or the peer stops.
void staging_apply(struct staging *staging, void (*applied)(void *owner, bool is_whole), void *owner);
void staging_free(struct staging *staging);

// Adds what applying that answer costs a simulated host to a job.
void answer_add_cost(struct job *job, const struct part *part, const struct part_answer *answer);
// Sets the cost of a job on the host that only checks it.
void answer_set_check_cost(struct job *job, const struct part *part, const struct part_answer *answer);
