// The state that the files of this folder share. It is private to them.
#pragma once

#include "base/list.h"
#include "net/averaging/agreement/agreement.h"
#include "net/averaging/liveness.h"

// These values are sent on the wire: do not renumber.
enum agreement_message {
    MESSAGE_VOTE = 1,
    MESSAGE_ROLL_CALL,
    MESSAGE_PROPOSE,
    MESSAGE_ACCEPTED,
    MESSAGE_DECIDED,
    MESSAGE_UNDECIDED,
    MESSAGE_UNKNOWN,
};

// A member may ask for a verdict while this peer is several attempts or steps further.
#define REMEMBERED_VERDICTS 16
// A vote with a complaint about every member fits.
#define AGREEMENT_CREDIT_BYTES (2 * MIB)

struct past_verdict {
    struct buffer group_id, verdict;
    unsigned attempt;
    uint64_t members_digest;
    bool is_decided; // false if this peer left without a verdict
};

struct agreement_service {
    struct averaging_context *context;
    struct agreement *current; // from agreement_start to agreement_end; it may be decided
    struct list voters;        // all incoming streams
    struct past_verdict history[REMEMBERED_VERDICTS];
    size_t history_count;
};

// A stream from a member that takes this peer for its coordinator.
struct voter {
    struct agreement_service *service;
    struct list link;
    handle stream, timer;
    int64_t opened_ns;
    struct peer_id peer;
    struct payload *held_vote;   // its latest, until this peer gets to that attempt
    struct agreement *agreement; // once it is attached to that
    size_t member;
    bool is_closed;
};

struct member_state {
    struct agreement *agreement;
    struct voter *voter; // NULL unless it is attached
    struct arena vote_arena;
    bool has_accepted;
    bool has_left;    // it has closed a stream with this peer, and may be in a later view or dead
    const char *gone; // why it cannot be reached, or NULL
    unsigned view;    // the latest that it has named
    struct peer_watch watch;
    int64_t answered_ns;
    handle query;
};

struct agreement {
    struct agreement_service *service;
    struct world *world;
    const struct agreement_events *events; // NULL once the owner has moved on
    void *owner;
    struct arena arena;
    struct span group_id;
    unsigned attempt;
    uint64_t members_digest;
    struct group group; // a copy, with ids, modes and bandwidths
    bool is_strict;
    struct member_state *members;
    struct ballot *ballots;
    size_t *coordinators, view_count;
    unsigned references; // the service's, and one for each timer, query and stream

    unsigned view;
    handle stream; // to the coordinator; 0 if this peer is that
    struct span accepted;
    unsigned accepted_view; // 1 + the view in which it accepted that verdict, or 0
    bool has_called_roll, has_proposed;
    uint64_t last_vote; // a digest of what it has told its coordinator, which need not hear it twice
    bool is_over;       // it has a verdict, or has given up
    struct span verdict;
    bool has_verdict, is_reported;
    unsigned tick_count;
    int64_t linger_until_ns;
};

static inline bool is_coordinator(const struct agreement *agreement)
{
    return agreement->coordinators[agreement->view] == agreement->group.own;
}

static inline bool is_quorum(const struct agreement *agreement, size_t count, bool has_leader)
{
    return 2 * count + has_leader > agreement->group.count;
}

// agreement.c
void agreement_send(struct world *world, handle stream, const Pb__AgreementMessage *message);
// The message lives in the arena.
Pb__AgreementMessage *agreement_own_vote(struct agreement *agreement, struct arena *arena);
// A verdict from another peer must be well formed, and may commit only what this peer has staged.
bool agreement_is_acceptable(struct agreement *agreement, struct span bytes);
void agreement_accept(struct agreement *agreement, struct span verdict);
void agreement_decide(struct agreement *agreement, struct span verdict);
void agreement_next_view(struct agreement *agreement);
// Asks every member that has no stream with this peer where it stands.
void agreement_query_others(struct agreement *agreement);
// Tells the owner if the last attached member has closed after the verdict.
void agreement_check_settled(struct agreement *agreement);

// coordinator.c. Takes the next action of the coordinator, if this peer is that and one is due.
void coordinate(struct agreement *agreement);

// service.c
void service_remember(struct agreement *agreement);
// Attaches, answers or refuses the streams whose votes are held.
void service_route_voters(struct agreement_service *service);
void service_send_keepalives(struct agreement_service *service);
// Closes a member's stream, gracefully if it has been sent the verdict.
void voter_detach(struct voter *voter);
