#include "base/block.h"

#include "base/block_pool.h"

#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Pooled capacities are 2^n times 1, 1.25, 1.5 or 1.75, so that a block wastes a fifth at most.
#define STEPS_PER_DOUBLING 4
#define SMALLEST_POOLED_BYTES (128 * KIB)
#define CLASS_COUNT (13 * STEPS_PER_DOUBLING)
#define POOL_LIMIT_BYTES (1 * GIB)

static struct {
    pthread_mutex_t lock;
    struct block *free_blocks[CLASS_COUNT]; // newest first, since that one is the likeliest to be cached
    size_t free_bytes;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER};

static size_t class_capacity(int size_class)
{
    size_t base = SMALLEST_POOLED_BYTES << (size_class / STEPS_PER_DOUBLING);
    return base + base / STEPS_PER_DOUBLING * (size_t)(size_class % STEPS_PER_DOUBLING);
}

// Returns CLASS_COUNT for a size that is too large to pool.
static int class_of(size_t size)
{
    int size_class = 0;
    while (size_class < CLASS_COUNT && class_capacity(size_class) < size)
        size_class++;
    return size_class;
}

static struct block *take_from_pool(int size_class)
{
    pthread_mutex_lock(&pool.lock);
    struct block *block = pool.free_blocks[size_class];
    if (block) {
        pool.free_blocks[size_class] = block->next_free;
        pool.free_bytes -= block->capacity;
        ASAN_UNPOISON_MEMORY_REGION(block->data, block->capacity);
    }
    pthread_mutex_unlock(&pool.lock);
    return block;
}

static bool give_to_pool(struct block *block)
{
    int size_class = class_of(block->capacity);
    pthread_mutex_lock(&pool.lock);
    bool kept = size_class < CLASS_COUNT && pool.free_bytes + block->capacity <= POOL_LIMIT_BYTES;
    if (kept) {
        ASAN_POISON_MEMORY_REGION(block->data, block->capacity);
        block->next_free = pool.free_blocks[size_class];
        pool.free_blocks[size_class] = block;
        pool.free_bytes += block->capacity;
    }
    pthread_mutex_unlock(&pool.lock);
    return kept;
}

static void free_large(struct block *block)
{
    if (block->slab)
        block_release(block->slab);
    else
        free(block->data);
    free(block);
}

// The smaller classes come first, since freeing those puts their slabs into the pool.
void block_pool_empty(void)
{
    for (int size_class = 0; size_class < CLASS_COUNT; size_class++) {
        for (struct block *block; (block = take_from_pool(size_class));)
            free_large(block);
    }
}

static struct block *allocate_with_trailer(size_t capacity, size_t trailer_bytes)
{
    struct block *block = allocate(sizeof *block + trailer_bytes);
    *block = (struct block){.references = 1, .capacity = capacity};
    return block;
}

struct block *block_borrow(void *data)
{
    struct block *block = allocate_with_trailer(0, 0); // without a capacity, nothing is pooled or freed
    block->data = data;
    block->is_borrowed = true;
    return block;
}

// Blocks of half a huge page or less are cut from one huge page. On small pages, page faults and TLB misses would take
// a good part of each copy. One block is returned, and the others go into the pool.
static struct block *cut_slab(size_t capacity)
{
    struct block *slab = block_try_allocate(HUGE_PAGE_BYTES), *block = NULL;
    for (size_t offset = 0; slab && offset + capacity <= HUGE_PAGE_BYTES; offset += capacity) {
        block_release(block);
        block = allocate_with_trailer(capacity, 0);
        block->data = slab->data + offset;
        block->slab = block_retain(slab);
    }
    block_release(slab);
    return block;
}

struct block *block_try_allocate(size_t size)
{
    if (size < SMALLEST_POOLED_BYTES) {
        struct block *block = allocate_with_trailer(size, size);
        block->data = (uint8_t *)(block + 1);
        return block;
    }
    int size_class = class_of(size);
    if (size_class < CLASS_COUNT) {
        struct block *block = take_from_pool(size_class);
        if (block)
            return block_retain(block);
        size = class_capacity(size_class);
    }
    if (size <= HUGE_PAGE_BYTES / 2)
        return cut_slab(size);
    uint8_t *data = allocate_large(size);
    if (!data)
        return NULL;
    struct block *block = allocate_with_trailer(size, 0);
    block->data = data;
    return block;
}

struct block *block_allocate(size_t size)
{
    struct block *block = block_try_allocate(size);
    if (!block)
        out_of_memory(size);
    return block;
}

struct block *block_of_mapping(void *data, size_t size)
{
    struct block *block = allocate_with_trailer(size, 0);
    block->data = data;
    block->is_mapping = true;
    return block;
}

struct block *block_try_map(size_t size)
{
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, size, MADV_HUGEPAGE); // a refusal only costs speed
    return block_of_mapping(data, size);
}

bool block_has_room(size_t size)
{
    struct block *trial = block_try_map(MAX(size, 1));
    if (!trial)
        block_pool_empty();
    trial = trial ? trial : block_try_map(MAX(size, 1));
    bool has_room = trial != NULL;
    block_release(trial);
    return has_room;
}

struct block *block_shadow_of_rows(size_t size, const float *probes, size_t rows)
{
    struct block *block = allocate_with_trailer(size, rows * SHADOW_PROBES * sizeof(float));
    block->probes = memcpy(block + 1, probes, rows * SHADOW_PROBES * sizeof(float));
    block->probe_rows = rows;
    return block;
}

struct block *block_shadow(size_t size, const float probes[SHADOW_PROBES])
{
    return block_shadow_of_rows(size, probes, 1);
}

void block_release(struct block *block)
{
    if (!block || !references_drop(&block->references))
        return;
    atomic_store_explicit(&block->references, 0, memory_order_relaxed); // a pool retains it anew
    if (block->pool) {
        block_pool_take_back(block);
    } else if (block->is_mapping) {
        munmap(block->data, block->capacity);
    } else if (block->data && block->capacity >= SMALLEST_POOLED_BYTES) {
        if (!give_to_pool(block))
            free_large(block);
        return;
    }
    free(block);
}
