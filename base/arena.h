// An arena (bump) allocator, for many small allocations that are freed together. Zero-initialize it for an empty arena.
#pragma once

#include "base/error.h"
#include "base/memory.h"
#include "base/span.h"

struct arena {
    struct arena_page *pages;
    uint8_t *next;
    size_t left_bytes;
    size_t page_bytes; // of the newest page
};

#define ARENA_ARRAY(arena, type, count) ((type *)arena_zeroed((arena), (count) * sizeof(type)))

// Returns an arena that first uses the caller's 8-byte aligned `memory`, usually on the stack.
static inline struct arena arena_over(void *memory, size_t size)
{
    return (struct arena){.next = (uint8_t *)memory, .left_bytes = size, .page_bytes = size};
}

void arena_add_page(struct arena *arena, size_t needed_bytes);

static inline void *arena_allocate(struct arena *arena, size_t size)
{
    size = round_up(MAX(size, 1), 8);
    if (size > arena->left_bytes)
        arena_add_page(arena, size);
    arena->left_bytes -= size;
    arena->next += size;
    return arena->next - size;
}

void *arena_zeroed(struct arena *arena, size_t size);
struct span arena_copy(struct arena *arena, struct span bytes);
char *arena_text(struct arena *arena, struct span text);
PRINTF_LIKE(2) char *arena_print(struct arena *arena, const char *format, ...);
void arena_free(struct arena *arena);
