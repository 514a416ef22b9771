// The state that matchmaking.c and leader.c share. It is private to this folder.
#pragma once

#include "base/list.h"
#include "net/averaging/matchmaking/matchmaking.h"
#include "net/averaging/messages.h"

struct matchmaker {
    struct averaging_context *context;
    struct key_manager *keys;
    uint8_t schema[SHA1_BYTES];
    struct search *search; // NULL unless it is looking for a group
};

struct candidate_leader {
    struct peer_id peer;
    double expiration_s;
    bool asked;
};

// One search for a group.
struct search {
    struct matchmaker *matchmaker;
    struct averaging_context *context;
    struct buffer key, gather;
    struct buffer log; // what went wrong so far, for the message of a failed search
    size_t declared_peers, log_entries;
    int64_t deadline_ns, poll_pause_ns;
    double expiration_s; // the end of its current wait for a full group, on the calendar clock
    ARRAY(struct candidate_leader) candidates;
    struct list join_requests; // of followers, and of peers that wait for an answer
    size_t followers;

    enum {
        SEARCHING,
        ASKING,
        FOLLOWING
    } state;
    struct peer_id leader, suggested; // an id of size 0 means none
    handle stream, leader_timer, expiration_timer, poll_timer;
    bool only_follows; // it never declares itself, and so never leads
    bool is_polling, is_overdue, is_cancelled, is_over;
    unsigned references; // one for each pending operation
    group_found_fn *found;
    void *owner;
};

// Takes over the group, which is NULL after a failure.
void search_end(struct search *search, struct group *group);
// Adds an entry to the search's log, unless it is there already.
PRINTF_LIKE(2) void search_log(struct search *search, const char *format, ...);

// The handler of rpc_join_group. Its context is the matchmaker.
handler_fn leader_handle_join;
// Answers the requests that were held while this peer was ASKING. That may fill the group and so end the search.
void leader_answer_requests(struct search *search);
// Sends BEGIN_ALLREDUCE to the followers, and ends the search.
void leader_form_group(struct search *search);
// Sends GROUP_DISBANDED to the followers. `suggested` is the leader that they should ask next, or NULL.
void leader_disband(struct search *search, const struct peer_id *suggested);
