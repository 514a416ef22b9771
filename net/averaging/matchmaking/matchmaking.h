// Finding a group to average with: hivemind's Matchmaking.look_for_group, and its handler rpc_join_group.
//
// A peer declares itself in the DHT under its group key, with the time at which it will stop waiting, and polls that
// key. Of all who are declared there, the one whose wait ends first leads, and the others ask to follow it.
//
// state      event                                      action                                            next state
// SEARCHING  a poll shows a peer whose wait ends first  sends it a JoinRequest                            ASKING
//            a JoinRequest comes                        answers ACCEPTED, or refuses with a code
//            followers + 1 = target_group_size          sends them BEGIN_ALLREDUCE (1)                    has a group
//            nobody else on its roster is coming (2)    the same, with min_group_size                     has a group
//            its wait ends with min_group_size (3)      the same                                          has a group
//            its wait ends with fewer                   sends them GROUP_DISBANDED, and declares again
//            ... and the step's timeout has passed      withdraws its declaration                         fails
//            its tagged round is over                   declares itself in the swarm's round
// ASKING     a JoinRequest comes                        refuses it, or holds it until its own is answered
//            ACCEPTED                                   sends its followers on, with GROUP_DISBANDED      FOLLOWING
//            a refusal, or silence                      asks the suggested leader, or the next candidate  SEARCHING
// FOLLOWING  a JoinRequest comes                        answers NOT_A_LEADER, and suggests its leader
//            BEGIN_ALLREDUCE                            withdraws its declaration                         has a group
//            GROUP_DISBANDED, or silence                asks the suggested leader, if any                 SEARCHING
//
// These four are Apiary's own:
// 1. With tagged rounds, a leader whose full group would leave one peer alone waits for it, and splits the key evenly.
// 2. See roster.h.
// 3. Towards a target size, a wait goes on until matchmaking_ns after the latest follower has come, or an expected
//    peer was seen on its way (presence.h). All members' timeouts bound that.
// 4. Where it keeps one group, a wait goes on for as long as an expected peer answers that it is coming, within all
//    members' timeouts. A search ends at once when a peer answers that it has a later revision.
//
// deadline                      length
// one wait for a full group     matchmaking_ns (hivemind's min_matchmaking_time), and at least 12 round trips
// the answer to a JoinRequest   request_timeout_ns of silence (liveness.h)
// BEGIN_ALLREDUCE               the same; from a leader without keepalives, after the rest of this peer's own wait
// the pause between polls       20 ms, doubling up to an eighth of matchmaking_ns
// the whole search              the step's timeout_ns
//
// matchmaking.c declares and polls, follower.c sends a JoinRequest, and leader.c answers those of others.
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
void matchmaker_search(struct matchmaker *matchmaker, struct span gather, struct member_info info,
                       const struct step_request *request, group_found_fn *found, void *owner);
// Counts the round of the group that the last search has found, and takes note of whom that has lost.
void matchmaker_end_round(struct matchmaker *matchmaker, const struct group *group);
// Moves an idle peer to another round.
void matchmaker_set_round(struct matchmaker *matchmaker, uint64_t round);
// Moves an idle peer to another key.
void matchmaker_set_bits(struct matchmaker *matchmaker, const char *bits);
// Makes a running search end soon, without a group.
void matchmaker_cancel(struct matchmaker *matchmaker);
