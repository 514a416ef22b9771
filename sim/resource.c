#include "sim/resource.h"

#include <stdlib.h>

struct shared_resource *resource_shared(struct resource *resource)
{
    if (!resource->bulk) {
        resource->bulk = NEW(struct bulk_share);
        *resource->bulk = (struct bulk_share){.resource = resource, .full_since_ns = NEVER_NS};
        shared_resource_init(&resource->bulk->shared, resource->bytes_per_s);
    }
    return &resource->bulk->shared;
}

void resource_free(struct resource *resource)
{
    if (resource->bulk)
        shared_resource_free(&resource->bulk->shared);
    free(resource->bulk);
}

void resource_settle(struct resource *resource, int64_t now_ns)
{
    struct bulk_share *bulk = resource->bulk;
    if (!bulk)
        return;
    if (bulk->full_since_ns != NEVER_NS) {
        resource->busy_ns = time_after(resource->busy_ns, now_ns - bulk->full_since_ns);
        bulk->full_ns += now_ns - bulk->full_since_ns;
    }
    bulk->full_since_ns = bulk->shared.full ? now_ns : NEVER_NS;
}
