// The life cycle that timers, channels and jobs share: begin, wake, end. For use within net/core only.
#pragma once

#include "net/core/peer.h"

// Gives the operation a handle. If the peer is stopping, the operation fails at once and its task is scheduled.
void operation_begin(struct operation *operation, struct peer *peer, enum operation_kind kind, task_fn *run);
// Every operation's task calls this first, and returns if the result is true: the peer is paused, and the task will run
// again when it resumes.
bool operation_park(struct operation *operation);
// Invalidates the handle. The caller then makes the final callback and frees the operation.
void operation_end(struct operation *operation);
struct operation *operation_find(struct world *world, handle id);
// Passes the ended operation to the observer (for traces), if there is one. This fills in the peer, the times and the
// failure, and the caller fills in the rest of `activity`.
void operation_report(const struct operation *operation, struct activity activity);

static inline void operation_wake(struct operation *operation)
{
    scheduler_soon(&operation->peer->thread_context->scheduler, &operation->task);
}
