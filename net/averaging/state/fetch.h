// Fetches one snapshot from all who have it: donors with the same bits, and fellows, which are other peers that are
// downloading it. It is Apiary's own, over the handler apiary_pieces (piece_server.c).
//
// state     event                                    action
// choosing  the first manifest comes                 gives the other donors a moment
//           all have answered, or that is over       takes the newest, and of those the one that most donors have
// matching  the own tensors have been hashed         keeps the pieces that it holds, and leaves the other donors
// fetching  a stream has room                        asks for a piece that nobody has been asked for (picker.h)
//           a stream is idle, and a piece overdue    asks for that again, so that no slow source holds the end up
//           a piece comes                            a job checks it; then the fellows hear of it
//           a source fails, or sends a wrong piece   drops it; the others take over its pieces
//           only fellows are left, with nothing new  fails
//
// A source's first stream, the primary, also carries its manifest, its list of pieces and its fellows. Further streams
// have a connection each. A stream has about two round trips' worth of pieces under way, so each source gives as much
// as its speed allows. A source is dropped after silence_ns without a sign of life (liveness.h).
#pragma once

#include "net/averaging/state/snapshot_cache.h"

#define PIECE_FIELD_DATA 1
// The most unanswered requests on one stream.
#define PIECE_REQUESTS_MAX 1024

struct fetch_plan {
    struct snapshot_cache *cache;
    struct snapshot *earlier; // whose pieces may be reused; or NULL
    bool serves;              // fellows may fetch from this peer
    uint64_t least_revision;
    double most_bytes; // it does not begin if more than this is missing
    bool awaits_step;  // donors that are in an all-reduce give its result, even if they have an earlier snapshot
};

struct fetch_result {
    enum {
        FETCH_COMPLETE,
        FETCH_TOO_LARGE, // more than most_bytes was missing
        FETCH_FAILED,    // no source is left
        FETCH_ENDED,     // it was cancelled, or this peer stopped or ran out of memory; see `error`
    } outcome;
    const char *error;
    struct snapshot *snapshot; // borrowed, and maybe incomplete; NULL if none was chosen
    struct cache_entry *entry; // if it is complete; the callee holds it
    uint64_t revision, round;
    size_t held_bytes, wanted_bytes; // what it had at first, and what was missing
    int64_t duration_ns;             // from then on
    double bytes_per_s;              // the better of the whole transfer's and its last quarter's
    // Where the sources had got to when they last spoke.
    uint64_t newest_revision;
    bool is_reducing;
    int64_t period_ns;
};

struct fetch_events {
    // False, with the cause, if a state with that manifest is of no use.
    bool (*accepts)(void *owner, const struct snapshot *snapshot, struct error *error);
    // A source has ended, having sent so many bytes. `failure` is NULL unless it was at fault.
    void (*source_ended)(void *owner, const struct peer_id *peer, size_t bytes, bool is_chosen, bool is_fellow,
                         const char *failure);
    // It comes several times in each silence_ns.
    void (*ticked)(void *owner);
    // The fetch is freed when this returns.
    void (*done)(void *owner, const struct fetch_result *result);
};

// Add a donor at once.
struct fetch *fetch_start(struct averaging_context *context, const struct fetch_plan *plan,
                          const struct fetch_events *events, void *owner);
// Does nothing if it has enough.
void fetch_add_donor(struct fetch *fetch, const struct peer_id *peer);
// Makes it end soon.
void fetch_cancel(struct fetch *fetch);
