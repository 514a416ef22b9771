// The pool of pinned blocks, with stand-ins for pinning and unpinning.
#include "base/block_pool.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t device_is_busy = PTHREAD_MUTEX_INITIALIZER;
static pthread_t test_thread;
static atomic_int pinned_slabs, pin_calls, most_pinned_slabs = 100;

static bool pin(void *context, void *slab, size_t bytes)
{
    cr_assert(!context && slab && bytes == BLOCK_POOL_SLAB_BYTES && !pthread_equal(pthread_self(), test_thread));
    pin_calls++;
    pthread_mutex_lock(&device_is_busy);
    pthread_mutex_unlock(&device_is_busy);
    return pinned_slabs < most_pinned_slabs && ++pinned_slabs;
}

static void unpin(void *context, void *slab)
{
    cr_assert(!context && slab && !pthread_equal(pthread_self(), test_thread));
    pinned_slabs--;
}

static struct block_pool *open_pool(size_t slabs)
{
    struct error error;
    test_thread = pthread_self();
    return block_pool_open(&(struct block_pool_options){slabs * BLOCK_POOL_SLAB_BYTES, pin, unpin}, &error);
}

static bool gives_pinned(struct block_pool *pool, size_t size)
{
    struct block *block = block_allocate_in(pool, size);
    bool is_pinned = block->pool != NULL;
    cr_assert_geq(block->capacity, size);
    block_release(block);
    return is_pinned;
}

Test(block_pool, small_and_huge_blocks_and_those_of_no_pool_are_ordinary)
{
    struct block_pool *pool = open_pool(2);
    cr_expect(gives_pinned(pool, BLOCK_POOL_MIN_BYTES) && gives_pinned(pool, BLOCK_POOL_SLAB_BYTES));
    cr_expect_not(gives_pinned(pool, BLOCK_POOL_MIN_BYTES - 1) || gives_pinned(pool, BLOCK_POOL_SLAB_BYTES + 1));
    cr_expect_not(gives_pinned(NULL, MIB));
    block_pool_close(pool);
}

Test(block_pool, grows_up_to_its_limit_and_nobody_waits_for_that, .timeout = 60)
{
    struct block_pool *pool = open_pool(3);
    pthread_mutex_lock(&device_is_busy);
    struct block *slabs[3] = {block_allocate_in(pool, BLOCK_POOL_SLAB_BYTES),
                              block_allocate_in(pool, BLOCK_POOL_SLAB_BYTES)};
    while (pin_calls < 3)
        usleep(1000);
    cr_assert(slabs[0]->pool && slabs[1]->pool && !gives_pinned(pool, MIB));
    pthread_mutex_unlock(&device_is_busy);
    while (!gives_pinned(pool, MIB))
        usleep(1000);
    slabs[2] = block_allocate_in(pool, BLOCK_POOL_SLAB_BYTES);
    cr_assert(slabs[2]->pool && !gives_pinned(pool, MIB));
    usleep(50000);
    for (size_t i = 0; i < COUNT_OF(slabs); i++)
        block_release(slabs[i]);
    cr_assert(gives_pinned(pool, MIB));
    block_pool_close(pool);
    cr_assert(pin_calls == 3 && pinned_slabs == 0);
}

Test(block_pool, goes_on_with_what_it_has_once_pinning_fails, .timeout = 60)
{
    most_pinned_slabs = 1;
    struct block_pool *pool = open_pool(8);
    struct block *all = block_allocate_in(pool, BLOCK_POOL_SLAB_BYTES);
    cr_assert(all->pool && !gives_pinned(pool, MIB));
    block_release(all);
    block_pool_close(pool);
    cr_assert_eq(pin_calls, 2);
}

Test(block_pool, a_block_outlives_the_pinning)
{
    struct block_pool *pool = open_pool(2);
    struct block *block = block_allocate_in(pool, MIB);
    block->data[MIB - 1] = 7;
    block_pool_close(pool);
    cr_assert(pinned_slabs == 0 && block->data[MIB - 1] == 7);
    block_release(block);
}

// Each block is marked with its place in the thread's array. Returns NULL if a mark was overwritten.
static void *churn(void *pool)
{
    struct block *held[16] = {0};
    bool is_intact = true;
    for (size_t i = 0; i < 4000 + COUNT_OF(held); i++) {
        struct block **place = &held[i * 7 % COUNT_OF(held)];
        for (size_t offset = 0; *place && offset < (*place)->capacity; offset += BLOCK_POOL_MIN_BYTES)
            is_intact &= memcmp((*place)->data + offset, &place, sizeof place) == 0;
        block_release(*place);
        *place = i < 4000 ? block_allocate_in(pool, BLOCK_POOL_MIN_BYTES + i * 7919 % (480 * KIB)) : NULL;
        for (size_t offset = 0; *place && offset < (*place)->capacity; offset += BLOCK_POOL_MIN_BYTES)
            memcpy((*place)->data + offset, &place, sizeof place);
    }
    return is_intact ? pool : NULL;
}

Test(block_pool, threads_never_get_the_same_bytes_and_all_of_them_come_back)
{
    struct block_pool *pool = open_pool(1);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_create(&threads[i], NULL, churn, pool);
    for (size_t i = 0; i < COUNT_OF(threads); i++) {
        void *result;
        pthread_join(threads[i], &result);
        cr_assert(result);
    }
    cr_assert(gives_pinned(pool, BLOCK_POOL_SLAB_BYTES));
    block_pool_close(pool);
}
