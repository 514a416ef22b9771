// Allocation helpers, growable arrays and small macros. Running out of memory for bookkeeping ends the process. Memory
// whose size a user chooses (weights, tensors) comes from functions that can fail instead.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define CONTAINER_OF(pointer, type, field) ((type *)(void *)((char *)(pointer)-offsetof(type, field)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#define CACHE_LINE_BYTES 64
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define HUGE_PAGE_BYTES (2 * MIB)

#define NEW(type) ((type *)allocate_zeroed(1, sizeof(type)))
#define NEW_ARRAY(type, count) ((type *)allocate_zeroed((count), sizeof(type)))

// A growable array. Zero-initialize it for an empty array, and free `items` to release it.
#define ARRAY(type)                                                                                                    \
    struct {                                                                                                           \
        type *items;                                                                                                   \
        size_t count, capacity;                                                                                        \
    }

// Appends an uninitialized element and returns its address. Earlier addresses into the array become invalid.
#define ARRAY_APPEND(array)                                                                                            \
    ((array).items = reserve((array).items, &(array).capacity, (array).count + 1, sizeof(*(array).items)),             \
     &(array).items[(array).count++])

_Noreturn void out_of_memory(size_t size);
__attribute__((returns_nonnull)) void *allocate(size_t size);
__attribute__((returns_nonnull)) void *allocate_zeroed(size_t count, size_t size);
__attribute__((returns_nonnull)) void *reallocate(void *memory, size_t size);
__attribute__((returns_nonnull)) void *duplicate(const void *bytes, size_t size);
__attribute__((returns_nonnull)) char *duplicate_text(const char *text);

// Allocates page-aligned memory, on huge pages where the kernel grants them. Returns NULL when there is no room.
// Release it with free().
void *allocate_large(size_t size);

static inline void *reserve(void *items, size_t *capacity, size_t needed, size_t item_size)
{
    if (needed <= *capacity)
        return items;
    *capacity = MAX(needed, *capacity + *capacity / 2 + 4);
    return reallocate(items, *capacity * item_size);
}

// Prefetches memory that will be read soon, so that the cache misses overlap each other and the work until then. The
// memory may have been freed.
static inline void prefetch(const void *start, size_t size)
{
    uintptr_t line = (uintptr_t)start - (uintptr_t)start % CACHE_LINE_BYTES;
    for (; line < (uintptr_t)start + size; line += CACHE_LINE_BYTES)
        __builtin_prefetch((const void *)line); // NOLINT(performance-no-int-to-ptr)
    // gcc takes a function that only prefetches for one without effects, and drops the calls to it.
    __asm__ volatile("");
}

static inline size_t divide_up(size_t value, size_t divisor)
{
    return (value + divisor - 1) / divisor;
}

static inline size_t round_up(size_t value, size_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

// Returns 0 unless `whole` is positive.
static inline double ratio_of(double amount, double whole)
{
    return whole > 0 ? amount / whole : 0;
}
