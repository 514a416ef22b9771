// The connections between the processes of a run. Rank 0 has one to each of the others, and passes their notes on.
#pragma once

#include "cli/real/run/rank_link.h"
#include "scenarios/runner/run_env.h"

struct star_events {
    void (*heard)(void *context, uint32_t from_rank, const json_t *note);
    // Once for each rank. `cause` names it.
    void (*lost)(void *context, uint32_t rank, const char *cause);
};

// Both set the stage's rank and count of ranks, and star_meet its host. star_fork returns in both of its two processes.
struct star *star_fork(struct stage *stage, struct error *error);
struct star *star_meet(struct stage *stage, const struct launch *launch, const char *purpose, struct error *error);

void star_listen(struct star *star, struct event_base *base, const struct star_events *events, void *context);
// To a rank, or to ALL_OTHER_RANKS.
void star_send(struct star *star, uint32_t rank, const json_t *note);
// Call it often: it shows that this process lives, and looks for those that have fallen silent.
void star_keep_watch(struct star *star);
// Rank 0 only: each machine, with its ranks. Nothing for a fork.
void star_describe_machines(const struct star *star, struct buffer *text);
void star_close(struct star *star);
