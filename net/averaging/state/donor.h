// Giving this peer's state to others: hivemind's rpc_download_state and _declare_for_download_periodically, and
// Apiary's own offers and pieces (download.h).
//
// A donor keeps a record under PREFIX.all_averagers, which lives 30 s and is renewed every 15 s and after each change.
// Its value is the priority that the owner has set, or else the revision; 0.5 for a peer that has begun to step or has
// loaded a state of no known revision; and nil while it does not share. Only a priority is packed as a 64-bit float,
// so a reader knows whether the record tells the revision.
//
// handler             file            gives
// apiary_offer        donor.c         its revision and priority, as they are now
// apiary_pieces       piece_server.c  a manifest, and the pieces that are asked for
// rpc_download_state  stock_upload.c  the metadata and then all tensors, for a stock or a released peer
#pragma once

#include "net/averaging/state/snapshot_cache.h"

#define DONORS_KEY_NAME "all_averagers"
#define DONOR_RENEWAL_NS (15 * NS_PER_S)
// Quick steps do not each cost a store. A download asks the donors themselves, so the record may lag a little.
#define PUBLISH_PAUSE_NS NS_PER_S
// A download gives a donor this multiple of silence_ns to begin, since its owner may hold the tensors' lock.
#define DONOR_SILENCE_FACTOR 3

struct donor {
    struct averaging_context *context;
    const struct key_manager *keys;
    struct snapshot_cache cache;
    double priority; // NAN unless the owner has set one
    bool is_allowed, is_started, is_retired;
    bool has_state, is_downloading;
    bool has_own_state; // the owner has added metadata or tensors to the averaged ones
    uint64_t noted_revision;
    bool has_revised;              // by a step, since it began or last downloaded
    int64_t revised_ns, period_ns; // when its revision last rose by a step, and how long after the one before
    double published;              // NAN for nil
    bool has_published_priority;
    int64_t published_ns;
    double published_until_s;
    handle renewal_timer;
    struct list piece_streams;
    unsigned upload_count; // of downloads, whatever their connections
};

// The arguments must outlive the donor, which must not move.
void donor_init(struct donor *donor, struct averaging_context *context, const struct key_manager *keys,
                struct tensor_lock *lock);
// Call it after the peer has stopped.
void donor_free(struct donor *donor);
// Begins to serve downloads, if it may and has not begun yet.
void donor_start(struct donor *donor);
// What the record of a donor without a priority says.
double donor_record_value(uint64_t revision, bool has_state);
bool donor_is_sharing(const struct donor *donor);
void donor_allow(struct donor *donor, bool is_allowed);
void donor_set_priority(struct donor *donor, double priority);
// Its state is now the swarm's, or is about to be. It also starts the donor.
void donor_note_state(struct donor *donor);
void donor_note_step_end(struct donor *donor);
// Withdraws its record, and refuses the uploads that wait for a snapshot.
void donor_retire(struct donor *donor);

// The handlers, whose context is the donor.
handler_fn piece_server_handle, stock_upload_handle;
