// The life of one operation, for the files of this folder.
#pragma once

#include "net/core/peer.h"

// On a stopping peer the operation starts out failed and scheduled.
void operation_begin(struct operation *operation, struct peer *peer, enum operation_kind kind, task_fn *run);
// Every operation's task starts with this. True if the peer is paused; the task then runs again when it resumes.
bool operation_park(struct operation *operation);
// Takes the handle back. The caller then makes the final callback and frees the operation.
void operation_end(struct operation *operation);
struct operation *operation_find(struct world *world, handle id);
// Tells the observer, if there is one. The caller fills in what an operation does not know.
void operation_report(const struct operation *operation, struct activity activity);

static inline void operation_wake(struct operation *operation)
{
    scheduler_soon(&operation->peer->thread_context->scheduler, &operation->task);
}
