#include "net/dht/republish.h"

#include "net/dht/lookup.h"

#include <stdlib.h>

#define KEYS_MAX 16384
#define TOTAL_MAX_BYTES (32 * MIB)

struct republish {
    struct dht *dht;
    ARRAY(struct dht_id) keys;
};

struct copy {
    const struct contact *to;
    uint32_t key;
};

static int compare_copies(const void *a, const void *b)
{
    const struct copy *first = a, *second = b;
    int order = memcmp(&first->to->id, &second->to->id, sizeof first->to->id);
    return order ? order : (first->key > second->key) - (first->key < second->key);
}

// Sends one message with the first copies, which are for one node. Returns how many it has taken.
static size_t send_copies(const struct republish *work, const struct copy *copies, size_t count)
{
    struct dht *dht = work->dht;
    double now_s = world_unix_time_s(dht->world);
    struct arena arena = {0};
    ARRAY(struct store_item) items = {0};
    size_t taken = 0;
    for (size_t bytes = 0;
         taken < count && dht_id_equal(&copies[taken].to->id, &copies->to->id) && bytes < DHT_MESSAGE_VALUE_BYTES / 2;
         taken++) {
        const struct dht_id *key = &work->keys.items[copies[taken].key];
        const struct dht_value *value = storage_read(&dht->storage, key, now_s);
        if (!value)
            continue;
        *ARRAY_APPEND(items) = node_item_of(key, value, &arena);
        bytes += value->bytes;
    }
    if (items.count)
        node_send_store(dht, copies->to, dht_write_store(node_sender(dht), items.items, items.count));
    free(items.items);
    arena_free(&arena);
    return taken;
}

static void on_looked_up(void *context, const struct lookup *lookup)
{
    struct republish *work = context;
    ARRAY(struct copy) copies = {0};
    for (uint32_t key = 0; !lookup_was_stopped(lookup) && key < work->keys.count; key++) {
        const struct contact *to;
        size_t cursor = 0;
        for (unsigned i = 0; i < work->dht->options.replicas && (to = lookup_next_nearest(lookup, key, &cursor)); i++)
            *ARRAY_APPEND(copies) = (struct copy){to, key};
    }
    if (copies.count)
        qsort(copies.items, copies.count, sizeof *copies.items, compare_copies);
    for (size_t sent = 0; sent < copies.count;)
        sent += send_copies(work, copies.items + sent, copies.count - sent);
    free(copies.items);
    free(work->keys.items);
    free(work);
}

void republish(struct dht *dht)
{
    static const struct lookup_events EVENTS = {.done = on_looked_up};
    storage_drop_expired(&dht->storage, world_unix_time_s(dht->world));
    if (dht->storage.values.count == 0)
        return;
    struct republish *work = NEW(struct republish);
    work->dht = dht;
    size_t bytes = 0;
    for (size_t i = 0; i < dht->storage.values.count; i++) {
        const struct stored_value *stored = storage_at(&dht->storage, i);
        if (work->keys.count == KEYS_MAX || bytes + stored->value.bytes > TOTAL_MAX_BYTES)
            continue;
        *ARRAY_APPEND(work->keys) = stored->key;
        bytes += stored->value.bytes;
    }
    lookup_start(dht, work->keys.items, work->keys.count, &EVENTS, work);
}
