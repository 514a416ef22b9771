// The state that the files of this folder share. It is private to them.
#pragma once

#include "base/list.h"
#include "net/averaging/allreduce/bundles.h"
#include "net/averaging/liveness.h"
#include "net/averaging/messages.h"

// A stock member sends no keepalives, so it gets a multiple of silence_ns.
#define STOCK_REDUCER_FACTOR 6
#define STOCK_STREAM_FACTOR 3

struct allreduce_service {
    struct averaging_context *context;
    struct allreduce *running; // or NULL
    enum allreduce_outlook outlook;
    struct span group_id;
    struct list early_streams; // that are held for an all-reduce that has not started
};

// What this peer knows of one other member's progress.
struct member_progress {
    struct sender *sender; // NULL if that member owns no part
    handle farewell;
    struct peer_watch watch;
    int64_t delay_ns; // for how long this peer has waited for that member alone
};

// Why a reducer gives up where no other member is to blame.
#define OWN_FAULT "its own values are not finite, their difference to the mean overflows, or its device failed"

struct allreduce {
    struct allreduce_service *service;
    struct averaging_context *context;
    struct allreduce_plan plan;
    struct group *group; // the plan's
    struct allreduce_status status;
    unsigned pending;          // the streams and jobs that must end before the all-reduce does, and the reducer
    struct reducer *reducer;   // NULL if this peer owns no part
    struct tree_reducer *tree; // these two take the place of the reducer and the senders, if the plan has trees
    struct tree_streams *tree_streams;
    struct member_progress *members;
    struct bundle_limits bundles;
    const struct allreduce_events *events;
    void *owner;

    // These belong to monitor.c.
    handle ticker, notifier;
    unsigned tick_count;
    int64_t started_ns, overdue_ns;
    int64_t progress_ns; // when a part or an answer last came, or the last member's traffic ended
    bool is_over;
};

static inline size_t first_part_of(const struct allreduce *allreduce, size_t member)
{
    return member ? allreduce->plan.ends[member - 1] : 0;
}

// Whether this peer's parts may simply be replaced by the mean in a step that is not atomic. If all members' may, a
// reducer answers with that, which is less work than a difference for each and leaves all with the same bits.
static inline bool takes_mean(const struct averager_options *options)
{
    return options->codec == CODEC_NONE && options->alpha == 1 && !options->on_device;
}

// Records that a member is lost. Only the first cause for each member is kept.
void allreduce_lose(struct allreduce *allreduce, size_t member, const char *role, const char *cause);
// Takes over an answer that has been checked, in an atomic step.
void allreduce_stage(struct allreduce *allreduce, size_t part, struct part_answer answer);
// Counts one pending operation as ended. The last one ends the all-reduce.
void allreduce_release(struct allreduce *allreduce);

// What is wrong with a received part or answer that the arithmetic has refused.
void describe_bad_tensor(struct error *cause, const struct part *part, const struct tensor *tensor);

// monitor.c
void monitor_start(struct allreduce *allreduce);
// Frees the all-reduce once its timers have ended.
void monitor_stop(struct allreduce *allreduce);
// Makes the `changed` event come soon.
void monitor_notify(struct allreduce *allreduce);
// A message has come from that member.
void monitor_hear(struct allreduce *allreduce, size_t member);
// That member has ended a wait in which nobody else was awaited since `since_ns`.
void monitor_blame(struct allreduce *allreduce, size_t member, int64_t since_ns);
size_t monitor_slowest(const struct allreduce *allreduce);

// farewell.c. Returns the stream, which the all-reduce waits for.
handle farewell_send(struct allreduce *allreduce, size_t member);

// sender.c
struct sender *sender_start(struct allreduce *allreduce, size_t member);
// Whether the next move is the reducer's.
bool sender_is_waiting(const struct sender *sender);
// The share of its parts that have been answered.
double sender_progress(const struct sender *sender);
// Gives up on the reducer that this sender sends to. Its unanswered parts keep their values.
void sender_drop_reducer(struct sender *sender, const char *cause);
void sender_free(struct sender *sender);

// reducer.c
enum sender_wait {
    WAIT_NONE,
    WAIT_FOR_STREAM, // it has parts to deliver, and no open stream
    WAIT_FOR_PARTS,
    WAIT_FOR_END, // it has delivered what it may, and has yet to read its answers and close
};

struct reducer *reducer_start(struct allreduce *allreduce);
enum sender_wait reducer_wait_for(const struct reducer *reducer, size_t member);
// The share of this peer's parts that the member has delivered.
double reducer_progress(const struct reducer *reducer, size_t member);
void reducer_send_keepalives(struct reducer *reducer);
// Leaves that member out of every part that has not been reduced yet.
void reducer_drop_sender(struct reducer *reducer, size_t member, const char *cause);
void reducer_free(struct reducer *reducer);

struct delivery {
    size_t part, message_bytes;
    size_t part_count; // above 1 for a bundle
};

// One stream from a sender. routing.c accepts it, and hands it to the reducer once its group is known.
struct incoming_stream {
    struct allreduce_service *service;
    struct reducer *reducer;         // NULL until it has been routed
    struct tree_stream *tree_stream; // in its place, if the plan has trees
    struct list link;                // in the service's early streams, or in the reducer's streams
    size_t awaited_slot;             // the one that its next answer waits for; it belongs to reducer.c
    handle stream;
    struct peer_id peer;
    size_t member;
    bool is_apiary, has_ended;

    // These belong to routing.c.
    struct payload *first_message;
    struct peer_watch watch;
    handle ticker;
    unsigned tick_count;
    bool is_closed;

    // These belong to reducer.c.
    ARRAY(struct delivery) deliveries;
    size_t answered, unanswered_bytes;
    bool holds_answers;
};

// False if the reducer has dropped that sender, or has too many of its streams.
bool reducer_accepts_stream(const struct reducer *reducer, size_t member);
void reducer_add_stream(struct reducer *reducer, struct incoming_stream *incoming, bool takes_means);
void reducer_take_message(struct incoming_stream *incoming, const struct payload *message);
// Sends the answers that are ready, and finishes the stream after the last.
void reducer_send_answers(struct incoming_stream *incoming);
void reducer_remove_stream(struct incoming_stream *incoming, struct outcome outcome);

// routing.c. The handler of rpc_aggregate_part, whose context is the service.
handler_fn routing_handle_stream;
// Hands the early streams to the running all-reduce, and refuses those that no all-reduce is expected for.
void routing_route_early_streams(struct allreduce_service *service);
