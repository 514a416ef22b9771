// A hash table of pointers to items that hold their own keys. Zero-initialize it for an empty table.
#pragma once

#include "base/memory.h"

struct table_slot {
    uint64_t hash;
    void *item; // NULL in a free slot
};

struct table {
    struct table_slot *slots;
    uint32_t count, capacity;
};

typedef bool table_match_fn(const void *item, const void *key);

// The body must not add or remove items.
#define TABLE_EACH(name, table, type)                                                                                  \
    for (uint32_t name##_slot = 0; name##_slot < (table)->capacity; name##_slot++)                                     \
        for (type *name = (table)->slots[name##_slot].item; name; name = NULL)

// `match` may be NULL where equal hashes mean equal keys, as with hash_word of an integer.
static inline void *table_find(const struct table *table, uint64_t hash, table_match_fn *match, const void *key)
{
    if (table->count == 0)
        return NULL;
    uint32_t mask = table->capacity - 1;
    for (uint32_t i = (uint32_t)hash & mask; table->slots[i].item; i = (i + 1) & mask)
        if (table->slots[i].hash == hash && (!match || match(table->slots[i].item, key)))
            return table->slots[i].item;
    return NULL;
}

void table_add(struct table *table, uint64_t hash, void *item);
// The item must be in the table, under that hash.
void table_remove(struct table *table, uint64_t hash, const void *item);
// Frees the slots, not the items.
void table_free(struct table *table);
