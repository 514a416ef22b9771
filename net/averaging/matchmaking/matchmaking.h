// Finding a group to average with: hivemind's Matchmaking.look_for_group, and its handler rpc_join_group.
//
// A peer declares itself in the DHT under its group key, with the time at which it will stop waiting, and polls that
// key. Of all who are declared there, the one whose wait ends first leads, and the others ask to follow it.
//
// state      event                                      action                                            next state
// SEARCHING  a poll shows a peer whose wait ends first  sends it a JoinRequest                            ASKING
//            a JoinRequest comes                        answers ACCEPTED, or refuses with a code
//            followers + 1 = target_group_size          sends them BEGIN_ALLREDUCE                        has a group
//            its wait ends with min_group_size          sends them BEGIN_ALLREDUCE                        has a group
//            its wait ends with fewer                   sends them GROUP_DISBANDED, and declares again
//            ... and the step's timeout has passed      withdraws its declaration                         fails
// ASKING     a JoinRequest comes                        holds it until its own has been answered
//            ACCEPTED                                   sends its followers on, with GROUP_DISBANDED      FOLLOWING
//            a refusal, or silence                      asks the suggested leader, or the next candidate  SEARCHING
// FOLLOWING  a JoinRequest comes                        answers NOT_A_LEADER, and suggests its leader
//            BEGIN_ALLREDUCE                            withdraws its declaration                         has a group
//            GROUP_DISBANDED, or silence                asks the suggested leader, if any                 SEARCHING
//
// deadline                      length
// one wait for a full group     matchmaking_ns (hivemind's min_matchmaking_time)
// the answer to a JoinRequest   request_timeout_ns
// BEGIN_ALLREDUCE               the rest of this peer's own wait, plus request_timeout_ns
// the pause between polls       20 ms, doubling up to an eighth of matchmaking_ns
// the whole search              the step's timeout_ns
//
// matchmaking.c has the side that searches and follows, and leader.c the side that answers JoinRequests.
#pragma once

#include "net/averaging/matchmaking/key_manager.h"

struct matchmaker;

// The callee owns `group`. If that is NULL, `failure` says whom the search saw and asked, and why each refused.
typedef void group_found_fn(void *owner, struct group *group, const char *failure);

// Both arguments must outlive the matchmaker. Unless this peer is a client, it answers JoinRequests from now on.
struct matchmaker *matchmaker_create(struct averaging_context *context, struct key_manager *keys);
// Stops answering JoinRequests.
void matchmaker_retire(struct matchmaker *matchmaker);
// Call it after the peer has stopped.
void matchmaker_free(struct matchmaker *matchmaker);

// Only one search may run at a time. `gather`, from gather_write, is copied.
void matchmaker_search(struct matchmaker *matchmaker, struct span gather, const struct step_request *request,
                       group_found_fn *found, void *owner);
// Makes a running search end soon, without a group.
void matchmaker_cancel(struct matchmaker *matchmaker);
