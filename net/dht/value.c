#include "net/dht/value.h"

#include "base/keyed_hash.h"
#include "net/wire/pack.h"

#include <math.h>

// With fewer entries a linear search is quicker. With 40,000, a remote peer could make linear searches take seconds.
#define INDEXED_MIN_ENTRIES 64

static const char *const VERDICTS[DHT_VERDICT_COUNT] = {
    [DHT_STORED] = "stored",
    [DHT_SUPERSEDED] = "the key holds a record that expires no earlier, and the latest expiration wins",
    [DHT_EXPIRED] = "the record had expired before it was stored",
    [DHT_TOO_LARGE] = "the key would hold more bytes than a peer accepts for one key",
    [DHT_LIVES_TOO_LONG] = "the record expires later than a peer accepts",
    [DHT_STORAGE_FULL] = "the storage of the peers nearest to the key is full",
    [DHT_INVALID] = "a validator rejected the record, for example for its signature",
    [DHT_MALFORMED] = "the key, subkey or dictionary is malformed",
    [DHT_REFUSED] = "stock peers refused it and gave no reason; most often they hold a later record",
    [DHT_NO_ANSWER] = "none of the peers nearest to the key answered",
};

const char *dht_verdict_text(enum dht_verdict verdict)
{
    return VERDICTS[verdict];
}

static size_t entry_bytes(const struct dht_entry *entry)
{
    return (size_t)entry->subkey_size + entry->value_size + DHT_ENTRY_OVERHEAD_BYTES;
}

struct dht_record dht_value_at(const struct dht_value *value, size_t index)
{
    const struct dht_entry *entry = &value->entries.items[index];
    return (struct dht_record){.subkey = span_of(entry->bytes, entry->subkey_size),
                               .value = span_of(entry->bytes + entry->subkey_size, entry->value_size),
                               .expiration_s = entry->expiration_s};
}

void dht_value_clear(struct dht_value *value)
{
    for (size_t i = 0; i < value->entries.count; i++)
        free(value->entries.items[i].bytes);
    free(value->entries.items);
    free(value->index);
    *value = (struct dht_value){0};
}

static bool has_subkey(const struct dht_entry *entry, struct span subkey, uint32_t hash)
{
    return entry->subkey_hash == hash && span_equal(span_of(entry->bytes, entry->subkey_size), subkey);
}

static uint32_t *slot_of(const struct dht_value *value, struct span subkey, uint32_t hash)
{
    size_t slots = 2 * value->entries.capacity, slot = hash % slots;
    while (value->index[slot] && !has_subkey(&value->entries.items[value->index[slot] - 1], subkey, hash))
        slot = (slot + 1) % slots;
    return &value->index[slot];
}

static void index_entry(struct dht_value *value, size_t position)
{
    const struct dht_entry *entry = &value->entries.items[position];
    *slot_of(value, span_of(entry->bytes, entry->subkey_size), entry->subkey_hash) = (uint32_t)position + 1;
}

static void rebuild_index(struct dht_value *value)
{
    free(value->index);
    value->index = value->entries.count < INDEXED_MIN_ENTRIES ? NULL : NEW_ARRAY(uint32_t, 2 * value->entries.capacity);
    for (size_t i = 0; value->index && i < value->entries.count; i++)
        index_entry(value, i);
}

void dht_value_drop_expired(struct dht_value *value, double now_s)
{
    if (value->earliest_s >= now_s)
        return;
    size_t kept = 0;
    value->earliest_s = INFINITY;
    for (size_t i = 0; i < value->entries.count; i++) {
        struct dht_entry *entry = &value->entries.items[i];
        if (entry->expiration_s >= now_s) {
            value->earliest_s = MIN(value->earliest_s, entry->expiration_s);
            value->entries.items[kept++] = *entry;
        } else {
            value->bytes -= entry_bytes(entry);
            free(entry->bytes);
        }
    }
    value->entries.count = kept;
    rebuild_index(value);
    if (kept == 0)
        dht_value_clear(value);
}

static struct dht_entry *find_entry(struct dht_value *value, struct span subkey, uint32_t hash)
{
    if (value->index) {
        uint32_t found = *slot_of(value, subkey, hash);
        return found ? &value->entries.items[found - 1] : NULL;
    }
    for (size_t i = 0; i < value->entries.count; i++)
        if (has_subkey(&value->entries.items[i], subkey, hash))
            return &value->entries.items[i];
    return NULL;
}

enum dht_verdict dht_value_write(struct dht_value *value, const struct dht_record *record, double now_s,
                                 size_t limit_bytes)
{
    if (!(record->expiration_s >= now_s)) // also for NaN
        return DHT_EXPIRED;
    size_t bytes = record->subkey.size + record->value.size + DHT_ENTRY_OVERHEAD_BYTES;
    uint32_t hash = record->subkey.size ? (uint32_t)keyed_hash(record->subkey) : 0;
    bool joins = record->subkey.size > 0 && dht_value_is_dictionary(value);
    struct dht_entry *entry = joins ? find_entry(value, record->subkey, hash) : NULL;
    if (joins ? entry && entry->expiration_s >= record->expiration_s
              : value->entries.count > 0 && value->expiration_s >= record->expiration_s)
        return DHT_SUPERSEDED;
    size_t remaining_bytes = joins ? value->bytes - (entry ? entry_bytes(entry) : 0) : 0;
    if (bytes > limit_bytes || remaining_bytes > limit_bytes - bytes)
        return DHT_TOO_LARGE;

    uint8_t *copy = allocate(record->subkey.size + record->value.size);
    if (record->subkey.size)
        memcpy(copy, record->subkey.data, record->subkey.size);
    if (record->value.size)
        memcpy(copy + record->subkey.size, record->value.data, record->value.size);
    if (!joins)
        dht_value_clear(value);
    size_t capacity = value->entries.capacity;
    if (entry)
        free(entry->bytes);
    else
        entry = ARRAY_APPEND(value->entries);
    *entry = (struct dht_entry){copy, (uint32_t)record->subkey.size, (uint32_t)record->value.size, hash,
                                record->expiration_s};
    if (value->index && value->entries.capacity == capacity)
        index_entry(value, (size_t)(entry - value->entries.items));
    else
        rebuild_index(value);
    value->bytes = remaining_bytes + bytes;
    value->earliest_s = joins ? MIN(value->earliest_s, record->expiration_s) : record->expiration_s;
    value->expiration_s = joins ? MAX(value->expiration_s, record->expiration_s) : record->expiration_s;
    return DHT_STORED;
}

bool dht_value_merge(struct dht_value *value, const struct dht_value *other, double now_s, size_t limit_bytes)
{
    // A dictionary that expires later replaces a plain value, and brings even those entries that expire before the
    // plain value.
    if (!dht_value_is_dictionary(value) && other->expiration_s > value->expiration_s && other->expiration_s >= now_s)
        dht_value_clear(value);
    bool changed = false;
    for (size_t i = 0; i < other->entries.count; i++) {
        struct dht_record record = dht_value_at(other, i);
        changed |= dht_value_write(value, &record, now_s, limit_bytes) == DHT_STORED;
    }
    return changed;
}

void dht_dictionary_encode(struct buffer *bytes, const struct dht_value *dictionary)
{
    msgpack_packer packer = pack_into(bytes);
    size_t start = bytes->size;
    msgpack_pack_array(&packer, 3);
    msgpack_pack_double(&packer, INFINITY); // hivemind's maxsize
    msgpack_pack_double(&packer, dictionary->expiration_s);
    msgpack_pack_array(&packer, dictionary->entries.count);
    for (size_t i = 0; i < dictionary->entries.count; i++) {
        struct dht_record entry = dht_value_at(dictionary, i);
        msgpack_pack_array(&packer, 3);
        buffer_append(bytes, entry.subkey);
        pack_binary(bytes, entry.value);
        msgpack_pack_double(&packer, entry.expiration_s);
    }
    pack_wrap(bytes, start, PACK_DICTIONARY);
}

static bool pack_subkey(struct buffer *subkey, const msgpack_object *object)
{
    msgpack_packer packer = pack_into(subkey);
    subkey->size = 0;
    return object->type != MSGPACK_OBJECT_NIL && object->type != MSGPACK_OBJECT_ARRAY &&
           object->type != MSGPACK_OBJECT_MAP && msgpack_pack_object(&packer, *object) == 0;
}

bool dht_subkey_normalize(struct buffer *subkey, struct span bytes)
{
    msgpack_unpacked value;
    if (!unpack_value(&value, bytes))
        return false;
    bool usable = pack_subkey(subkey, &value.data);
    msgpack_unpacked_destroy(&value);
    return usable;
}

static bool decode_entries(struct dht_value *dictionary, const msgpack_object_array *entries, double now_s,
                           size_t limit_bytes)
{
    struct buffer subkey = {0};
    bool valid = true;
    for (size_t i = 0; valid && i < entries->size; i++) {
        const msgpack_object *entry = &entries->ptr[i];
        const msgpack_object *parts =
            entry->type == MSGPACK_OBJECT_ARRAY && entry->via.array.size == 3 ? entry->via.array.ptr : NULL;
        struct dht_record record = {0};
        valid = parts && pack_subkey(&subkey, &parts[0]) && parts[1].type == MSGPACK_OBJECT_BIN &&
                unpack_number(&parts[2], &record.expiration_s);
        if (valid) {
            record.subkey = buffer_span(&subkey);
            record.value = unpack_span(&parts[1]);
            valid = dht_value_write(dictionary, &record, now_s, limit_bytes) != DHT_TOO_LARGE;
        }
    }
    buffer_free(&subkey);
    return valid;
}

bool dht_dictionary_decode(struct dht_value *dictionary, struct span bytes, double now_s, size_t limit_bytes)
{
    msgpack_unpacked outer, inner;
    if (!unpack_value(&outer, bytes))
        return false;
    bool valid = unpack_array_in(&inner, &outer.data, PACK_DICTIONARY);
    if (valid) {
        const msgpack_object_array *fields = &inner.data.via.array;
        valid = fields->size == 3 && fields->ptr[2].type == MSGPACK_OBJECT_ARRAY &&
                decode_entries(dictionary, &fields->ptr[2].via.array, now_s, limit_bytes);
        msgpack_unpacked_destroy(&inner);
    }
    msgpack_unpacked_destroy(&outer);
    if (!valid)
        dht_value_clear(dictionary);
    return valid;
}
