#include "net/dht/routing.h"

#include <stdlib.h>

void routing_init(struct routing_table *table, const struct dht_id *own_id, unsigned bucket_size, unsigned depth_modulo,
                  unsigned replacement_limit)
{
    *table = (struct routing_table){.own_id = *own_id,
                                    .bucket_size = (uint16_t)bucket_size,
                                    .depth_modulo = (uint16_t)depth_modulo,
                                    .replacement_limit = (uint16_t)replacement_limit};
    *ARRAY_APPEND(table->buckets) = (struct bucket){0};
}

void routing_free(struct routing_table *table)
{
    for (size_t i = 0; i < table->buckets.count; i++) {
        free(table->buckets.items[i].nodes.items);
        free(table->buckets.items[i].replacements.items);
    }
    free(table->buckets.items);
}

static struct bucket *bucket_for(const struct routing_table *table, const struct dht_id *id)
{
    static const struct dht_id ZERO = {0}; // the distance from zero is the numeric order
    size_t low = 0, high = table->buckets.count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (dht_id_nearer(&ZERO, id, &table->buckets.items[middle].lower))
            high = middle;
        else
            low = middle;
    }
    return &table->buckets.items[low];
}

struct span routing_bucket_nodes(const struct routing_table *table, const struct dht_id *id)
{
    const struct bucket_entries *nodes = &bucket_for(table, id)->nodes;
    return span_of(nodes->items, MIN(nodes->count + 1, nodes->capacity) * sizeof *nodes->items);
}

static struct bucket_entry *find(const struct bucket_entries *entries, const struct dht_id *id)
{
    for (size_t i = entries->count; i-- > 0;)
        if (dht_id_equal(&entries->items[i].contact.id, id))
            return &entries->items[i];
    return NULL;
}

static void append(struct bucket_entries *entries, struct bucket_entry entry)
{
    if (entries->count == entries->capacity) {
        entries->capacity += 4; // most buckets of most tables stay small, and a large swarm has many tables
        entries->items = reallocate(entries->items, entries->capacity * sizeof entry);
    }
    entries->items[entries->count++] = entry;
}

static struct bucket_entry take(struct bucket_entries *entries, struct bucket_entry *entry)
{
    struct bucket_entry taken = *entry;
    entries->count--;
    memmove(entry, entry + 1, (size_t)(entries->items + entries->count - entry) * sizeof *entry);
    return taken;
}

// True if the node went into the bucket, and false if it became a replacement.
static bool insert(struct routing_table *table, struct bucket *bucket, struct bucket_entry entry)
{
    if (bucket->nodes.count < table->bucket_size) {
        append(&bucket->nodes, entry);
        table->node_count++;
        return true;
    }
    if (bucket->replacements.count == table->replacement_limit)
        take(&bucket->replacements, bucket->replacements.items);
    append(&bucket->replacements, entry);
    return false;
}

static bool may_split(const struct routing_table *table, const struct bucket *bucket)
{
    return bucket->depth < DHT_ID_BITS &&
           (bucket->depth % table->depth_modulo != 0 || bucket_for(table, &table->own_id) == bucket);
}

static void split(struct routing_table *table, size_t index)
{
    struct bucket old = table->buckets.items[index];
    (void)ARRAY_APPEND(table->buckets);
    struct bucket *halves = &table->buckets.items[index];
    memmove(halves + 1, halves, (table->buckets.count - 1 - index) * sizeof old);
    halves[0] = halves[1] =
        (struct bucket){.lower = old.lower, .depth = (uint16_t)(old.depth + 1), .seen_ns = old.seen_ns};
    halves[1].lower.bytes[old.depth / 8] |= (uint8_t)(0x80 >> old.depth % 8);
    table->node_count -= old.nodes.count;
    const struct bucket_entries *lists[] = {&old.nodes, &old.replacements};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (size_t i = 0; i < lists[list]->count; i++)
            insert(table, &halves[dht_id_bit(&lists[list]->items[i].contact.id, old.depth)], lists[list]->items[i]);
        free(lists[list]->items);
    }
}

bool routing_knows(struct routing_table *table, const struct dht_id *id)
{
    const struct bucket *bucket = bucket_for(table, id);
    return find(&bucket->nodes, id) || find(&bucket->replacements, id);
}

const struct contact *routing_add(struct routing_table *table, const struct contact *contact, int64_t now_ns)
{
    struct bucket *bucket = bucket_for(table, &contact->id);
    bucket->seen_ns = now_ns;
    struct bucket_entry *known = find(&bucket->nodes, &contact->id);
    if (known) {
        // Any peer can claim any node id, so the peer that is listed keeps the id until it fails to answer.
        if (peer_id_equal(&known->contact.peer, &contact->peer))
            append(&bucket->nodes, (struct bucket_entry){.contact = take(&bucket->nodes, known).contact});
        return NULL;
    }
    known = find(&bucket->replacements, &contact->id);
    if (known)
        take(&bucket->replacements, known);
    if (insert(table, bucket, (struct bucket_entry){.contact = *contact}))
        return NULL;
    while (may_split(table, bucket)) {
        split(table, (size_t)(bucket - table->buckets.items));
        bucket = bucket_for(table, &contact->id);
        if (find(&bucket->nodes, &contact->id))
            return NULL;
    }
    for (struct bucket_entry *entry = bucket->nodes.items; entry < bucket->nodes.items + bucket->nodes.count; entry++) {
        if (!entry->being_pinged) {
            entry->being_pinged = true;
            return &entry->contact;
        }
    }
    return NULL;
}

void routing_remove(struct routing_table *table, const struct contact *contact)
{
    struct bucket *bucket = bucket_for(table, &contact->id);
    struct bucket_entry *entry = find(&bucket->replacements, &contact->id);
    if (entry && peer_id_equal(&entry->contact.peer, &contact->peer))
        take(&bucket->replacements, entry);
    entry = find(&bucket->nodes, &contact->id);
    if (!entry || !peer_id_equal(&entry->contact.peer, &contact->peer))
        return;
    take(&bucket->nodes, entry);
    table->node_count--;
    if (bucket->replacements.count)
        insert(table, bucket, bucket->replacements.items[--bucket->replacements.count]);
}

struct nearest_search {
    const struct dht_id *target, *excluded;
    const struct contact **nearest;
    size_t count, limit;
};

// Appends the bucket's nodes, nearest first. All of them are farther than those gathered before.
static void gather_bucket(struct nearest_search *search, const struct bucket *bucket)
{
    // Ranking by counting has no branch to mispredict, and reading all ids first lets their cache misses overlap.
    const struct bucket_entry *entries = bucket->nodes.items;
    uint64_t target = dht_id_head(search->target);
    int32_t distances[DHT_BUCKET_SIZE_MAX]; // the top 31 bits, which every vector unit can compare
    const struct contact *ranked[DHT_BUCKET_SIZE_MAX];
    size_t count = bucket->nodes.count;
    for (size_t i = 0; i < count; i++) {
        distances[i] = (int32_t)((dht_id_head(&entries[i].contact.id) ^ target) >> 33);
        ranked[i] = NULL;
    }
    for (size_t i = 0; i < count; i++) {
        const struct contact *contact = &entries[i].contact;
        uint32_t rank = 0;
        for (size_t j = 0; j < count; j++)
            rank += distances[j] < distances[i];
        for (; ranked[rank]; rank++) { // break ties in those 31 bits
            if (dht_id_nearer(search->target, &contact->id, &ranked[rank]->id)) {
                const struct contact *farther = ranked[rank];
                ranked[rank] = contact;
                contact = farther;
            }
        }
        ranked[rank] = contact;
    }
    for (size_t i = 0; i < count && search->count < search->limit; i++)
        if (!search->excluded || !dht_id_equal(&ranked[i]->id, search->excluded))
            search->nearest[search->count++] = ranked[i];
}

// The buckets are the leaves of a binary tree; those from `first` to `end` are the subtree at that depth.
static void gather(struct nearest_search *search, const struct bucket *first, const struct bucket *end, unsigned depth)
{
    if (search->count == search->limit)
        return;
    for (const struct bucket *bucket = first; end - first <= 2 && bucket < end; bucket++)
        prefetch(bucket->nodes.items, bucket->nodes.count * sizeof(struct bucket_entry));
    if (end - first == 1) {
        gather_bucket(search, first);
        return;
    }
    const struct bucket *low = first, *middle = end - 1;
    while (middle - low > 1) {
        const struct bucket *probe = low + (middle - low) / 2;
        *(dht_id_bit(&probe->lower, depth) ? &middle : &low) = probe;
    }
    bool upper_first = dht_id_bit(search->target, depth);
    gather(search, upper_first ? middle : first, upper_first ? end : middle, depth + 1);
    gather(search, upper_first ? first : middle, upper_first ? middle : end, depth + 1);
}

size_t routing_nearest(const struct routing_table *table, const struct dht_id *target, const struct dht_id *excluded,
                       const struct contact **nearest, size_t limit)
{
    struct nearest_search search = {target, excluded, nearest, 0, limit};
    gather(&search, table->buckets.items, table->buckets.items + table->buckets.count, 0);
    return search.count;
}

bool routing_pick_stale(struct routing_table *table, int64_t before_ns, int64_t now_ns, struct random *random,
                        struct dht_id *id)
{
    struct bucket *stalest = table->buckets.items;
    for (struct bucket *bucket = stalest; bucket < table->buckets.items + table->buckets.count; bucket++)
        if (bucket->seen_ns < stalest->seen_ns)
            stalest = bucket;
    if (stalest->seen_ns > before_ns)
        return false;
    stalest->seen_ns = now_ns;
    random_bytes(random, id->bytes, DHT_ID_BYTES);
    for (unsigned bit = 0; bit < stalest->depth; bit++)
        if (dht_id_bit(id, bit) != dht_id_bit(&stalest->lower, bit))
            id->bytes[bit / 8] ^= (uint8_t)(0x80 >> bit % 8);
    return true;
}

double routing_estimate_swarm(const struct routing_table *table)
{
    const struct contact *nearest[DHT_BUCKET_SIZE_MAX];
    size_t count = routing_nearest(table, &table->own_id, NULL, nearest, table->bucket_size);
    if (count == 0 || count < table->bucket_size)
        return (double)count;
    uint64_t distance = dht_id_head(&nearest[count - 1]->id) ^ dht_id_head(&table->own_id);
    return (double)count * 0x1p64 / ((double)distance + 1);
}
