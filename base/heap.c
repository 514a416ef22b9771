#include "base/heap.h"

#include <stdlib.h>
#include <string.h>

static bool precedes(const struct heap_entry *a, const struct heap_entry *b)
{
    return a->key != b->key ? a->key < b->key : a->order < b->order;
}

static void put(struct heap *heap, size_t index, struct heap_entry entry)
{
    heap->entries.items[index] = entry;
    entry.node->position = index + 1;
}

// Sifts the entry up or down to its place, starting from the hole at `index`.
static void sift(struct heap *heap, size_t index, struct heap_entry entry)
{
    const struct heap_entry *entries = heap->entries.items;
    while (index > 0 && precedes(&entry, &entries[(index - 1) / HEAP_CHILDREN])) {
        put(heap, index, entries[(index - 1) / HEAP_CHILDREN]);
        index = (index - 1) / HEAP_CHILDREN;
    }
    for (size_t first; (first = index * HEAP_CHILDREN + 1) < heap->entries.count;) {
        size_t least = first;
        for (size_t child = first + 1; child < MIN(first + HEAP_CHILDREN, heap->entries.count); child++)
            if (precedes(&entries[child], &entries[least]))
                least = child;
        if (!precedes(&entries[least], &entry))
            break;
        put(heap, index, entries[least]);
        index = least;
    }
    put(heap, index, entry);
}

void heap_set(struct heap *heap, struct heap_node *node, int64_t key)
{
    if (!node->position) {
        (void)ARRAY_APPEND(heap->entries);
        node->position = heap->entries.count;
    }
    sift(heap, node->position - 1, (struct heap_entry){key, heap->next_order++, node});
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
    if (!node->position)
        return;
    size_t index = node->position - 1;
    node->position = 0;
    if (index < --heap->entries.count)
        sift(heap, index, heap->entries.items[heap->entries.count]);
}

void heap_free(struct heap *heap)
{
    free(heap->entries.items);
    *heap = (struct heap){0};
}

int64_t heap_key_of_double(double value)
{
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits < 0 ? bits ^ INT64_MAX : bits;
}
