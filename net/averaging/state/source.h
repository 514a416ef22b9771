// The state that fetch.c and source.c share. It is private to them.
#pragma once

#include "net/averaging/liveness.h"
#include "net/averaging/state/fetch.h"
#include "net/averaging/state/picker.h"

// A peer that pieces come from.
struct source {
    struct fetch *fetch;
    struct list link, streams;
    struct peer_id peer;
    struct peer_watch watch;
    struct error failure; // empty unless it was at fault

    struct payload *manifest; // a donor's, until the fetch has chosen
    struct checksum digest;
    uint64_t revision, round;
    bool is_fellow;  // another source has named it, and it has made no offer
    bool is_chosen;  // it has the snapshot that is being fetched, or is downloading that
    bool is_active;  // it has been told so, and may be asked for pieces
    bool is_crowded; // it has named fellows
    bool has_all, is_reducing, is_dropped;
    struct piece_list offered;
    ARRAY(uint32_t) held; // all that it has announced, while it has only some

    size_t stream_count, opened_count, checking_count, received_bytes;
    int64_t round_trip_ns; // the shortest seen
    int64_t trial_began_ns;
    size_t trial_bytes;
    double best_bytes_per_ns;
    bool may_double, may_connect;
};

struct fetch {
    struct averaging_context *context;
    struct fetch_plan plan;
    const struct fetch_events *events;
    void *owner;
    enum {
        CHOOSING,
        MATCHING,
        FETCHING,
        ENDING
    } state;
    struct list sources;
    size_t source_count, stream_count;
    size_t request_count; // unanswered, or being checked
    struct picker picker;
    struct fetch_result result;
    struct error error;
    int64_t began_ns, last_quarter_ns;
    size_t last_quarter_bytes;
    handle ticker, choice_timer, wake_timer;
    int64_t wake_ns;
    unsigned references; // one for each source, timer and capture
};

// fetch.c
void fetch_release(struct fetch *fetch);
// These three follow a change of a source.
void fetch_take_manifest(struct fetch *fetch, struct source *source);
void fetch_add_fellow(void *context, const struct peer_id *peer);
void fetch_reconsider(struct fetch *fetch);
// Takes over a piece whose checksum is right.
void fetch_take_piece(struct fetch *fetch, uint32_t piece, struct payload *data);
// Has all sources ask for more at that time.
void fetch_wake_at(struct fetch *fetch, int64_t time_ns);

// source.c. Opens a primary stream: to a fellow for the chosen snapshot, and to a donor for its current state.
void source_start(struct fetch *fetch, const struct peer_id *peer, bool is_fellow);
// Tells it that its snapshot has been chosen, and begins to ask it for pieces.
void source_activate(struct source *source);
// Asks for as many pieces as its streams have room for.
void source_request(struct source *source);
// `failure` is NULL if it is not at fault. The source is freed later.
void source_drop(struct source *source, const char *failure);
