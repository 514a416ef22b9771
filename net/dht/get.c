#include "net/dht/get.h"

#include "net/dht/cache.h"
#include "net/dht/lookup.h"
#include "net/marks.h"

#include <math.h>
#include <stdlib.h>

// A key that has no sufficient local value, so that other nodes are asked for it.
struct pending_key {
    struct dht_id id;
    struct dht_value *value;
    bool finished;
    bool improved; // another node had an entry that this node lacked
    bool has_lacking;
    struct contact lacking; // the nearest node that answered without a value
};

struct get {
    struct dht *dht;
    struct list in_dht;
    struct get_request request;
    struct dht_value *values; // in the order of the request's keys
    struct dht_id *keys;
    struct pending_key *pending;
    size_t pending_count;
    struct lookup *lookup;
};

static bool suffices(const struct dht_value *value, double sufficient_s)
{
    return value->entries.count > 0 && value->expiration_s >= sufficient_s;
}

static void close_key(struct get *get, uint32_t key)
{
    get->pending[key].finished = true;
    lookup_close_key(get->lookup, key);
}

// Finishes the key in concurrent gets too, if this result satisfies them. hivemind calls this reuse_get_requests.
static void share_result(struct get *get, const struct pending_key *found, double now_s)
{
    double covered_s = MAX(found->value->expiration_s, get->request.sufficient_s);
    LIST_EACH (other, &get->dht->gets, struct get, in_dht) {
        for (uint32_t i = 0; other != get && other->request.sufficient_s <= covered_s && i < other->pending_count;
             i++) {
            if (!other->pending[i].finished && dht_id_equal(&other->pending[i].id, &found->id)) {
                dht_value_merge(other->pending[i].value, found->value, now_s, get->dht->options.key_bytes);
                close_key(other, i);
                mark_reached(MARK_SHARED_GET);
            }
        }
    }
}

static void finish_key(void *context, uint32_t key)
{
    struct get *get = context;
    const struct pending_key *pending = &get->pending[key];
    close_key(get, key);
    if (pending->value->entries.count == 0)
        return;
    double now_s = world_unix_time_s(get->dht->world);
    if (pending->improved && get->dht->options.cache)
        storage_write_value(&get->dht->cache, &pending->id, pending->value, now_s);
    share_result(get, pending, now_s);
}

static void decode(struct dht_value *value, const struct find_result *result, double now_s, size_t limit_bytes)
{
    if (result->type == FOUND_DICTIONARY)
        dht_dictionary_decode(value, result->value, now_s, limit_bytes);
    else if (result->type == FOUND_PLAIN)
        dht_value_write(value, &(struct dht_record){.value = result->value, .expiration_s = result->expiration_s},
                        now_s, limit_bytes);
}

static void on_result(void *context, uint32_t key, const struct contact *from, const struct find_result *result)
{
    struct get *get = context;
    struct pending_key *pending = &get->pending[key];
    if (result->type == FOUND_NOTHING) {
        if (!pending->has_lacking || dht_id_nearer(&pending->id, &from->id, &pending->lacking.id))
            pending->lacking = *from;
        pending->has_lacking = true;
        return;
    }
    // The limit is generous: stock peers hold values of any size, and reading one takes none of this node's storage.
    double now_s = world_unix_time_s(get->dht->world);
    struct dht_value offered = {0};
    decode(&offered, result, now_s, 2 * CALL_MAX_BYTES);
    if (validators_accept_value(get->dht, &pending->id, &offered))
        pending->improved |= dht_value_merge(pending->value, &offered, now_s, 2 * CALL_MAX_BYTES);
    dht_value_clear(&offered);
    if (suffices(pending->value, get->request.sufficient_s))
        finish_key(get, key);
}

static bool should_cache_at_nearest(const struct pending_key *pending)
{
    return pending->improved && pending->has_lacking && pending->value->entries.count > 0;
}

// Caches each value at the nearest node that lacked it, with one call for each such node.
static void cache_at_nearest(struct get *get)
{
    for (size_t first = 0; first < get->pending_count; first++) {
        if (!should_cache_at_nearest(&get->pending[first]))
            continue;
        const struct contact *node = &get->pending[first].lacking;
        struct arena arena = {0};
        ARRAY(struct store_item) items = {0};
        size_t bytes = 0;
        for (struct pending_key *each = &get->pending[first]; each < get->pending + get->pending_count; each++) {
            if (!should_cache_at_nearest(each) || !dht_id_equal(&each->lacking.id, &node->id) ||
                bytes + each->value->bytes > DHT_MESSAGE_VALUE_BYTES)
                continue;
            struct store_item *item = ARRAY_APPEND(items);
            *item = node_item_of(&each->id, each->value, &arena);
            item->in_cache = true;
            bytes += each->value->bytes;
            each->has_lacking = false;
        }
        if (items.count)
            node_send_store(get->dht, node, dht_write_store(node_sender(get->dht), items.items, items.count));
        free(items.items);
        arena_free(&arena);
    }
}

// A validator's `strip` returns a prefix of the value, so each entry is shortened in place.
static void strip(const struct dht *dht, const struct dht_id *key, struct dht_value *value)
{
    for (size_t i = 0; dht->options.validator_count && i < value->entries.count; i++) {
        struct dht_record record = dht_value_at(value, i);
        record.key = *key;
        value->entries.items[i].value_size = (uint32_t)validators_strip(dht, record).size;
    }
}

static void on_looked_up(void *context, const struct lookup *lookup)
{
    struct get *get = context;
    struct dht *dht = get->dht;
    list_remove(&get->in_dht);
    if (dht->options.cache && !lookup_was_stopped(lookup))
        cache_at_nearest(get);
    double now_s = world_unix_time_s(dht->world);
    for (size_t i = 0; i < get->request.count; i++) {
        dht_value_drop_expired(&get->values[i], now_s); // entries may expire while other keys are pending
        strip(dht, &get->keys[i], &get->values[i]);
    }
    if (get->request.done)
        get->request.done(get->request.context, get->values, get->request.count);
    for (size_t i = 0; i < get->request.count; i++)
        dht_value_clear(&get->values[i]);
    free(get->values);
    free(get->keys);
    free(get->pending);
    free(get);
}

// Merges the stored and the cached value into `value`. True if the result is sufficient.
static bool read_locally(struct get *get, const struct dht_id *key, struct dht_value *value, double now_s)
{
    struct dht *dht = get->dht;
    const struct dht_value *stored = storage_read(&dht->storage, key, now_s);
    const struct dht_value *cached = get->request.refreshes_cache ? NULL : storage_read(&dht->cache, key, now_s);
    if (stored)
        dht_value_merge(value, stored, now_s, SIZE_MAX);
    if (cached)
        dht_value_merge(value, cached, now_s, SIZE_MAX);
    if (!suffices(value, get->request.sufficient_s))
        return false;
    if (cached)
        cache_keep_fresh(dht, key, cached->expiration_s);
    return true;
}

void get_start(struct dht *dht, const struct get_request *request)
{
    static const struct lookup_events EVENTS = {on_result, finish_key, on_looked_up};
    struct get *get = NEW(struct get);
    get->dht = dht;
    get->request = *request;
    get->request.keys = get->keys = duplicate(request->keys, request->count * sizeof *request->keys);
    get->values = NEW_ARRAY(struct dht_value, request->count);
    get->pending = NEW_ARRAY(struct pending_key, request->count);
    struct dht_id *ids = NEW_ARRAY(struct dht_id, request->count);
    double now_s = world_unix_time_s(dht->world);
    for (size_t i = 0; i < request->count; i++) {
        if (!read_locally(get, &get->keys[i], &get->values[i], now_s)) {
            ids[get->pending_count] = get->keys[i];
            get->pending[get->pending_count++] = (struct pending_key){.id = get->keys[i], .value = &get->values[i]};
        }
    }
    list_append(&dht->gets, &get->in_dht);
    get->lookup = lookup_start(dht, ids, get->pending_count, &EVENTS, get);
    if (isfinite(request->sufficient_s))
        lookup_seek_first_copies(get->lookup);
    free(ids);
}

void dht_get(struct dht *dht, const struct dht_id *keys, size_t count, bool latest, dht_found_fn *done, void *context)
{
    double sufficient_s = latest ? INFINITY : world_unix_time_s(dht->world);
    get_start(dht, &(struct get_request){keys, count, sufficient_s, false, done, context});
}
