#include "base/block_pool.h"

#include "base/thread.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// A block is a run of granules within one slab.
#define GRANULE_BYTES (32 * KIB)
#define SLAB_GRANULES (BLOCK_POOL_SLAB_BYTES / GRANULE_BYTES)
// The pool grows while less than this is free.
#define HEADROOM_BYTES (2 * BLOCK_POOL_SLAB_BYTES)

struct slab {
    uint8_t *start;
    size_t free_granules;
    bool is_used[SLAB_GRANULES];
};

struct block_pool {
    struct block_pool_options options;
    pthread_t thread;
    pthread_mutex_t lock; // guards the rest, and is never held while a slab is pinned
    pthread_cond_t changed;
    ARRAY(struct slab) slabs;
    size_t slab_limit, free_bytes;
    size_t users;    // counts the pool's owner and its live blocks
    bool has_missed; // an allocation found no free run that was long enough
    bool is_closing;
};

static bool should_grow(const struct block_pool *pool)
{
    return pool->slabs.count < pool->slab_limit && (pool->has_missed || pool->free_bytes < HEADROOM_BYTES);
}

static uint8_t *pin_new_slab(const struct block_pool_options *options)
{
    void *start = mmap(NULL, BLOCK_POOL_SLAB_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    madvise(start, BLOCK_POOL_SLAB_BYTES, MADV_HUGEPAGE); // a refusal only costs speed
    if (options->pin(options->context, start, BLOCK_POOL_SLAB_BYTES))
        return start;
    munmap(start, BLOCK_POOL_SLAB_BYTES);
    return NULL;
}

static void *pin_slabs_ahead(void *context)
{
    struct block_pool *pool = context;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        if (!should_grow(pool)) {
            pthread_cond_wait(&pool->changed, &pool->lock);
            continue;
        }
        pthread_mutex_unlock(&pool->lock);
        uint8_t *start = pin_new_slab(&pool->options);
        pthread_mutex_lock(&pool->lock);
        if (start) {
            *ARRAY_APPEND(pool->slabs) = (struct slab){start, SLAB_GRANULES};
            pool->free_bytes += BLOCK_POOL_SLAB_BYTES;
        } else {
            pool->slab_limit = pool->slabs.count;
        }
        pool->has_missed = false;
        pthread_cond_broadcast(&pool->changed);
    }
    pthread_mutex_unlock(&pool->lock);
    for (size_t i = 0; i < pool->slabs.count; i++)
        pool->options.unpin(pool->options.context, pool->slabs.items[i].start);
    return NULL;
}

// Call it with the lock held. It releases the lock, and frees the pool after the last user.
static void drop_user(struct block_pool *pool)
{
    bool is_last = --pool->users == 0;
    pthread_mutex_unlock(&pool->lock);
    if (!is_last)
        return;
    for (size_t i = 0; i < pool->slabs.count; i++) {
        ASAN_UNPOISON_MEMORY_REGION(pool->slabs.items[i].start, BLOCK_POOL_SLAB_BYTES);
        munmap(pool->slabs.items[i].start, BLOCK_POOL_SLAB_BYTES);
    }
    free(pool->slabs.items);
    pthread_cond_destroy(&pool->changed);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

struct block_pool *block_pool_open(const struct block_pool_options *options, struct error *error)
{
    struct block_pool *pool = NEW(struct block_pool);
    *pool = (struct block_pool){*options, .slab_limit = options->limit_bytes / BLOCK_POOL_SLAB_BYTES, .users = 1};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->changed, NULL);
    pthread_mutex_lock(&pool->lock);
    if (!thread_try_start(&pool->thread, "apiary-pin", pin_slabs_ahead, pool, error)) {
        drop_user(pool);
        return NULL;
    }
    while (should_grow(pool))
        pthread_cond_wait(&pool->changed, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
    return pool;
}

void block_pool_close(struct block_pool *pool)
{
    if (!pool)
        return;
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = true;
    pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    pthread_join(pool->thread, NULL);
    pthread_mutex_lock(&pool->lock);
    drop_user(pool);
}

// Takes the first run that fits, so that the same memory is used again while it is still in the cache.
static uint8_t *take_granules(struct block_pool *pool, size_t granules)
{
    static const bool ALL_FREE[SLAB_GRANULES];
    for (size_t i = 0; i < pool->slabs.count; i++) {
        struct slab *slab = &pool->slabs.items[i];
        bool *run = slab->free_granules < granules ? NULL : memmem(slab->is_used, SLAB_GRANULES, ALL_FREE, granules);
        if (!run)
            continue;
        memset(run, true, granules);
        slab->free_granules -= granules;
        pool->free_bytes -= granules * GRANULE_BYTES;
        pool->users++;
        return slab->start + (size_t)(run - slab->is_used) * GRANULE_BYTES;
    }
    pool->has_missed = true;
    return NULL;
}

struct block *block_try_allocate_in(struct block_pool *pool, size_t size)
{
    if (!pool || size < BLOCK_POOL_MIN_BYTES || size > BLOCK_POOL_SLAB_BYTES)
        return block_try_allocate(size);
    size_t granules = divide_up(size, GRANULE_BYTES);
    pthread_mutex_lock(&pool->lock);
    uint8_t *data = take_granules(pool, granules);
    if (should_grow(pool))
        pthread_cond_broadcast(&pool->changed);
    pthread_mutex_unlock(&pool->lock);
    if (!data)
        return block_try_allocate(size);
    ASAN_UNPOISON_MEMORY_REGION(data, granules * GRANULE_BYTES);
    struct block *block = NEW(struct block);
    *block = (struct block){.references = 1, .capacity = granules * GRANULE_BYTES, .data = data, .pool = pool};
    return block;
}

struct block *block_allocate_in(struct block_pool *pool, size_t size)
{
    struct block *block = block_try_allocate_in(pool, size);
    if (!block)
        out_of_memory(size);
    return block;
}

void block_pool_take_back(const struct block *block)
{
    struct block_pool *pool = block->pool;
    ASAN_POISON_MEMORY_REGION(block->data, block->capacity);
    pthread_mutex_lock(&pool->lock);
    struct slab *slab = pool->slabs.items;
    while ((uintptr_t)block->data - (uintptr_t)slab->start >= BLOCK_POOL_SLAB_BYTES)
        slab++;
    memset(slab->is_used + (size_t)(block->data - slab->start) / GRANULE_BYTES, false, block->capacity / GRANULE_BYTES);
    slab->free_granules += block->capacity / GRANULE_BYTES;
    pool->free_bytes += block->capacity;
    drop_user(pool);
}
