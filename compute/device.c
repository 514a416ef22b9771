#include "compute/device.h"

#include "base/memory.h"
#include "base/units.h"

void device_close(struct device *device)
{
    if (!device)
        return;
    device_close(device->next);
    device->ops->close(device);
}

void *device_allocate(struct device *device, size_t bytes, struct error *error)
{
    struct error cause = {""};
    void *memory = device->ops->allocate(device, bytes, &cause);
    if (!memory) {
        struct short_text size = unit_format(UNIT_BYTES, (double)bytes);
        if (cause.message[0])
            error_set(error, "%s cannot allocate %s: %s", device->name, size.text, cause.message);
        else
            error_set(error, "%s has no room for another %s", device->name, size.text);
        return NULL;
    }
    size_t used = __atomic_add_fetch(&device->used_bytes, bytes, __ATOMIC_RELAXED);
    size_t peak = __atomic_load_n(&device->peak_bytes, __ATOMIC_RELAXED);
    while (used > peak &&
           !__atomic_compare_exchange_n(&device->peak_bytes, &peak, used, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
    return memory;
}

void device_release(struct device *device, void *memory, size_t bytes)
{
    if (!memory)
        return;
    device->ops->release(device, memory);
    __atomic_sub_fetch(&device->used_bytes, bytes, __ATOMIC_RELAXED);
}

size_t device_peak_bytes(const struct device *device)
{
    return device ? __atomic_load_n(&device->peak_bytes, __ATOMIC_RELAXED) + device_peak_bytes(device->next) : 0;
}

struct device_queue *device_queue_open(struct device *device)
{
    struct device_queue *queue = device->ops->open_queue(device);
    *queue = (struct device_queue){.device = device};
    return queue;
}

void device_queue_close(struct device_queue *queue)
{
    device_release(queue->device, queue->workspace, queue->workspace_bytes);
    queue->device->ops->close_queue(queue);
}

void *device_queue_workspace(struct device_queue *queue, size_t bytes, struct error *error)
{
    if (bytes <= queue->workspace_bytes)
        return queue->workspace;
    device_release(queue->device, queue->workspace, queue->workspace_bytes);
    // Try to grow by at least a quarter, so that slowly rising batch sizes cause few reallocations. On a GPU, freeing
    // waits for all queues.
    size_t ample_bytes = queue->workspace_bytes + queue->workspace_bytes / 4;
    struct error ignored;
    queue->workspace = ample_bytes > bytes ? device_allocate(queue->device, ample_bytes, &ignored) : NULL;
    if (queue->workspace)
        bytes = ample_bytes;
    else
        queue->workspace = device_allocate(queue->device, bytes, error);
    queue->workspace_bytes = queue->workspace ? bytes : 0;
    return queue->workspace;
}

void device_queue_upload_payload(struct device_queue *queue, void *destination, const struct payload *payload)
{
    const struct device_ops *ops = queue->device->ops;
    uint8_t *next = destination;
    for (uint32_t i = 0; i < payload->slice_count; next += payload->slices[i++].size) {
        if (ops->upload_slice)
            ops->upload_slice(queue, next, payload->slices[i]);
        else
            ops->upload(queue, next, slice_span(&payload->slices[i]).data, payload->slices[i].size);
    }
}

void device_queue_download_slice(struct device_queue *queue, struct slice host, const void *source)
{
    const struct device_ops *ops = queue->device->ops;
    if (ops->download_slice)
        ops->download_slice(queue, host, source);
    else
        ops->download(queue, host.block->data + host.offset, source, host.size);
}

struct payload *device_queue_allocate_payload(const struct device_queue *queue, size_t size, uint8_t **bytes)
{
    struct block *block = block_allocate_in(queue ? queue->device->host_pool : NULL, size);
    *bytes = block->data;
    return payload_of_block(block, size);
}
