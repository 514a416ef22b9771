// The state that allreduce.c, sender.c and reducer.c share. It is private to this folder.
#pragma once

#include "base/list.h"
#include "net/averaging/allreduce/allreduce.h"
#include "net/averaging/messages.h"

struct allreduce_service {
    struct averaging_context *context;
    struct allreduce *running; // or NULL
    bool is_expected;
    struct list early_streams; // that came while an all-reduce was expected
};

struct allreduce {
    struct allreduce_service *service;
    struct averaging_context *context;
    struct group *group;
    const size_t *ends;
    double weight;
    struct step_report report;
    bool has_changed_values;
    unsigned pending;               // the streams, timers and jobs that must end before the all-reduce does
    struct reducer *reducer;        // NULL if this peer owns no part
    ARRAY(struct sender *) senders; // one for each other member that owns parts
    allreduce_done_fn *done;
    void *owner;
};

static inline size_t first_part_of(const struct allreduce *allreduce, size_t member)
{
    return member ? allreduce->ends[member - 1] : 0;
}

// Whether this peer's parts may simply be replaced by the mean. If all members' may, a reducer answers with that, which
// is less work than a difference for each and leaves all with the same bits.
static inline bool takes_mean(const struct averager_options *options)
{
    return options->codec == CODEC_NONE && options->alpha == 1 && !options->on_device;
}

// Records that a member is lost, which makes the step partial. Only the first cause for each member is kept.
PRINTF_LIKE(3) void allreduce_lose(struct allreduce *allreduce, size_t member, const char *format, ...);
// Counts one pending operation as ended. The last one ends and frees the all-reduce.
void allreduce_release(struct allreduce *allreduce);

struct sender *sender_start(struct allreduce *allreduce, size_t member);
// Gives up on the reducer that this sender sends to. Its unanswered parts keep their values.
void sender_drop_reducer(struct sender *sender, const char *cause);
void sender_free(struct sender *sender);

struct reducer *reducer_start(struct allreduce *allreduce);
// Leaves that member out of every part that has not been reduced yet.
void reducer_drop_sender(struct reducer *reducer, size_t member, const char *cause);
void reducer_free(struct reducer *reducer);
// The handler of rpc_aggregate_part. Its context is the service.
handler_fn reducer_handle_stream;
// Hands the early streams to the running all-reduce, and refuses those that are not for it.
void reducer_route_early_streams(struct allreduce_service *service);
