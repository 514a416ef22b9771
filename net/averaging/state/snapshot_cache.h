// The snapshots that a donor serves. All downloads of one revision share a snapshot, which lives as long as any of them
// does. So a donor's steps wait only for one copy, and it holds two copies at most, however many peers join.
#pragma once

#include "base/list.h"
#include "net/averaging/matchmaking/key_manager.h"
#include "net/averaging/state/snapshot.h"
#include "net/averaging/tensor_lock.h"

// An upload's use of a snapshot.
struct lease {
    struct list link;
    struct cache_entry *entry;     // NULL until it is granted
    bool is_primary;               // it stands for a whole download, and not for one of its further connections
    bool awaits_step;              // during an all-reduce, it does not take a snapshot from before
    uint64_t generation, revision; // the cache's and the peer's when it asked; it gets nothing older
    // It has been granted, or its snapshot has a new piece. With a `refusal` the lease has ended.
    void (*changed)(struct lease *lease, const char *refusal);
};

struct cache_entry {
    struct list link, leases;
    struct snapshot *snapshot;
    uint64_t revision, round;
    uint64_t generation; // the cache's when it was this peer's state, or 0
    bool is_held;        // by this peer's own download, or in place of a state that the owner has yet to take over
    // Only while it is being downloaded: another peer that downloads it has come, and can be fetched from.
    void (*fellow_came)(void *context, const struct peer_id *peer);
    void *context;
};

struct snapshot_cache {
    const struct averaging_context *context;
    const struct key_manager *keys;
    struct tensor_lock *lock;
    struct local_state state; // the averaged tensors, and what the owner has added
    // If this is set, each snapshot is of what the owner answers.
    void (*ask_owner)(void *owner);
    void *owner;

    struct list entries, waiting;
    struct cache_entry *kept; // the entry that stands in for the owner's state, or NULL
    uint64_t generation;      // rises when the state changes other than by a step
    enum {
        CACHE_IDLE,
        CACHE_LOCKING,
        CACHE_ASKING,
        CACHE_COPYING
    } activity;
    struct read_lock_request lock_request;
    bool has_lock;
    struct cache_entry next; // the label of the snapshot that is being made
    int64_t asked_ns;
};

void cache_init(struct snapshot_cache *cache, const struct averaging_context *context, const struct key_manager *keys,
                struct tensor_lock *lock);
void cache_free(struct snapshot_cache *cache);

// Asks for this peer's current state. The lease may be granted within the call.
void cache_lease_current(struct snapshot_cache *cache, struct lease *lease);
// Grants the snapshot with that digest, complete or not, without a callback. False if there is none.
bool cache_lease_digest(struct snapshot_cache *cache, struct lease *lease, struct span digest);
// Ends a lease in any state.
void cache_release(struct snapshot_cache *cache, struct lease *lease);
void cache_refuse_waiting(struct snapshot_cache *cache, const char *refusal);
// Whether waiting leases wait for something that is sure to end, and not for the owner.
bool cache_is_working(const struct snapshot_cache *cache);
// The owner's answer to ask_owner. `state` is NULL after a refusal.
void cache_take_answer(struct snapshot_cache *cache, const struct local_state *state, const char *refusal);
// No existing snapshot is this peer's state any more.
void cache_invalidate(struct snapshot_cache *cache);
// The owner may change its state from now on, so a downloaded one no longer stands in for it.
void cache_drop_kept(struct snapshot_cache *cache);

// Offers the pieces of a snapshot that this peer is downloading, until cache_let_go or cache_adopt.
struct cache_entry *cache_hold(struct snapshot_cache *cache, struct snapshot *snapshot);
void cache_note_piece(struct cache_entry *entry);
void cache_let_go(struct snapshot_cache *cache, struct cache_entry *entry);
// The entry is now this peer's state. With `keeps` it is served in place of the owner's, until cache_drop_kept.
void cache_adopt(struct snapshot_cache *cache, struct cache_entry *entry, bool keeps);
