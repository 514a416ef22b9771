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

struct lane *lane_open(struct device *device)
{
    struct lane *lane = device->ops->open_lane(device);
    *lane = (struct lane){.device = device};
    return lane;
}

void lane_close(struct lane *lane)
{
    device_release(lane->device, lane->workspace, lane->workspace_bytes);
    lane->device->ops->close_lane(lane);
}

void *lane_workspace(struct lane *lane, size_t bytes, struct error *error)
{
    if (bytes <= lane->workspace_bytes)
        return lane->workspace;
    device_release(lane->device, lane->workspace, lane->workspace_bytes);
    // More than is asked for, so that creeping batch sizes settle: on a GPU, freeing waits for all lanes.
    size_t ample_bytes = lane->workspace_bytes + lane->workspace_bytes / 4;
    struct error ignored;
    lane->workspace = ample_bytes > bytes ? device_allocate(lane->device, ample_bytes, &ignored) : NULL;
    if (lane->workspace)
        bytes = ample_bytes;
    else
        lane->workspace = device_allocate(lane->device, bytes, error);
    lane->workspace_bytes = lane->workspace ? bytes : 0;
    return lane->workspace;
}

void lane_upload_payload(struct lane *lane, void *destination, const struct payload *payload)
{
    const struct device_ops *ops = lane->device->ops;
    uint8_t *next = destination;
    for (uint32_t i = 0; i < payload->slice_count; next += payload->slices[i++].size) {
        if (ops->upload_slice)
            ops->upload_slice(lane, next, payload->slices[i]);
        else
            ops->upload(lane, next, slice_span(&payload->slices[i]).data, payload->slices[i].size);
    }
}

void lane_download_slice(struct lane *lane, struct slice host, const void *source)
{
    const struct device_ops *ops = lane->device->ops;
    if (ops->download_slice)
        ops->download_slice(lane, host, source);
    else
        ops->download(lane, host.block->data + host.offset, source, host.size);
}

struct payload *lane_allocate_payload(const struct lane *lane, size_t size, uint8_t **bytes)
{
    struct block *block = block_allocate_in(lane ? lane->device->host_pool : NULL, size);
    *bytes = block->data;
    return payload_of_block(block, size);
}
