// The butterfly all-reduce: hivemind's AllReduceRunner, and its handler rpc_aggregate_part.
//
// The members share out the parts of the tensors (shares.h). Each member sends every part to the member that owns it
// (sender.c). The owner, or reducer, answers with the difference to the weighted mean, or the mean itself (reducer.c).
//
// message             direction          meaning
// PART_FOR_AVERAGING  sender to reducer  the first message of a stream, which names the group
// a part              sender to reducer  the sender's values and its weight
// AVERAGED_PART       reducer to sender  the answer to the stream's oldest unanswered part
// BAD_GROUP_ID        reducer to sender  the reducer is not in that group, or owns nothing in it
// CANCELLED           reducer to sender  the reducer has dropped this sender
// an empty message    either way         a sign of life, between Apiary peers only
//
// a part's state  it ends when
// SLOT_OPEN       every sender that has not been dropped has delivered the part
// SLOT_REDUCING   the job has computed the answers
// SLOT_REDUCED    the answers have been sent
//
// a member is dropped                                       by                   after
// nothing moves on its stream                               sender.c, reducer.c  silence_ns; 6 times for a stock
// reducer it has opened no stream                                   reducer.c            silence_ns; 3 times for a
// stock sender its stream fails, or it sends something wrong or a NaN    sender.c, reducer.c  at once
#pragma once

#include "net/averaging/context.h"
#include "net/averaging/group.h"

// Runs this peer's all-reduces, one at a time, and accepts other members' streams for them.
struct allreduce_service;

// The report has only its status and most_connections. The causes of losses are in the group's members.
typedef void allreduce_done_fn(void *owner, struct step_report report);

struct allreduce_service *allreduce_service_create(struct averaging_context *context);
// Stops accepting streams.
void allreduce_service_retire(struct allreduce_service *service);
// Call it after the peer has stopped.
void allreduce_service_free(struct allreduce_service *service);

// Other members may learn of a group before this peer does. While an all-reduce is expected, their streams are held
// until it starts. Otherwise they are refused.
void allreduce_expect(struct allreduce_service *service, bool is_expected);
// Member i reduces the parts from ends[i - 1] up to ends[i]. `group` and `ends` must live until `done`.
void allreduce_start(struct allreduce_service *service, struct group *group, const size_t *ends, double weight,
                     allreduce_done_fn *done, void *owner);
// Makes a running all-reduce end soon.
void allreduce_cancel(struct allreduce_service *service);
