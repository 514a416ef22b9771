// The DHT trial: all peers store and get a few keys. Each value is the serial number of its write, so every result of a
// get can be traced.
#include "net/dht/node.h"
#include "sim/explore/trial.h"

#include <stdlib.h>

#define BATCH_MAX 4
#define SUBKEYS 4
#define PROBE_READERS 3
// These are longer than any trial and any probe, respectively.
#define LASTING_S 1e6
#define PROBE_MARGIN_S 1e3

enum {
    FIRST_DICTIONARY = 4, // the keys before it hold plain values
    MIXED_KEY = 8,        // gets both plain values and subkeys
    PROBE_KEY,
    KEYS
};

struct write {
    uint32_t serial;     // stored as the record's value
    uint8_t key, subkey; // subkey 0 means none; any other is its own msgpack encoding
    double expiration_s;
};

struct write_log {
    struct dht_id keys[KEYS];
    ARRAY(struct write *) writes;
};

struct get {
    struct pending_op op;
    uint8_t keys[KEYS];
    bool latest;
    double due_s[KEYS][SUBKEYS + 1]; // in a probe: the latest expiration that a near replica holds, or 0
};

static void begin(struct trial *trial)
{
    struct write_log *write_log = trial->state = ARENA_ARRAY(&trial->arena, struct write_log, 1);
    for (size_t key = 0; key < KEYS; key++)
        random_bytes(&trial->random, write_log->keys[key].bytes, DHT_ID_BYTES);
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    struct pending_op *op = context;
    struct trial *trial = op->node->trial;
    (void)count;
    if (!pending_op_complete(op) || !trial->is_probing)
        return;
    struct write_log *write_log = trial->state;
    if (verdicts[0] == DHT_STORAGE_FULL)
        write_log->writes.count--;
    else if (verdicts[0] != DHT_STORED)
        violate(trial->run, INVARIANT_RECOVERS, "peer %u cannot store: %s", op->node->number,
                dht_verdict_text(verdicts[0]));
}

static struct dht_record record_write(struct trial_node *node, uint8_t key, double lifetime_s)
{
    struct trial *trial = node->trial;
    struct write_log *write_log = trial->state;
    struct write *write = ARENA_ARRAY(&trial->arena, struct write, 1);
    *write = (struct write){(uint32_t)write_log->writes.count, key, 0, world_unix_time_s(node->world) + lifetime_s};
    if (key == MIXED_KEY ? trial_chance(trial, 0.5) : key >= FIRST_DICTIONARY && key != PROBE_KEY)
        write->subkey = (uint8_t)(1 + random_below(&trial->random, SUBKEYS));
    *ARRAY_APPEND(write_log->writes) = write;
    return (struct dht_record){write_log->keys[key], span_of(&write->subkey, write->subkey != 0),
                               span_of(&write->serial, sizeof write->serial), write->expiration_s};
}

static void store(struct trial_node *node)
{
    struct trial *trial = node->trial;
    struct dht_record records[BATCH_MAX];
    size_t count = 1 + random_below(&trial->random, BATCH_MAX);
    for (size_t i = 0; i < count; i++) {
        uint8_t key = (uint8_t)random_below(&trial->random, PROBE_KEY);
        // A long-lived record supersedes all short-lived ones, so the even keys get only short-lived records.
        double lifetime_s = key % 2 && trial_chance(trial, 0.4) ? LASTING_S : -0.2;
        records[i] = record_write(node, key, lifetime_s + random_exponential(&trial->random, 5));
    }
    dht_store(node->dht, records, count, on_stored, PENDING_OP_BEGIN(node, struct pending_op, "a store"));
}

static uint8_t subkey_of(struct dht_record record)
{
    return record.subkey.size ? record.subkey.data[0] : 0;
}

static void check_entry(struct trial_node *reader, uint8_t key, struct dht_record entry)
{
    const struct write_log *write_log = reader->trial->state;
    uint32_t serial = UINT32_MAX;
    if (entry.value.size == sizeof serial)
        memcpy(&serial, entry.value.data, sizeof serial);
    const struct write *write = serial < write_log->writes.count ? write_log->writes.items[serial] : NULL;
    if (!write || write->key != key || entry.subkey.size > 1 || subkey_of(entry) != write->subkey ||
        entry.expiration_s != write->expiration_s)
        violate(reader->trial->run, INVARIANT_ONLY_STORED, "under key %u, peer %u got what nobody has stored there",
                key, reader->number);
    else if (entry.expiration_s < world_unix_time_s(reader->world))
        violate(reader->trial->run, INVARIANT_NOT_EXPIRED, "under key %u, peer %u got a record that expired %.3f s ago",
                key, reader->number, world_unix_time_s(reader->world) - entry.expiration_s);
}

static void check_found(const struct get *get, uint8_t key, const struct dht_value *value)
{
    struct trial_node *reader = get->op.node;
    for (uint8_t subkey = 0; subkey <= SUBKEYS; subkey++) {
        bool is_found = get->due_s[key][subkey] == 0 || (!get->latest && value->entries.count > 0);
        for (size_t i = 0; i < value->entries.count; i++)
            is_found |= subkey_of(dht_value_at(value, i)) == subkey &&
                        dht_value_at(value, i).expiration_s >= get->due_s[key][subkey];
        if (!is_found)
            violate(reader->trial->run, key == PROBE_KEY ? INVARIANT_RECOVERS : INVARIANT_REPLICA_FOUND,
                    "under key %u, peer %u did not find %s record of subkey %u, though %s", key, reader->number,
                    get->latest ? "the latest" : "any", subkey,
                    key == PROBE_KEY ? "it has just been stored" : "one of the nearest peers holds it");
    }
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    struct get *get = context;
    if (!pending_op_complete(&get->op))
        return;
    for (size_t i = 0; i < count; i++) {
        for (size_t entry = 0; entry < values[i].entries.count; entry++)
            check_entry(get->op.node, get->keys[i], dht_value_at(&values[i], entry));
        check_found(get, get->keys[i], &values[i]);
    }
}

static void start_get(struct get *get, size_t count)
{
    const struct write_log *write_log = get->op.node->trial->state;
    struct dht_id ids[KEYS];
    for (size_t i = 0; i < count; i++)
        ids[i] = write_log->keys[get->keys[i]];
    dht_get(get->op.node->dht, ids, count, get->latest, on_found, get);
}

static void start_operation(struct trial_node *node)
{
    struct trial *trial = node->trial;
    if (trial_chance(trial, 0.4)) {
        store(node);
        return;
    }
    struct get *get = PENDING_OP_BEGIN(node, struct get, "a get");
    size_t count = 1 + random_below(&trial->random, BATCH_MAX);
    for (size_t i = 0; i < count; i++)
        get->keys[i] = (uint8_t)random_below(&trial->random, PROBE_KEY);
    get->latest = trial_chance(trial, 0.5);
    start_get(get, count);
}

static bool serves(const struct trial_node *node)
{
    return trial_node_is_ready(node) && !node->dht->options.client;
}

// Kademlia only guarantees that a lookup reaches the nearest nodes.
static bool is_among_nearest(struct trial *trial, const struct dht_id *key, const struct trial_node *holder)
{
    size_t nearer = 0;
    for (const struct trial_node *other = trial->nodes; other < trial->nodes + trial->params->num_peers; other++)
        nearer += serves(other) && dht_id_nearer(key, &other->dht->routing.own_id, &holder->dht->routing.own_id);
    return nearer < MIN(trial->params->replicas, trial->params->bucket_size);
}

static void look_into_replicas(struct trial *trial, uint8_t key, double due_s[SUBKEYS + 1])
{
    const struct dht_id *id = &((struct write_log *)trial->state)->keys[key];
    for (struct trial_node *holder = trial->nodes; holder < trial->nodes + trial->params->num_peers; holder++) {
        if (!serves(holder) || !is_among_nearest(trial, id, holder))
            continue;
        double now_s = world_unix_time_s(holder->world);
        const struct dht_value *value = storage_read(&holder->dht->storage, id, now_s);
        for (size_t i = 0; value && i < value->entries.count; i++) {
            struct dht_record entry = dht_value_at(value, i);
            if (entry.expiration_s > now_s + PROBE_MARGIN_S && subkey_of(entry) <= SUBKEYS)
                due_s[subkey_of(entry)] = MAX(due_s[subkey_of(entry)], entry.expiration_s);
        }
    }
}

static bool probe(struct trial *trial, unsigned round)
{
    const struct write_log *write_log = trial->state;
    struct trial_node *node = trial_pick_node(trial);
    if (round == 0) {
        struct dht_record record = record_write(node, PROBE_KEY, LASTING_S);
        dht_store(node->dht, &record, 1, on_stored, PENDING_OP_BEGIN(node, struct pending_op, "a store"));
    } else if (round <= PROBE_READERS) {
        struct get *get = PENDING_OP_BEGIN(node, struct get, "a get");
        get->latest = round > 1;
        for (int key = 0; key < KEYS; key++)
            get->keys[key] = (uint8_t)key;
        for (int key = 0; key < MIXED_KEY; key++)
            look_into_replicas(trial, (uint8_t)key, get->due_s[key]);
        const struct write *last =
            write_log->writes.count ? write_log->writes.items[write_log->writes.count - 1] : NULL;
        get->due_s[PROBE_KEY][0] = last && last->key == PROBE_KEY ? last->expiration_s : 0;
        start_get(get, KEYS);
    }
    return round <= PROBE_READERS;
}

static void end(struct trial *trial)
{
    free(((struct write_log *)trial->state)->writes.items);
}

const struct trial_hooks DHT_HOOKS = {.begin = begin, .start_operation = start_operation, .probe = probe, .end = end};
