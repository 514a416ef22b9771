#include "net/dht/gaps.h"

#include <stdlib.h>

#define GAPS_MAX 32

struct gap_search {
    struct dht *dht;
    struct dht_id keys[GAPS_MAX];
    size_t count, calls;
    bool stopped;
    void (*done)(void *context, bool stopped);
    void *context;
};

struct gap_ping {
    struct gap_search *search;
    struct contact to;
};

// The length of the common prefix. It looks at the first 64 bits only, since no swarm has deeper buckets.
static unsigned shared_bits(const struct dht_id *a, const struct dht_id *b)
{
    return (unsigned)__builtin_clzll((dht_id_head(a) ^ dht_id_head(b)) | 1);
}

// `key` is this node's id with one bit flipped. Its gap is all ids that first differ from this node's at that bit.
static bool lies_in_gap(const struct dht *dht, const struct dht_id *key, const struct dht_id *id)
{
    return shared_bits(&dht->routing.own_id, id) == shared_bits(&dht->routing.own_id, key);
}

static void find_gaps(struct gap_search *search)
{
    const struct routing_table *table = &search->dht->routing;
    const struct contact *nearest[DHT_BUCKET_SIZE_MAX];
    size_t count = routing_nearest(table, &table->own_id, NULL, nearest, table->bucket_size);
    // The node already knows every node that is nearer than its farthest neighbour, so no gap lies there.
    unsigned depth = count ? shared_bits(&table->own_id, &nearest[count - 1]->id) : 0;
    for (unsigned bit = 0; bit < MIN(depth, GAPS_MAX); bit++) {
        struct dht_id key = table->own_id;
        key.bytes[bit / 8] ^= 0x80 >> bit % 8;
        routing_nearest(table, &key, NULL, nearest, 1);
        if (!lies_in_gap(search->dht, &key, &nearest[0]->id))
            search->keys[search->count++] = key;
    }
}

static void end_call(struct gap_search *search, enum failure failure)
{
    search->stopped |= failure == FAILURE_STOPPED;
    if (--search->calls > 0)
        return;
    search->done(search->context, search->stopped);
    free(search);
}

static void on_ping_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct gap_ping *call = context;
    struct arena arena = {0};
    struct ping ping;
    bool valid = message && dht_read_ping_reply(&ping, message, &arena);
    node_call_ended(call->search->dht, &call->to, outcome.failure, valid ? &ping.sender : NULL);
    arena_free(&arena);
    end_call(call->search, outcome.failure);
    free(call);
}

static void ping_neighbour(struct gap_search *search, const struct neighbour *neighbour)
{
    struct dht *dht = search->dht;
    struct gap_ping *call = NEW(struct gap_ping);
    *call = (struct gap_ping){search, neighbour->contact};
    search->calls++;
    world_learn_address(dht->world, &call->to.peer, neighbour->address_hint);
    node_call(dht, &call->to.peer, DHT_PING, dht_write_ping(node_sender(dht), false), on_ping_reply, call);
}

static void on_find_reply(void *context, struct outcome outcome, struct payload *message)
{
    struct gap_search *search = context;
    struct arena arena = {0};
    struct find_reply reply;
    bool valid = message && dht_read_find_reply(&reply, message, &arena) && reply.count == search->count;
    for (size_t i = 0; valid && i < reply.count; i++) {
        const struct find_result *result = &reply.results[i];
        if (result->nearest_count &&
            lies_in_gap(search->dht, &search->keys[i], &reply.neighbours[result->nearest[0]].contact.id))
            ping_neighbour(search, &reply.neighbours[result->nearest[0]]);
    }
    arena_free(&arena);
    end_call(search, outcome.failure);
}

void gaps_fill(struct dht *dht, const struct peer_id *initial_peer, void (*done)(void *context, bool stopped),
               void *context)
{
    struct gap_search *search = NEW(struct gap_search);
    *search = (struct gap_search){.dht = dht, .calls = 1, .done = done, .context = context};
    find_gaps(search);
    if (search->count) {
        search->calls++;
        node_call(dht, initial_peer, DHT_FIND, dht_write_find(node_sender(dht), search->keys, search->count, true),
                  on_find_reply, search);
    }
    end_call(search, FAILURE_NONE);
}
