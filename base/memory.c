#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE_BYTES (4 * KIB)

_Noreturn void out_of_memory(size_t size)
{
    fprintf(stderr, "error: out of memory while asking for %zu bytes\n", size);
    _Exit(1);
}

static void *checked(void *memory, size_t size)
{
    if (!memory)
        out_of_memory(size);
    return memory;
}

void *allocate(size_t size)
{
    return checked(malloc(MAX(size, 1)), size);
}

void *allocate_zeroed(size_t count, size_t size)
{
    return checked(calloc(MAX(count, 1), MAX(size, 1)), count * size);
}

void *reallocate(void *memory, size_t size)
{
    return checked(realloc(memory, MAX(size, 1)), size);
}

void *duplicate(const void *bytes, size_t size)
{
    void *copy = allocate(size);
    return size ? memcpy(copy, bytes, size) : copy;
}

char *duplicate_text(const char *text)
{
    return duplicate(text, strlen(text) + 1);
}

void *allocate_large(size_t size)
{
    size_t alignment = size >= HUGE_PAGE_BYTES ? HUGE_PAGE_BYTES : PAGE_BYTES;
    void *memory = NULL;
    if (posix_memalign(&memory, alignment, MAX(size, 1)) != 0)
        return NULL;
    if (alignment == HUGE_PAGE_BYTES)
        madvise(memory, size, MADV_HUGEPAGE); // only advice: a refusal costs speed and nothing else
    return memory;
}
