// A node's bounded local storage of records, and the place where they expire. A node has two: its main storage and its
// cache. It matches hivemind's DHTLocalStorage and TimedStorage.
//
// No timer fires at a record's expiration time. storage_drop_expired removes expired keys before each read and write,
// and in each round of upkeep. The expired subkeys of a live dictionary go when its key is next used
// (dht_value_drop_expired).
#pragma once

#include "base/heap.h"
#include "base/table.h"
#include "net/dht/value.h"

struct storage_limits {
    size_t total_bytes, key_bytes;
    double lifetime_s;
    bool evicts; // when full, evict the keys that expire first instead of refusing the write
};

struct stored_value {
    struct dht_id key;
    struct dht_value value;
    struct heap_node by_expiration;
};

// Set the limits and zero the rest.
struct storage {
    struct storage_limits limits;
    struct table values; // of struct stored_value
    struct heap by_expiration;
    size_t bytes;
};

// The values have indices up to storage->values.count, in an order that depends only on the writes so far.
static inline const struct stored_value *storage_at(const struct storage *storage, size_t index)
{
    return CONTAINER_OF(storage->by_expiration.entries.items[index].node, struct stored_value, by_expiration);
}

enum dht_verdict storage_write(struct storage *storage, const struct dht_record *record, double now_s);
// Writes every entry, even after one is refused, and returns the first refusal.
enum dht_verdict storage_write_value(struct storage *storage, const struct dht_id *key, const struct dht_value *value,
                                     double now_s);
// Returns the key's unexpired entries, or NULL. The pointer is valid until the storage is next used.
const struct dht_value *storage_read(struct storage *storage, const struct dht_id *key, double now_s);
// Removes every key whose entries have all expired before `now_s`.
void storage_drop_expired(struct storage *storage, double now_s);
void storage_free(struct storage *storage);
