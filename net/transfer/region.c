#include "net/transfer/region.h"

#include "net/marks.h"

#include <assert.h>
#include <stdlib.h>

struct region_pool {
    struct world *world;
    struct region_pool_options options;
    struct list idle;    // the most recently used region comes last
    struct list waiting; // region requests, in order of arrival
    size_t held_bytes;
    size_t users; // a reference count: the owner, the requests and the regions
    bool closed;
};

// One call of region_take. Its timer never expires, and serves as the caller's handle. Every request ends by the
// cancelling of that timer, whether by the caller or by `settle`.
struct region_request {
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

struct region *region_create_empty(size_t size)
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
        region->pool->users--; // never reaches 0, since the caller holds the pool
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
    struct region_request *request = CONTAINER_OF(job, struct region_request, job);
    request->region->is_unusable = !provide(request->region, queue, &request->error);
}

static void serve(struct region_pool *pool);

static void conclude(struct region_request *request)
{
    struct region_pool *pool = request->pool;
    struct outcome outcome = outcome_of(request->failure);
    if (!request->failure && request->region->is_unusable)
        outcome = (struct outcome){FAILURE_TOO_LARGE, request->error.message};
    if (outcome.failure) {
        region_release(request->region);
        request->region = NULL;
        serve(pool);
    }
    request->done(request->context, outcome, request->region);
    free(request);
    drop_user(pool);
}

static void settle(struct region_request *request)
{
    request->settled = world_is_pending(request->pool->world, request->timer);
    world_cancel(request->pool->world, request->timer);
}

static void on_allocated(struct job *job, enum failure failure)
{
    struct region_request *request = CONTAINER_OF(job, struct region_request, job);
    request->allocating = false;
    request->region->is_unusable |= failure != FAILURE_NONE;
    if (request->timer_ended)
        conclude(request);
    else
        settle(request);
}

static void on_timer_ended(void *context, enum failure failure)
{
    struct region_request *request = context;
    list_remove(&request->in_waiting);
    request->timer_ended = true;
    request->failure = request->settled && failure == FAILURE_CANCELLED ? FAILURE_NONE : failure;
    if (!request->allocating)
        conclude(request);
}

static void allocate_for(struct region_request *request)
{
    struct region_pool *pool = request->pool;
    struct region *region = request->region = region_create_empty(request->size);
    region->pool = pool;
    region->on_device = region->memory.on_device = pool->options.on_device;
    region->memory.contents = pool->options.contents;
    region->transport = pool->options.transport;
    pool->held_bytes += region->size;
    pool->users++;
    request->allocating = true;
    request->job = (struct job){.run = run_allocation,
                                .done = on_allocated,
                                .name = "allocate",
                                .on_device = region->on_device,
                                .bytes = region->on_device ? 0 : (double)region->size};
    world_compute(pool->world, &request->job);
}

// Prefers the most recently used region, which is the likeliest to be in the CPU's cache. A region whose bytes a
// payload still shares must not be overwritten.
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
    for (struct region_request *request; (request = LIST_FIRST(&pool->waiting, struct region_request, in_waiting));) {
        if (world_is_pending(pool->world, request->timer)) {
            if ((request->region = reuse(pool, request->size)))
                settle(request);
            else if (make_room(pool, request->size))
                allocate_for(request);
            else
                return;
        }
        list_remove(&request->in_waiting);
    }
}

handle region_take(struct region_pool *pool, size_t size, region_fn *done, void *context)
{
    assert(size > 0 && !pool->closed);
    struct region_request *request = NEW(struct region_request);
    request->pool = pool;
    request->size = size;
    request->done = done;
    request->context = context;
    request->timer = world_after(pool->world, NEVER_NS, on_timer_ended, request);
    pool->users++;
    list_append(&pool->waiting, &request->in_waiting);
    serve(pool);
    mark_if(list_is_linked(&request->in_waiting), MARK_POOL_WAITS);
    return request->timer;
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
    if (region->is_unusable || pool->closed)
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

void region_pool_trim(struct region_pool *pool, size_t count, size_t bytes)
{
    size_t idle_count = 0, idle_bytes = 0;
    LIST_EACH (region, &pool->idle, struct region, in_idle) {
        idle_count++;
        idle_bytes += region->size;
    }
    for (; idle_count > count || idle_bytes > bytes; idle_count--) {
        struct region *oldest = LIST_FIRST(&pool->idle, struct region, in_idle);
        idle_bytes -= oldest->size;
        destroy(oldest);
    }
}

void region_pool_close(struct region_pool *pool)
{
    if (!pool)
        return;
    pool->closed = true;
    region_pool_trim(pool, 0, 0);
    drop_user(pool);
}
