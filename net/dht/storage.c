#include "net/dht/storage.h"

#include "base/keyed_hash.h"

#include <stdlib.h>

#define KEY_OVERHEAD_BYTES 256

static bool has_key(const void *stored, const void *key)
{
    return dht_id_equal(&((const struct stored_value *)stored)->key, key);
}

static void drop(struct storage *storage, struct stored_value *stored)
{
    storage->bytes -= stored->value.bytes + KEY_OVERHEAD_BYTES;
    table_remove(&storage->values, keyed_hash(dht_id_span(&stored->key)), stored);
    heap_remove(&storage->by_expiration, &stored->by_expiration);
    dht_value_clear(&stored->value);
    free(stored);
}

static struct stored_value *first_to_expire(struct storage *storage)
{
    const struct heap_entry *first = heap_first(&storage->by_expiration);
    return first ? CONTAINER_OF(first->node, struct stored_value, by_expiration) : NULL;
}

void storage_drop_expired(struct storage *storage, double now_s)
{
    for (struct stored_value *first; (first = first_to_expire(storage)) && first->value.expiration_s < now_s;)
        drop(storage, first);
}

static struct stored_value *find_live(struct storage *storage, const struct dht_id *key, double now_s)
{
    if (storage->values.count == 0)
        return NULL;
    storage_drop_expired(storage, now_s);
    struct stored_value *stored = table_find(&storage->values, keyed_hash(dht_id_span(key)), has_key, key);
    if (stored) {
        storage->bytes -= stored->value.bytes;
        dht_value_drop_expired(&stored->value, now_s); // never empties it: the latest entry is live
        storage->bytes += stored->value.bytes;
    }
    return stored;
}

const struct dht_value *storage_read(struct storage *storage, const struct dht_id *key, double now_s)
{
    const struct stored_value *stored = find_live(storage, key, now_s);
    return stored ? &stored->value : NULL;
}

enum dht_verdict storage_write(struct storage *storage, const struct dht_record *record, double now_s)
{
    const struct storage_limits *limits = &storage->limits;
    if (record->expiration_s > now_s + limits->lifetime_s)
        return DHT_LIVES_TOO_LONG;
    if (record->subkey.size + record->value.size + DHT_ENTRY_OVERHEAD_BYTES > limits->key_bytes)
        return DHT_TOO_LARGE;
    struct stored_value *stored = find_live(storage, &record->key, now_s);
    struct dht_value value = stored ? stored->value : (struct dht_value){0};
    // A full store still lets a key be renewed at its present size.
    size_t other_bytes = storage->bytes - value.bytes + (stored ? 0 : KEY_OVERHEAD_BYTES);
    size_t room_bytes = limits->evicts ? SIZE_MAX : limits->total_bytes - MIN(other_bytes, limits->total_bytes);
    enum dht_verdict verdict = dht_value_write(&value, record, now_s, MIN(limits->key_bytes, room_bytes));
    if (verdict != DHT_STORED)
        return verdict == DHT_TOO_LARGE && room_bytes < limits->key_bytes ? DHT_STORAGE_FULL : verdict;
    if (!stored) {
        stored = NEW(struct stored_value);
        stored->key = record->key;
        table_add(&storage->values, keyed_hash(dht_id_span(&record->key)), stored);
    }
    stored->value = value;
    storage->bytes = other_bytes + value.bytes;
    heap_set(&storage->by_expiration, &stored->by_expiration, heap_key_of_double(value.expiration_s));
    while (storage->bytes > limits->total_bytes)
        drop(storage, first_to_expire(storage));
    return DHT_STORED;
}

enum dht_verdict storage_write_value(struct storage *storage, const struct dht_id *key, const struct dht_value *value,
                                     double now_s)
{
    enum dht_verdict first_refusal = DHT_STORED;
    for (size_t i = 0; i < value->entries.count; i++) {
        struct dht_record record = dht_value_at(value, i);
        record.key = *key;
        enum dht_verdict verdict = storage_write(storage, &record, now_s);
        first_refusal = first_refusal == DHT_STORED ? verdict : first_refusal;
    }
    return first_refusal;
}

void storage_free(struct storage *storage)
{
    for (struct stored_value *first; (first = first_to_expire(storage));)
        drop(storage, first);
    table_free(&storage->values);
    heap_free(&storage->by_expiration);
}
