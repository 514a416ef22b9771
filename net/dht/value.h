// The value under a DHT key, which is plain or a dictionary of subkeys, and the rule for writes: the latest expiration
// time wins. It matches hivemind's DHTLocalStorage.store and store_subkey.
#pragma once

#include "base/buffer.h"
#include "base/memory.h"
#include "net/dht/id.h"

// One write. The spans are borrowed, and hold msgpack.
struct dht_record {
    struct dht_id key;
    struct span subkey; // empty for a plain value
    struct span value;
    double expiration_s; // Unix time; the record is live up to and including it
};

// The result of a write. These values are sent on the wire between Apiary peers: do not renumber.
enum dht_verdict {
    DHT_STORED,
    DHT_SUPERSEDED,
    DHT_EXPIRED,
    DHT_TOO_LARGE,
    DHT_LIVES_TOO_LONG,
    DHT_STORAGE_FULL,
    DHT_INVALID,
    DHT_MALFORMED,
    DHT_REFUSED, // by a stock peer, which gives no reason
    DHT_NO_ANSWER,
    DHT_VERDICT_COUNT,
};

const char *dht_verdict_text(enum dht_verdict verdict);

struct dht_entry {
    uint8_t *bytes; // the subkey, then the value
    uint32_t subkey_size, value_size;
    uint32_t subkey_hash;
    double expiration_s;
};

// Zero-initialize it for an empty value. A plain value is one entry without a subkey. A dictionary's entries are in
// order of first insertion.
struct dht_value {
    ARRAY(struct dht_entry) entries;
    double expiration_s; // the latest expiration time among the entries
    double earliest_s;   // no entry expires before it
    // Only for a large dictionary: an open-addressing hash set of 1 + index into `entries`, with twice their capacity.
    uint32_t *index;
    size_t bytes; // roughly its size in memory, which exceeds its size on the wire
};

#define DHT_ENTRY_OVERHEAD_BYTES 48

// Refuses a record only if it has expired, is superseded, or would make the value larger than `limit_bytes`.
enum dht_verdict dht_value_write(struct dht_value *value, const struct dht_record *record, double now_s,
                                 size_t limit_bytes);
// Writes all of `other`. True if that changed anything.
bool dht_value_merge(struct dht_value *value, const struct dht_value *other, double now_s, size_t limit_bytes);
void dht_value_drop_expired(struct dht_value *value, double now_s);
void dht_value_clear(struct dht_value *value);

// Returns an entry as a record whose key is unset.
struct dht_record dht_value_at(const struct dht_value *value, size_t index);

// Encodes it as hivemind's DictionaryDHTValue.
void dht_dictionary_encode(struct buffer *bytes, const struct dht_value *dictionary);
// Decodes into an empty value, leaving out expired entries. If the bytes are malformed or exceed the limit, it returns
// false and leaves the value empty.
bool dht_dictionary_decode(struct dht_value *dictionary, struct span bytes, double now_s, size_t limit_bytes);
// Rewrites a subkey in msgpack's shortest form, so that equal subkeys have equal bytes. False if the bytes are not one
// msgpack value, or are one that a stock peer could not use as a key.
bool dht_subkey_normalize(struct buffer *subkey, struct span bytes);

static inline bool dht_value_is_dictionary(const struct dht_value *value)
{
    return value->entries.count > 0 && value->entries.items[0].subkey_size > 0;
}
