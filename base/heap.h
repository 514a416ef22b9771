// A min-heap (priority queue) of intrusive nodes. Equal keys leave in the order in which they were set. Zero-initialize
// it for an empty heap.
#pragma once

#include "base/memory.h"

// Four children halve the depth, and with it the cache misses of a large heap.
#define HEAP_CHILDREN 4

struct heap_node {
    size_t position; // 1-based; 0 outside the heap
};

struct heap_entry {
    int64_t key;
    uint64_t order;
    struct heap_node *node;
};

struct heap {
    ARRAY(struct heap_entry) entries;
    uint64_t next_order;
};

// Inserts the node, or moves it if it is in the heap already.
void heap_set(struct heap *heap, struct heap_node *node, int64_t key);
// Does nothing to a node outside the heap.
void heap_remove(struct heap *heap, struct heap_node *node);
void heap_free(struct heap *heap);

// Returns a key that sorts as the number does, infinities included.
int64_t heap_key_of_double(double value);

// Returns the entry with the least key, or NULL if the heap is empty. The pointer is valid until the next change.
static inline const struct heap_entry *heap_first(const struct heap *heap)
{
    return heap->entries.count ? heap->entries.items : NULL;
}

// The two entries with the least keys are among the first so many.
static inline size_t heap_front_count(const struct heap *heap)
{
    return MIN(heap->entries.count, 1 + HEAP_CHILDREN);
}
