// The state that matchmaking.c, follower.c and leader.c share. It is private to this folder.
#pragma once

#include "base/list.h"
#include "net/averaging/liveness.h"
#include "net/averaging/matchmaking/matchmaking.h"
#include "net/averaging/matchmaking/presence.h"
#include "net/averaging/messages.h"

// A group that fills within so many polls costs the DHT nothing but the declarations.
#define PLAIN_POLLS 4

struct matchmaker {
    struct averaging_context *context;
    struct key_manager *keys;
    uint8_t schema[SHA1_BYTES];
    struct roster roster;
    struct presence presence;
    double clock_offset_s; // of the calendar clock from the monotonic one, when it last worked
    bool has_named_jump;
    struct search *search; // NULL unless it is looking for a group
};

struct candidate_leader {
    struct peer_id peer;
    double expiration_s;
    bool asked;             // or it has withdrawn
    bool may_be_free_later; // it has refused because it followed another, which may yet dismiss it
};

// One search for a group.
struct search {
    struct matchmaker *matchmaker;
    struct averaging_context *context;
    struct member_info info;
    struct buffer key, gather;
    struct buffer log; // what went wrong so far, for the message of a failed search
    size_t declared_peers, log_entries;
    int64_t deadline_ns, poll_pause_ns, poll_began_ns;
    double expiration_s;  // the end of its current wait for a full group, on the calendar clock
    int64_t wait_ends_ns; // and on the monotonic one
    ARRAY(struct candidate_leader) candidates;
    unsigned poll_count;     // under this key
    bool has_read_presence;  // under this key
    bool has_waited_in_vain; // under this key
    bool is_key_closed;      // a group has formed under it without this peer

    int64_t passed_ns; // when it first saw that other keys have had their groups of this round, or 0
    // When a follower last came, or a peer was last seen on its way here.
    int64_t last_arrival_ns;

    // These belong to leader.c.
    struct list join_requests; // of followers, and of peers that wait for an answer
    size_t followers, extensions;
    bool has_probed_when_full;
    handle keepalive_timer;

    enum {
        SEARCHING,
        ASKING,
        FOLLOWING
    } state;
    // These belong to follower.c.
    struct peer_id leader, suggested; // an id of size 0 means none
    struct peer_watch leader_watch;
    bool leader_sends_keepalives;
    handle stream, leader_timer;

    handle expiration_timer, poll_timer;
    size_t enough_members; // these three are the step's
    int64_t least_wait_ns;
    bool gives_up_alone;
    bool only_follows; // it never declares itself, and so never leads
    bool is_polling, is_overdue, is_cancelled, is_over;
    unsigned references; // one for each pending operation
    group_found_fn *found;
    void *owner;
};

static inline struct world *world_of(const struct search *search)
{
    return search->context->world;
}

// matchmaking.c
struct search *search_retain(struct search *search);
void search_release(struct search *search);
// Takes the next action of the state SEARCHING. It is called after every event that may allow one.
void search_proceed(struct search *search);
// Takes over the group, which is NULL after a failure. `roster` is its leader's, or NULL.
void search_end(struct search *search, struct group *group, const Pb__Roster *roster);
// Adds an entry to the search's log, unless it is there already.
PRINTF_LIKE(2) void search_log(struct search *search, const char *format, ...);
// Polls soon, and often at first, because the peers under the key have changed.
void search_poll_afresh(struct search *search);
// How long one wait for a full group lasts.
int64_t search_wait_ns(const struct search *search);
void search_begin_wait(struct search *search, int64_t wait_ns);
// Whether the peer with the first expiration and id should lead the one with the second.
bool search_precedes(double expiration_s, const struct peer_id *peer, double other_expiration_s,
                     const struct peer_id *other);
// The peers that may still ask to join: those on the roster, and others that are declared.
size_t search_coming_count(struct search *search);
// Whether it keeps one group, and a peer that has yet to join has answered that it is coming.
bool search_awaits_peer(const struct search *search);

// follower.c
void follower_ask(struct search *search, struct peer_id leader);

// leader.c. The handler of rpc_join_group, whose context is the matchmaker.
handler_fn leader_handle_join;
// Answers the requests that were held while this peer was ASKING. That may fill the group and so end the search.
void leader_answer_requests(struct search *search);
// Forms the group if it is due, which ends the search, or extends an overdue wait.
void leader_decide(struct search *search);
// Members without values do not count towards min_group_size, so this is larger by those that are present.
size_t min_group_size_of(const struct search *search);
bool leader_has_follower(const struct search *search, const struct peer_id *peer);
// Sends GROUP_DISBANDED to the followers. `suggested` is the leader that they should ask next, or NULL.
void leader_disband(struct search *search, const struct peer_id *suggested);
