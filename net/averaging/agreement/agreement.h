// How the members of an atomic step agree on one attempt's verdict, without a master: commit, or try again without the
// lost. It is Apiary's own, and is single-decree Paxos in the form of Viewstamped Replication, where members dial the
// coordinator. So clients, which cannot be dialed, vote too.
//
// The coordinator of view 0 is the group's leader, and those of later views are the other members that can be dialed,
// in order. A member that loses its coordinator moves on to the next view, which is its promise to accept nothing from
// earlier ones. A quorum is more than half of the members, or exactly half with the leader.
//
// message    direction              meaning
// VOTE       member to coordinator  whether it has staged the result, whom it has dropped, what it has accepted
// ROLL_CALL  coordinator to member  something is wrong: vote now, however far you are
// PROPOSE    coordinator to member  accept this verdict
// ACCEPTED   member to coordinator  it has; if these two are a quorum, the member has also decided
// DECIDED    coordinator to member  a quorum has accepted it
// a query    anybody to anybody     answered by DECIDED, UNDECIDED with its view, UNKNOWN, or a refusal if it has left
// empty      either way             a keepalive
//
// coordinator  event                                         action
// collecting   all members have staged                       proposes commit
//              a complaint, a timeout, or a member is gone   calls the roll
// calling      all have voted, or are gone or accused        proposes the latest accepted verdict, or else an abort
//              ... and those are no quorum                   moves on to the next view
// proposing    a quorum has accepted                         sends DECIDED, and waits briefly for the members to close
//
// A peer is gone when its stream or query fails, or it is silent for silence_ns (liveness.h). After the last view a
// member has no verdict. Unless the step is strict, a coordinator without a quorum decides anyway and says so.
//
// Safety rests on two rules. Only an attempt that every member has staged can commit. And the next attempt's members
// are this attempt's verdict, so a step has one chain of attempts, and at most one of them commits.
#pragma once

#include "net/averaging/agreement/verdict.h"
#include "net/averaging/context.h"

// Runs this peer's agreements, one at a time, and remembers the latest verdicts for members that have missed them.
struct agreement_service;

struct vote {
    bool is_staged; // once set, it must stay so
    bool is_overdue;
    size_t slowest;            // 1 + a member, or 0
    const struct group *group; // its members' losses are the complaints; NULL for none
    struct span measurement;   // for the coordinator; it is copied
};

struct agreement_events {
    struct vote (*vote)(void *owner);
    // It comes once, in a callback of its own. `verdict` is borrowed, and NULL if this peer could not learn it.
    void (*decided)(void *owner, const struct verdict *verdict);
    // agreement_is_settled has become true.
    void (*settled)(void *owner);
    // This peer coordinates, and may add to the verdict that commits before it proposes that.
    void (*review)(void *owner, struct verdict *verdict, const struct ballot *ballots, struct arena *arena);
    // This peer coordinates an attempt that is overdue. Returns 1 + the member to go on without, or 0 to follow the
    // votes.
    size_t (*find_slowest)(void *owner, const struct ballot *ballots);
};

struct agreement_plan {
    struct span group_id; // of the whole step
    unsigned attempt;
    const struct group *members; // of this attempt
    bool is_strict;              // no verdict without a quorum
};

struct agreement_service *agreement_service_create(struct averaging_context *context);
void agreement_service_retire(struct agreement_service *service);
// Call it after the peer has stopped.
void agreement_service_free(struct agreement_service *service);

// The plan is copied. An earlier attempt must have been decided.
void agreement_start(struct agreement_service *service, const struct agreement_plan *plan,
                     const struct agreement_events *events, void *owner);
// This peer's vote may have changed.
void agreement_update(struct agreement_service *service);
// Whether the members that this peer has coordinated have their verdict, or have been waited for long enough.
bool agreement_is_settled(const struct agreement_service *service);
// Gives up without a verdict, unless it has one. The others take that for this peer's loss.
void agreement_leave(struct agreement_service *service);
// Ends the step. No event follows.
void agreement_end(struct agreement_service *service);
