#include "net/dht/cache.h"

#include "base/keyed_hash.h"
#include "net/dht/get.h"
#include "net/marks.h"

#include <stdlib.h>

#define REFRESH_AHEAD_S 5.0
#define KEYS_PER_REFRESH 16
#define DUE_KEYS_MAX 65536

struct due_key {
    struct dht_id key;
    struct heap_node by_time;
    double due_s;
};

struct cache_refresh {
    struct table keys;
    struct heap by_time;
    handle timer;
};

static bool has_key(const void *due, const void *key)
{
    return dht_id_equal(&((const struct due_key *)due)->key, key);
}

static struct due_key *first_due(const struct cache_refresh *refresh)
{
    const struct heap_entry *first = heap_first(&refresh->by_time);
    return first ? CONTAINER_OF(first->node, struct due_key, by_time) : NULL;
}

static timer_fn refresh_due_keys;

static void set_timer(struct dht *dht)
{
    struct cache_refresh *refresh = dht->cache_refresh;
    world_cancel(dht->world, refresh->timer);
    if (first_due(refresh))
        refresh->timer = world_after(dht->world, to_ns(first_due(refresh)->due_s - world_unix_time_s(dht->world)),
                                     refresh_due_keys, dht);
}

static void refresh_due_keys(void *context, enum failure failure)
{
    if (failure)
        return;
    struct dht *dht = context;
    struct cache_refresh *refresh = dht->cache_refresh;
    struct dht_id keys[KEYS_PER_REFRESH];
    struct get_request request = {.keys = keys, .refreshes_cache = true};
    double now_s = world_unix_time_s(dht->world);
    for (struct due_key *due; request.count < KEYS_PER_REFRESH && (due = first_due(refresh)) &&
                              due->due_s <= now_s + 1e-3;) { // a timer may be early by the clock's rounding
        // Keep searching until a value turns up that expires later than the cached one.
        const struct dht_value *cached = storage_read(&dht->cache, &due->key, now_s);
        request.sufficient_s = MAX(request.sufficient_s, (cached ? cached->expiration_s : now_s) + 1);
        keys[request.count++] = due->key;
        heap_remove(&refresh->by_time, &due->by_time);
        table_remove(&refresh->keys, keyed_hash(dht_id_span(&due->key)), due);
        free(due);
    }
    mark_if(request.count, MARK_CACHE_REFRESH);
    if (request.count)
        get_start(dht, &request);
    set_timer(dht);
}

static void schedule(struct dht *dht, const struct dht_id *key, double due_s)
{
    if (!dht->cache_refresh)
        dht->cache_refresh = NEW(struct cache_refresh);
    struct cache_refresh *refresh = dht->cache_refresh;
    struct due_key *due = table_find(&refresh->keys, keyed_hash(dht_id_span(key)), has_key, key);
    if (due ? due->due_s <= due_s : refresh->keys.count == DUE_KEYS_MAX)
        return;
    if (!due) {
        due = NEW(struct due_key);
        due->key = *key;
        table_add(&refresh->keys, keyed_hash(dht_id_span(key)), due);
    }
    due->due_s = due_s;
    heap_set(&refresh->by_time, &due->by_time, heap_key_of_double(due_s));
    if (first_due(refresh) == due)
        set_timer(dht);
}

void cache_keep_fresh(struct dht *dht, const struct dht_id *key, double expiration_s)
{
    schedule(dht, key, expiration_s - REFRESH_AHEAD_S);
}

void cache_after_store(struct dht *dht, const struct dht_record *record, enum dht_verdict verdict)
{
    if (!dht->options.cache)
        return;
    double now_s = world_unix_time_s(dht->world);
    const struct dht_value *cached = storage_read(&dht->cache, &record->key, now_s);
    bool outdated = verdict == DHT_SUPERSEDED || verdict == DHT_REFUSED;
    // One subkey is not the whole dictionary. So it only updates a dictionary that is cached already, and the other
    // subkeys are fetched.
    if (cached && (record->subkey.size > 0 || (outdated && cached->expiration_s <= record->expiration_s)))
        schedule(dht, &record->key, now_s);
    if (verdict == DHT_STORED && (cached || record->subkey.size == 0))
        storage_write(&dht->cache, record, now_s);
}

void cache_refresh_free(struct cache_refresh *refresh)
{
    if (!refresh)
        return;
    TABLE_EACH (due, &refresh->keys, struct due_key)
        free(due);
    table_free(&refresh->keys);
    heap_free(&refresh->by_time);
    free(refresh);
}
