#include "net/averaging/state/snapshot_cache.h"

#include "net/averaging/state/capture.h"
#include "net/marks.h"

#include <stdlib.h>

// One for a slow download of an older revision, and one for the newest.
#define SNAPSHOTS_MAX 2
// An owner that has not answered after this long is not sure to.
#define ANSWER_MAX_NS (600 * NS_PER_S)

static bool has_primary_lease(const struct cache_entry *entry)
{
    LIST_EACH (lease, &entry->leases, struct lease, link)
        if (lease->is_primary)
            return true;
    return false;
}

// The owner may write its tensors without a lock, so a snapshot is current only while a download has use for it.
static struct cache_entry *find_current(const struct snapshot_cache *cache)
{
    LIST_EACH (entry, &cache->entries, struct cache_entry, link)
        if (entry->generation == cache->generation && entry->revision == cache->keys->revision &&
            (entry->is_held || has_primary_lease(entry)))
            return entry;
    return NULL;
}

static size_t copy_count(const struct snapshot_cache *cache)
{
    size_t count = 0;
    LIST_EACH (entry, &cache->entries, struct cache_entry, link)
        count += !entry->is_held;
    return count;
}

static void grant_waiting(struct snapshot_cache *cache, struct cache_entry *entry, bool is_new)
{
    if (entry->revision == cache->keys->revision)
        entry->round = cache->keys->round;
    LIST_EACH (lease, &cache->waiting, struct lease, link) {
        if ((lease->awaits_step && cache->lock->writer_is_busy && !is_new) || entry->generation < lease->generation ||
            (entry->generation == lease->generation && entry->revision < lease->revision))
            continue;
        lease->entry = entry;
        list_move_to_end(&entry->leases, &lease->link);
        lease->changed(lease, NULL);
    }
}

static void withdraw_lock_request(struct snapshot_cache *cache)
{
    if (cache->activity != CACHE_LOCKING)
        return;
    list_remove(&cache->lock_request.link);
    cache->activity = CACHE_IDLE;
}

void cache_refuse_waiting(struct snapshot_cache *cache, const char *refusal)
{
    for (struct lease *lease; (lease = LIST_POP(&cache->waiting, struct lease, link));)
        lease->changed(lease, refusal);
    withdraw_lock_request(cache);
}

static struct cache_entry *add_entry(struct snapshot_cache *cache, struct cache_entry label, struct snapshot *snapshot)
{
    struct cache_entry *entry = duplicate(&label, sizeof label);
    entry->snapshot = snapshot_retain(snapshot);
    list_init(&entry->leases);
    list_append(&cache->entries, &entry->link);
    return entry;
}

static void free_if_unused(struct cache_entry *entry)
{
    if (entry->is_held || !list_is_empty(&entry->leases))
        return;
    list_remove(&entry->link);
    snapshot_release(entry->snapshot);
    free(entry);
}

static void serve_waiting(struct snapshot_cache *cache);

static void on_captured(void *owner, struct snapshot *snapshot, const char *error)
{
    struct snapshot_cache *cache = owner;
    cache->activity = CACHE_IDLE;
    if (snapshot) {
        struct cache_entry *entry = add_entry(cache, cache->next, snapshot);
        grant_waiting(cache, entry, true);
        free_if_unused(entry);
    } else {
        cache_refuse_waiting(cache, error);
    }
    bool had_lock = cache->has_lock;
    cache->has_lock = false;
    if (had_lock)
        tensor_unlock_read(cache->lock);
    serve_waiting(cache);
}

static void label_next(struct snapshot_cache *cache)
{
    cache->next = (struct cache_entry){
        .revision = cache->keys->revision, .round = cache->keys->round, .generation = cache->generation};
}

static void on_locked(struct read_lock_request *request)
{
    struct snapshot_cache *cache = CONTAINER_OF(request, struct snapshot_cache, lock_request);
    label_next(cache);
    cache->has_lock = !cache->ask_owner;
    cache->activity = cache->ask_owner ? CACHE_ASKING : CACHE_COPYING;
    if (cache->has_lock) {
        capture_state(cache->context, &cache->state, cache->context->options.state_codec, on_captured, cache);
        return;
    }
    // The owner's code may wait for the thread that steps, so no lock is held for it.
    cache->asked_ns = world_now_ns(cache->context->world);
    cache->ask_owner(cache->owner);
    tensor_unlock_read(cache->lock);
}

void cache_take_answer(struct snapshot_cache *cache, const struct local_state *state, const char *refusal)
{
    if (cache->activity != CACHE_ASKING)
        return;
    cache->activity = CACHE_COPYING;
    if (state)
        capture_state(cache->context, state, cache->context->options.state_codec, on_captured, cache);
    else
        on_captured(cache, NULL, refusal);
}

static void serve_waiting(struct snapshot_cache *cache)
{
    struct cache_entry *current = find_current(cache);
    if (current)
        grant_waiting(cache, current, false);
    if (list_is_empty(&cache->waiting))
        withdraw_lock_request(cache);
    if (list_is_empty(&cache->waiting) || cache->activity != CACHE_IDLE)
        return;
    mark_if(copy_count(cache) >= SNAPSHOTS_MAX, MARK_SNAPSHOT_WAITS);
    if (copy_count(cache) >= SNAPSHOTS_MAX)
        return;
    cache->activity = CACHE_LOCKING;
    tensor_lock_read(cache->lock, &cache->lock_request);
}

void cache_lease_current(struct snapshot_cache *cache, struct lease *lease)
{
    lease->generation = cache->generation;
    lease->revision = cache->keys->revision;
    list_append(&cache->waiting, &lease->link);
    serve_waiting(cache);
}

bool cache_lease_digest(struct snapshot_cache *cache, struct lease *lease, struct span digest)
{
    LIST_EACH (entry, &cache->entries, struct cache_entry, link)
        if (span_equal(digest, span_of(entry->snapshot->digest.bytes, CHECKSUM_BYTES)) &&
            (!lease->entry || entry->snapshot->held_count > lease->entry->snapshot->held_count))
            lease->entry = entry;
    if (lease->entry)
        list_append(&lease->entry->leases, &lease->link);
    return lease->entry != NULL;
}

void cache_release(struct snapshot_cache *cache, struct lease *lease)
{
    list_remove(&lease->link);
    if (lease->entry)
        free_if_unused(lease->entry);
    lease->entry = NULL;
    serve_waiting(cache);
}

bool cache_is_working(const struct snapshot_cache *cache)
{
    if (cache->activity == CACHE_ASKING)
        return world_now_ns(cache->context->world) - cache->asked_ns < ANSWER_MAX_NS;
    return cache->activity != CACHE_LOCKING || cache->lock->writer_is_busy;
}

void cache_drop_kept(struct snapshot_cache *cache)
{
    struct cache_entry *kept = cache->kept;
    cache->kept = NULL;
    if (kept)
        cache_let_go(cache, kept);
}

void cache_invalidate(struct snapshot_cache *cache)
{
    cache->generation++;
    cache_drop_kept(cache);
}

struct cache_entry *cache_hold(struct snapshot_cache *cache, struct snapshot *snapshot)
{
    return add_entry(cache, (struct cache_entry){.is_held = true}, snapshot);
}

void cache_note_piece(struct cache_entry *entry)
{
    LIST_EACH (lease, &entry->leases, struct lease, link)
        lease->changed(lease, NULL);
}

void cache_let_go(struct snapshot_cache *cache, struct cache_entry *entry)
{
    for (struct lease *lease;
         !snapshot_is_complete(entry->snapshot) && (lease = LIST_POP(&entry->leases, struct lease, link));) {
        lease->entry = NULL;
        lease->changed(lease, "it has given up its own download of that state");
    }
    entry->is_held = false;
    entry->fellow_came = NULL;
    free_if_unused(entry);
    serve_waiting(cache);
}

void cache_adopt(struct snapshot_cache *cache, struct cache_entry *entry, bool keeps)
{
    entry->generation = ++cache->generation;
    entry->revision = cache->keys->revision;
    entry->fellow_came = NULL;
    cache_drop_kept(cache);
    cache->kept = keeps ? entry : NULL;
    serve_waiting(cache);
    if (!keeps)
        cache_let_go(cache, entry);
}

void cache_init(struct snapshot_cache *cache, const struct averaging_context *context, const struct key_manager *keys,
                struct tensor_lock *lock)
{
    *cache = (struct snapshot_cache){context, keys, lock, .generation = 1, .lock_request.granted = on_locked};
    local_state_add_averaged(&cache->state, context);
    list_init(&cache->entries);
    list_init(&cache->waiting);
}

void cache_free(struct snapshot_cache *cache)
{
    cache_drop_kept(cache);
    local_state_clear(&cache->state);
}
