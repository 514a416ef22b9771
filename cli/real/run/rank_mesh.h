// The control connections between the processes (ranks) of a run. Rank 0 has a link to each other rank, and forwards
// their messages to each other.
#pragma once

#include "cli/real/run/rank_link.h"
#include "scenarios/runner/run_env.h"

struct rank_mesh_events {
    void (*message)(void *context, uint32_t from_rank, const json_t *message);
    // Called at most once for each rank. `cause` is a message for the user that names the rank.
    void (*lost)(void *context, uint32_t rank, const char *cause);
};

// rank_mesh_fork makes two ranks by forking, and returns in both processes. rank_mesh_connect connects the ranks of a
// launcher, which must all pass the same `run_digest`. Both set env->rank and env->rank_count; rank_mesh_connect also
// sets env->host.
struct rank_mesh *rank_mesh_fork(struct run_env *env, struct error *error);
struct rank_mesh *rank_mesh_connect(struct run_env *env, const struct launch *launch, const char *run_digest,
                                    struct error *error);

void rank_mesh_listen(struct rank_mesh *rank_mesh, struct event_base *base, const struct rank_mesh_events *events,
                      void *context);
// `rank` may be ALL_OTHER_RANKS.
void rank_mesh_send(struct rank_mesh *rank_mesh, uint32_t rank, const json_t *message);
// Sends a heartbeat when one is due, and reports ranks that have been silent for too long as lost. Call it often.
void rank_mesh_heartbeat(struct rank_mesh *rank_mesh);
// Rank 0 only: appends each machine with its ranks. Appends nothing if the ranks were forked.
void rank_mesh_describe_machines(const struct rank_mesh *rank_mesh, struct buffer *text);
void rank_mesh_close(struct rank_mesh *rank_mesh);
