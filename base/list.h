// An intrusive, circular, doubly linked list. Heads and nodes are both `struct list`.
#pragma once

#include "base/memory.h"

struct list {
    struct list *next, *previous;
};

// The body may remove `item`, but no other node.
#define LIST_EACH(item, head, type, field)                                                                             \
    for (type *item = list_owner((head), (head)->next, offsetof(type, field)), *item##_next = NULL;                    \
         item && (item##_next = list_owner((head), item->field.next, offsetof(type, field)), true);                    \
         item = item##_next)

// These two return NULL for an empty list.
#define LIST_FIRST(head, type, field) ((type *)list_owner((head), (head)->next, offsetof(type, field)))
#define LIST_POP(head, type, field) ((type *)list_owner((head), list_pop(head), offsetof(type, field)))

static inline void *list_owner(const struct list *head, struct list *node, size_t offset)
{
    return node == head ? NULL : (char *)node - offset;
}

static inline void list_init(struct list *head)
{
    head->next = head->previous = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

// A zero-initialized node is in no list.
static inline bool list_is_linked(const struct list *node)
{
    return node->next != NULL;
}

static inline void list_append(struct list *head, struct list *node)
{
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

// Does nothing to a node that is in no list.
static inline void list_remove(struct list *node)
{
    if (!node->next)
        return;
    node->next->previous = node->previous;
    node->previous->next = node->next;
    node->next = node->previous = NULL;
}

// Returns the head itself when the list is empty.
static inline struct list *list_pop(struct list *head)
{
    struct list *first = head->next;
    if (first != head) {
        head->next = first->next;
        first->next->previous = head;
        first->next = first->previous = NULL;
    }
    return first;
}

static inline void list_move_to_end(struct list *head, struct list *node)
{
    list_remove(node);
    list_append(head, node);
}
