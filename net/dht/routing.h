// Kademlia's routing table: k-buckets that partition the id space, as in hivemind's RoutingTable. Unlike there,
// replacement lists are bounded, and an id on the midpoint of a split goes to the half that covers it.
#pragma once

#include "base/memory.h"
#include "base/random.h"
#include "net/dht/id.h"

struct bucket_entry {
    struct contact contact;
    bool being_pinged;
};

// The least recently seen entry comes first.
struct bucket_entries {
    struct bucket_entry *items;
    uint16_t count, capacity;
};

struct bucket {
    struct dht_id lower;
    uint16_t depth; // it covers the ids that share this many leading bits with `lower`
    struct bucket_entries nodes, replacements;
    int64_t seen_ns; // when one of its nodes was last heard from
};

struct routing_table {
    struct dht_id own_id;
    uint16_t bucket_size, depth_modulo, replacement_limit;
    size_t node_count;
    ARRAY(struct bucket) buckets; // in order of id
};

// Visits the entries of all buckets, without replacements. The body must not change the table.
#define ROUTING_EACH(name, table)                                                                                      \
    for (const struct bucket *name##_bucket = (table)->buckets.items;                                                  \
         name##_bucket < (table)->buckets.items + (table)->buckets.count; name##_bucket++)                             \
        for (const struct bucket_entry *name = name##_bucket->nodes.items;                                             \
             name && name < name##_bucket->nodes.items + name##_bucket->nodes.count; name++)

void routing_init(struct routing_table *table, const struct dht_id *own_id, unsigned bucket_size, unsigned depth_modulo,
                  unsigned replacement_limit);
void routing_free(struct routing_table *table);

// For prefetching: the memory of the list of buckets, and that of the nodes in the bucket that covers an id.
static inline struct span routing_bucket_list(const struct routing_table *table)
{
    return span_of(table->buckets.items, table->buckets.count * sizeof(struct bucket));
}
struct span routing_bucket_nodes(const struct routing_table *table, const struct dht_id *id);

// True if the node is in a bucket or in a replacement list.
bool routing_knows(struct routing_table *table, const struct dht_id *id);
// Records that the node was heard from. If its bucket is full, it becomes a replacement, and this returns an old node
// to ping, to see whether that one is still alive. Otherwise it returns NULL. Pointers into the table, here and below,
// are valid until the table changes.
const struct contact *routing_add(struct routing_table *table, const struct contact *contact, int64_t now_ns);
// The newest replacement takes the removed node's place in its bucket.
void routing_remove(struct routing_table *table, const struct contact *contact);
// Finds up to `limit` nodes, nearest first and without replacements, and returns their number. `excluded` may be NULL.
size_t routing_nearest(const struct routing_table *table, const struct dht_id *target, const struct dht_id *excluded,
                       const struct contact **nearest, size_t limit);
// Picks a random id in the bucket that was heard from longest ago, and marks that bucket as seen. False if every bucket
// has been seen after `before_ns`.
bool routing_pick_stale(struct routing_table *table, int64_t before_ns, int64_t now_ns, struct random *random,
                        struct dht_id *id);
// Estimates how many nodes the swarm has, from how densely they lie around this one.
double routing_estimate_swarm(const struct routing_table *table);
