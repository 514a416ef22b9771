// The connections between the processes of a run. Rank 0 has one to each of the others, and passes their notes on.
#pragma once

#include "cli/real/run/rank_link.h"
#include "scenarios/runner/run_env.h"

struct rank_mesh_events {
    void (*heard)(void *context, uint32_t from_rank, const json_t *note);
    // Once for each rank. `cause` names it.
    void (*lost)(void *context, uint32_t rank, const char *cause);
};

// Both set the stage's rank and count of ranks, and rank_mesh_meet its host. rank_mesh_fork returns in both of its two
// processes.
struct rank_mesh *rank_mesh_fork(struct run_env *env, struct error *error);
struct rank_mesh *rank_mesh_meet(struct run_env *env, const struct launch *launch, const char *purpose,
                                 struct error *error);

void rank_mesh_listen(struct rank_mesh *rank_mesh, struct event_base *base, const struct rank_mesh_events *events,
                      void *context);
// To a rank, or to ALL_OTHER_RANKS.
void rank_mesh_send(struct rank_mesh *rank_mesh, uint32_t rank, const json_t *note);
// Call it often: it shows that this process lives, and looks for those that have fallen silent.
void rank_mesh_keep_watch(struct rank_mesh *rank_mesh);
// Rank 0 only: each machine, with its ranks. Nothing for a fork.
void rank_mesh_describe_machines(const struct rank_mesh *rank_mesh, struct buffer *text);
void rank_mesh_close(struct rank_mesh *rank_mesh);
