// The butterfly all-reduce: hivemind's AllReduceRunner, and its handler rpc_aggregate_part.
//
// The members share out the parts of the tensors (shares.h). Each member sends every part to the member that owns it
// (sender.c). The owner, or reducer, answers with the difference to the weighted mean, or the mean itself (reducer.c).
// In an atomic step the answers are staged (staging.h), and after a loss nothing more is reduced. Otherwise they are
// applied as they come, and the remaining parts are reduced without the lost.
//
// message             direction          meaning
// PART_FOR_AVERAGING  sender to reducer  the first message of a stream, which names the group
// a part              sender to reducer  the sender's values and its weight
// AVERAGED_PART       reducer to sender  the answer to the stream's oldest unanswered part
// BAD_GROUP_ID        reducer to sender  the reducer is not in that group, or owns nothing in it
// CANCELLED           reducer to sender  the reducer has dropped this sender
// CANCELLED           sender to reducer  as a first message: go on without this sender
// an empty message    either way         a sign of life, between Apiary peers only
//
// a part's state  it ends when
// SLOT_OPEN       every sender that has not been dropped has delivered the part
// SLOT_REDUCING   the job has computed the answers
// SLOT_REDUCED    the answers have been sent
//
// a member is dropped when                                by                   after
// none of its bytes move (liveness.h)                     monitor.c            silence_ns; 6 times for a stock reducer
// it has opened no stream, in a step that is not atomic   monitor.c            silence_ns; 3 times for a stock sender
// it is the slowest, in a step that is not atomic         monitor.c            allreduce_timeout_ns
// its stream fails, or it sends something wrong or a NaN  sender.c, reducer.c  at once
//
// In an atomic step, dropping a member is only a complaint. The group's verdict (agreement/agreement.h) says who is
// lost.
#pragma once

#include "net/averaging/allreduce/staging.h"
#include "net/averaging/planning/step_plan.h"

// Runs this peer's all-reduces, one at a time, and accepts other members' streams for them.
struct allreduce_service;

struct allreduce_plan {
    struct group *group; // the causes of losses and the bytes sent are recorded in its members
    const size_t *ends;  // member i reduces the parts from ends[i - 1] up to ends[i]
    double weight;
    struct staging *staging; // NULL unless the step is atomic
    bool encodes_means;      // reducers answer all with the same encoded mean, also under a lossy codec
    // This peer does not know the shares. It sends no values, tells the others so (farewell.c), and reduces among the
    // stock senders whatever they send: the k-th part of each is the same one. `ends` gives it all parts, or none.
    bool is_leaving;
    // NULL unless the network has been measured. If it has trees, they take the place of `ends`, and the all-reduce
    // (tree.h) goes on until it is cancelled.
    const struct step_plan *measured;
};

struct allreduce_status {
    bool is_overdue;         // allreduce_timeout_ns has passed, in an atomic step
    bool has_changed_values; // never in an atomic step
    bool has_no_weight;      // this peer has reduced a part whose weights were all 0
    unsigned most_connections;
    size_t slowest; // 1 + the member that has held this peer up, or 0
};

struct allreduce_events {
    // A member has been dropped, the staging is complete, or the all-reduce is overdue. It comes in a callback of its
    // own.
    void (*changed)(void *owner);
    // No stream or job uses the tensors or the plan any more.
    void (*done)(void *owner, struct allreduce_status status);
};

struct allreduce_service *allreduce_service_create(struct averaging_context *context);
// Stops accepting streams.
void allreduce_service_retire(struct allreduce_service *service);
// Call it after the peer has stopped.
void allreduce_service_free(struct allreduce_service *service);

// Other members may start an all-reduce before this peer does. This says what becomes of their streams.
enum allreduce_outlook {
    OUTLOOK_NONE,     // they are refused
    OUTLOOK_POSSIBLE, // this peer looks for a group, so they are held for silence_ns
    OUTLOOK_CERTAIN,  // it has a group, so streams for that group's attempts are held and kept alive
};

// `group_id` must stay valid while the outlook is certain.
void allreduce_expect(struct allreduce_service *service, enum allreduce_outlook outlook, struct span group_id);
// What the plan points to must live until `done`.
void allreduce_start(struct allreduce_service *service, const struct allreduce_plan *plan,
                     const struct allreduce_events *events, void *owner);
// Of the running all-reduce.
struct allreduce_status allreduce_status(const struct allreduce_service *service);
// Makes a running all-reduce end soon.
void allreduce_cancel(struct allreduce_service *service);
// Whether Apiary members have opened streams for an all-reduce that this peer has yet to start. Stock members do not
// count: one that must resynchronize sends at once, with the weight 0.
bool allreduce_holds_streams(const struct allreduce_service *service);
