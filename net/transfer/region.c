#include "net/transfer/region.h"

#include "net/marks.h"

#include <assert.h>
#include <stdlib.h>

struct region_pool {
    struct world *world;
    struct region_pool_options options;
    struct list idle;    // the latest used last
    struct list waiting; // claims
    size_t held_bytes;
    size_t users; // its owner, its claims and its regions
    bool closed;
};

// Its timer never expires: cancelling it is how a claim ends, whoever does so.
struct claim {
    struct region_pool *pool;
    struct list in_waiting;
    size_t size;
    handle timer;
    region_fn *done;
    void *context;
    struct region *region;
    struct job job;
    bool allocating, settled, timer_ended;
    enum failure failure;
    struct error error;
};

static void drop_user(struct region_pool *pool)
{
    if (--pool->users == 0)
        free(pool);
}

struct region *region_bare(size_t size)
{
    struct region *region = NEW(struct region);
    *region = (struct region){.size = size, .memory.size = size, .references = 1};
    return region;
}

static void destroy(struct region *region)
{
    list_remove(&region->in_idle);
    if (region->transport_state)
        region->transport->ops->reclaim(region->transport, region);
    tensor_memory_free(&region->memory);
    if (region->pool) {
        region->pool->held_bytes -= region->size;
        region->pool->users--; // never the last: whoever destroys a region holds the pool
    }
    free(region);
}

static bool allocate_memory(struct region *region, struct device_queue *queue, struct error *error)
{
    bool allocated = tensor_memory_allocate(&region->memory, queue, error);
    region->block = region->memory.block;
    region->device = region->memory.device;
    region->device_memory = region->memory.device_bytes;
    return allocated;
}

// A transport exports device memory that exists already, whereas it may bring host memory of its own.
static bool provide(struct region *region, struct device_queue *queue, struct error *error)
{
    struct tensor_transport *transport = region->transport;
    if (region->on_device && !allocate_memory(region, queue, error))
        return false;
    if (transport && transport->ops->provide && !transport->ops->provide(transport, region, error))
        return false;
    return region->on_device || allocate_memory(region, queue, error);
}

static void run_allocation(struct job *job, struct device_queue *queue)
{
    struct claim *claim = CONTAINER_OF(job, struct claim, job);
    claim->region->is_spoiled = !provide(claim->region, queue, &claim->error);
}

static void serve(struct region_pool *pool);

static void conclude(struct claim *claim)
{
    struct region_pool *pool = claim->pool;
    struct outcome outcome = outcome_of(claim->failure);
    if (!claim->failure && claim->region->is_spoiled)
        outcome = (struct outcome){FAILURE_TOO_LARGE, claim->error.message};
    if (outcome.failure) {
        region_release(claim->region);
        claim->region = NULL;
        serve(pool);
    }
    claim->done(claim->context, outcome, claim->region);
    free(claim);
    drop_user(pool);
}

static void settle(struct claim *claim)
{
    claim->settled = world_is_pending(claim->pool->world, claim->timer);
    world_cancel(claim->pool->world, claim->timer);
}

static void on_allocated(struct job *job, enum failure failure)
{
    struct claim *claim = CONTAINER_OF(job, struct claim, job);
    claim->allocating = false;
    claim->region->is_spoiled |= failure != FAILURE_NONE;
    if (claim->timer_ended)
        conclude(claim);
    else
        settle(claim);
}

static void on_timer_ended(void *context, enum failure failure)
{
    struct claim *claim = context;
    list_remove(&claim->in_waiting);
    claim->timer_ended = true;
    claim->failure = claim->settled && failure == FAILURE_CANCELLED ? FAILURE_NONE : failure;
    if (!claim->allocating)
        conclude(claim);
}

static void allocate_for(struct claim *claim)
{
    struct region_pool *pool = claim->pool;
    struct region *region = claim->region = region_bare(claim->size);
    region->pool = pool;
    region->on_device = region->memory.on_device = pool->options.on_device;
    region->memory.contents = pool->options.contents;
    region->transport = pool->options.transport;
    pool->held_bytes += region->size;
    pool->users++;
    claim->allocating = true;
    claim->job = (struct job){.run = run_allocation,
                              .done = on_allocated,
                              .name = "allocate",
                              .on_device = region->on_device,
                              .bytes = region->on_device ? 0 : (double)region->size};
    world_compute(pool->world, &claim->job);
}

// The latest used is the likeliest to be in the cache. One whose bytes a payload still shares must keep them.
static struct region *reuse(struct region_pool *pool, size_t size)
{
    for (struct list *node = pool->idle.previous; node != &pool->idle; node = node->previous) {
        struct region *region = CONTAINER_OF(node, struct region, in_idle);
        if (region->size == size && (!region->block || block_is_exclusive(region->block))) {
            list_remove(node);
            return region_retain(region);
        }
    }
    return NULL;
}

static bool make_room(struct region_pool *pool, size_t size)
{
    size_t allowed_bytes = pool->options.limit_bytes - MIN(size, pool->options.limit_bytes);
    for (struct region *oldest;
         pool->held_bytes > allowed_bytes && (oldest = LIST_POP(&pool->idle, struct region, in_idle));)
        destroy(oldest);
    return pool->held_bytes <= allowed_bytes;
}

static void serve(struct region_pool *pool)
{
    for (struct claim *claim; (claim = LIST_FIRST(&pool->waiting, struct claim, in_waiting));) {
        if (world_is_pending(pool->world, claim->timer)) {
            if ((claim->region = reuse(pool, claim->size)))
                settle(claim);
            else if (make_room(pool, claim->size))
                allocate_for(claim);
            else
                return;
        }
        list_remove(&claim->in_waiting);
    }
}

handle region_take(struct region_pool *pool, size_t size, region_fn *done, void *context)
{
    assert(size > 0 && !pool->closed);
    struct claim *claim = NEW(struct claim);
    claim->pool = pool;
    claim->size = size;
    claim->done = done;
    claim->context = context;
    claim->timer = world_after(pool->world, NEVER_NS, on_timer_ended, claim);
    pool->users++;
    list_append(&pool->waiting, &claim->in_waiting);
    serve(pool);
    mark_if(list_is_linked(&claim->in_waiting), MARK_POOL_WAITS);
    return claim->timer;
}

void region_release(struct region *region)
{
    if (!region || --region->references > 0)
        return;
    struct region_pool *pool = region->pool;
    if (!pool) {
        destroy(region);
        return;
    }
    pool->users++;
    tensor_memory_reset(&region->memory);
    if (region->is_spoiled || pool->closed)
        destroy(region);
    else
        list_append(&pool->idle, &region->in_idle);
    serve(pool);
    drop_user(pool);
}

struct region_pool *region_pool_open(struct world *world, const struct region_pool_options *options)
{
    struct region_pool *pool = NEW(struct region_pool);
    *pool = (struct region_pool){.world = world, .options = *options, .users = 1};
    list_init(&pool->idle);
    list_init(&pool->waiting);
    return pool;
}

void region_pool_close(struct region_pool *pool)
{
    if (!pool)
        return;
    pool->closed = true;
    for (struct region *region; (region = LIST_POP(&pool->idle, struct region, in_idle));)
        destroy(region);
    drop_user(pool);
}
