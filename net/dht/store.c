// dht_store: writes records to the nodes nearest to their keys. It matches hivemind's DHTNode.store_many.
//
//   state     message    deadline         what happens
//   -----     -------    --------         ------------
//   checking  none       none             Records are signed. One that is malformed, expired, too long-lived, too large
//                                         or invalid gets its verdict here.
//   looking   rpc_find   see lookup.h     One lookup finds the nearest nodes of all keys.
//   storing   rpc_store  call_timeout_ns  Each key goes to its `replicas` nearest nodes, which may include this one. If
//                                         a call fails, the next nearest node takes that one's place.
//   done      none       none             A record counts as stored if a replica accepted it, and no more replicas had
//                                         a later record than accepted it.
//
// Unlike in hivemind, a replica gets all of its records in one call (or one for each MiB or so), a refusal has a
// reason, and a client is never a replica.
#include "base/keyed_hash.h"
#include "net/dht/cache.h"
#include "net/dht/lookup.h"
#include "net/marks.h"

#include <stdlib.h>

#define NO_ITEM SIZE_MAX

struct item {
    struct dht_record record; // as it is stored, with any signature
    size_t next_of_key;
    unsigned acceptances, supersessions;
    enum dht_verdict refusal;
};

struct replica {
    struct contact contact;
    bool failed;
    ARRAY(struct stored_key *) queued; // the keys for its next call
};

struct stored_key {
    struct dht_id id;
    size_t first_item, last_item;
    struct replica **nearest; // NULL stands for this node
    size_t nearest_count, next_nearest;
    unsigned wanted; // how many more replicas must be asked
};

struct store {
    struct dht *dht;
    struct arena arena;
    struct item *items;
    size_t item_count;
    ARRAY(struct stored_key *) keys;
    ARRAY(struct replica *) replicas;
    struct table replicas_by_id;
    size_t calls;
    bool stopped;
    dht_stored_fn *done;
    void *context;
};

struct store_call {
    struct store *store;
    struct replica *replica;
    ARRAY(size_t) items;
    ARRAY(struct stored_key *) keys;
};

// Compares a stored_key or a replica, since both start with an id.
static bool starts_with_id(const void *item, const void *id)
{
    return dht_id_equal(item, id);
}

static void count_verdict(struct item *item, enum dht_verdict verdict)
{
    mark_if(verdict == DHT_STORAGE_FULL, MARK_STORAGE_FULL);
    item->acceptances += verdict == DHT_STORED;
    item->supersessions += verdict == DHT_SUPERSEDED || verdict == DHT_REFUSED;
    if (verdict != DHT_STORED)
        item->refusal = MIN(item->refusal, verdict); // lower verdicts are more specific
}

static void finish(struct store *store)
{
    enum dht_verdict *verdicts = ARENA_ARRAY(&store->arena, enum dht_verdict, store->item_count);
    for (size_t i = 0; i < store->item_count; i++) {
        const struct item *item = &store->items[i];
        // One acceptance is not enough: a replica that has just joined accepts a record that the others know to be
        // outdated.
        verdicts[i] = item->acceptances > 0 && item->acceptances >= item->supersessions ? DHT_STORED : item->refusal;
        if (!store->stopped)
            cache_after_store(store->dht, &item->record, verdicts[i]);
    }
    store->done(store->context, verdicts, store->item_count);
    table_free(&store->replicas_by_id);
    free(store->replicas.items);
    free(store->keys.items);
    arena_free(&store->arena);
    free(store);
}

static void on_reply(void *context, struct outcome outcome, struct payload *message);

// Takes keys off the replica's queue until one message is full.
static void start_call(struct store *store, struct replica *replica)
{
    struct store_call *call = NEW(struct store_call);
    *call = (struct store_call){.store = store, .replica = replica};
    ARRAY(struct store_item) items = {0};
    for (size_t bytes = 0; replica->queued.count > 0 && bytes < DHT_MESSAGE_VALUE_BYTES / 2;) {
        struct stored_key *key = *ARRAY_APPEND(call->keys) = replica->queued.items[--replica->queued.count];
        for (size_t i = key->first_item; i != NO_ITEM; i = store->items[i].next_of_key) {
            const struct dht_record *record = &store->items[i].record;
            *ARRAY_APPEND(call->items) = i;
            *ARRAY_APPEND(items) = (struct store_item){.record = *record};
            bytes += record->subkey.size + record->value.size + DHT_ENTRY_OVERHEAD_BYTES;
        }
    }
    store->calls++;
    node_call(store->dht, &replica->contact.peer, DHT_STORE,
              dht_write_store(node_sender(store->dht), items.items, items.count), on_reply, call);
    free(items.items);
}

static void assign_replicas(struct store *store, struct stored_key *key)
{
    while (key->wanted > 0 && key->next_nearest < key->nearest_count) {
        struct replica *replica = key->nearest[key->next_nearest++];
        if (replica && replica->failed)
            continue;
        key->wanted--;
        if (replica)
            *ARRAY_APPEND(replica->queued) = key;
        for (size_t i = key->first_item; !replica && i != NO_ITEM; i = store->items[i].next_of_key)
            count_verdict(&store->items[i], storage_write(&store->dht->storage, &store->items[i].record,
                                                          world_unix_time_s(store->dht->world)));
    }
}

static void send_to_replicas(struct store *store, struct stored_key *const *keys, size_t count)
{
    for (size_t i = 0; !store->stopped && i < count; i++)
        assign_replicas(store, keys[i]);
    for (size_t i = 0; count > 0 && i < store->replicas.count; i++) {
        struct replica *replica = store->replicas.items[i];
        while (replica->queued.count > 0)
            start_call(store, replica);
        free(replica->queued.items);
        replica->queued.items = NULL;
        replica->queued.capacity = 0;
    }
    if (store->calls == 0)
        finish(store);
}

static void on_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct store_call *call = context;
    struct store *store = call->store;
    struct arena arena = {0};
    struct store_reply reply;
    bool valid = message && dht_read_store_reply(&reply, message, &arena) && reply.count == call->items.count;
    node_call_ended(store->dht, &call->replica->contact, outcome.failure, valid ? &reply.sender : NULL);
    for (size_t i = 0; valid && i < reply.count; i++)
        count_verdict(&store->items[call->items.items[i]], reply.verdicts[i]);
    for (size_t i = 0; !valid && i < call->keys.count; i++)
        call->keys.items[i]->wanted++;
    mark_if(!valid && outcome.failure != FAILURE_STOPPED, MARK_SPARE_REPLICA);
    call->replica->failed |= !valid;
    store->stopped |= outcome.failure == FAILURE_STOPPED;
    store->calls--;
    send_to_replicas(store, call->keys.items, valid ? 0 : call->keys.count);
    arena_free(&arena);
    free(call->items.items);
    free(call->keys.items);
    free(call);
}

static struct replica *replica_for(struct store *store, const struct contact *contact)
{
    struct replica *replica =
        table_find(&store->replicas_by_id, keyed_hash(dht_id_span(&contact->id)), starts_with_id, &contact->id);
    if (!replica) {
        replica = *ARRAY_APPEND(store->replicas) = ARENA_ARRAY(&store->arena, struct replica, 1);
        replica->contact = *contact;
        table_add(&store->replicas_by_id, keyed_hash(dht_id_span(&contact->id)), replica);
    }
    return replica;
}

static void list_nearest(struct store *store, const struct lookup *lookup, uint32_t position)
{
    struct dht *dht = store->dht;
    struct stored_key *key = store->keys.items[position];
    bool self_is_unlisted = !dht->options.client; // a client is no replica, since nobody can read from it
    key->nearest = ARENA_ARRAY(&store->arena, struct replica *, dht->options.bucket_size + 2);
    const struct contact *contact;
    for (size_t cursor = 0;
         key->nearest_count < dht->options.bucket_size && (contact = lookup_next_nearest(lookup, position, &cursor));) {
        if (self_is_unlisted && dht_id_nearer(&key->id, &dht->routing.own_id, &contact->id)) {
            key->nearest_count++;
            self_is_unlisted = false;
        }
        key->nearest[key->nearest_count++] = replica_for(store, contact);
    }
    key->nearest_count += self_is_unlisted;
}

static void on_looked_up(void *context, const struct lookup *lookup)
{
    struct store *store = context;
    store->stopped = lookup_was_stopped(lookup);
    for (uint32_t i = 0; i < store->keys.count; i++)
        list_nearest(store, lookup, i);
    send_to_replicas(store, store->keys.items, store->keys.count);
}

// Copies and signs the record into `item`. Any verdict but DHT_STORED means that it is not worth sending.
static enum dht_verdict prepare(struct store *store, struct item *item, const struct dht_record *record, double now_s)
{
    struct dht *dht = store->dht;
    struct buffer subkey = {0};
    bool usable = record->subkey.size == 0 || dht_subkey_normalize(&subkey, record->subkey);
    item->record = (struct dht_record){record->key, arena_copy(&store->arena, buffer_span(&subkey)),
                                       arena_copy(&store->arena, record->value), record->expiration_s};
    buffer_free(&subkey);
    if (!usable)
        return DHT_MALFORMED;
    item->record.value = validators_sign(dht, item->record, &store->arena);
    if (!(record->expiration_s >= now_s))
        return DHT_EXPIRED;
    if (record->expiration_s > now_s + dht->options.lifetime_limit_s)
        return DHT_LIVES_TOO_LONG;
    if (item->record.subkey.size + item->record.value.size + DHT_ENTRY_OVERHEAD_BYTES > dht->options.key_bytes)
        return DHT_TOO_LARGE;
    return validators_accept(dht, item->record) ? DHT_STORED : DHT_INVALID;
}

static void group_by_key(struct store *store, struct table *keys, size_t index)
{
    const struct dht_id *id = &store->items[index].record.key;
    struct stored_key *key = table_find(keys, keyed_hash(dht_id_span(id)), starts_with_id, id);
    if (key) {
        store->items[key->last_item].next_of_key = index;
        key->last_item = index;
        return;
    }
    key = *ARRAY_APPEND(store->keys) = ARENA_ARRAY(&store->arena, struct stored_key, 1);
    *key =
        (struct stored_key){.id = *id, .first_item = index, .last_item = index, .wanted = store->dht->options.replicas};
    table_add(keys, keyed_hash(dht_id_span(id)), key);
}

void dht_store(struct dht *dht, const struct dht_record *records, size_t count, dht_stored_fn *done, void *context)
{
    static const struct lookup_events EVENTS = {.done = on_looked_up};
    struct store *store = NEW(struct store);
    *store = (struct store){.dht = dht, .item_count = count, .done = done, .context = context};
    store->items = ARENA_ARRAY(&store->arena, struct item, count);
    struct table keys = {0};
    double now_s = world_unix_time_s(dht->world);
    for (size_t i = 0; i < count; i++) {
        struct item *item = &store->items[i];
        enum dht_verdict local_verdict = prepare(store, item, &records[i], now_s);
        item->next_of_key = NO_ITEM;
        item->refusal = local_verdict == DHT_STORED ? DHT_NO_ANSWER : local_verdict;
        if (local_verdict == DHT_STORED)
            group_by_key(store, &keys, i);
    }
    table_free(&keys);
    struct dht_id *ids = ARENA_ARRAY(&store->arena, struct dht_id, store->keys.count);
    for (size_t i = 0; i < store->keys.count; i++)
        ids[i] = store->keys.items[i]->id;
    lookup_start(dht, ids, store->keys.count, &EVENTS, store);
}
