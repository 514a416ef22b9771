#include "compute/scratch.h"

#include "compute/host_memory.h"
#include "compute/host_training.h"

static void update(struct device_queue *queue, const struct update *operation)
{
    (void)queue;
    reference_update(operation);
}

static bool finish(struct device_queue *queue, struct error *error)
{
    (void)queue;
    (void)error;
    return true;
}

bool scratch_open(struct scratch *scratch, struct device_queue *queue, size_t bytes, struct error *error)
{
    static const struct device_ops HOST_OPS = {.upload = host_copy,
                                               .download = host_copy,
                                               .copy = host_copy,
                                               .update = update,
                                               .convert = host_convert,
                                               .combine = host_combine,
                                               .top_k = host_top_k,
                                               .scatter = host_scatter,
                                               .finish = finish};
    if (queue) {
        *scratch = (struct scratch){queue, queue->device->ops, device_queue_workspace(queue, MAX(bytes, 1), error)};
        return scratch->bytes != NULL;
    }
    struct block *block = block_try_allocate(bytes);
    *scratch = (struct scratch){NULL, &HOST_OPS, block ? block->data : NULL, block};
    return block || FAIL(error, "there is no memory for %zu bytes of scratch space", bytes);
}

bool scratch_close(struct scratch *scratch, struct error *error)
{
    block_release(scratch->block);
    return scratch->ops->finish(scratch->queue, error);
}
