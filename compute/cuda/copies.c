// Copies between the host and a GPU. Long slices of the pinned pool go straight to the copy engine. The rest is staged:
// the host fills or empties one pinned buffer while the engine works on the others, and a buffer is touched again only
// after its event.
#include "base/block_pool.h"
#include "compute/cuda/queue.h"

#include <string.h>

static void drain_staging_buffer(struct cuda_queue *queue, struct staging_buffer *staging)
{
    if (staging->is_queued && cuda_check(queue, cudaEventSynchronize(staging->copied), "run its work")) {
        const uint8_t *next = staging->pinned;
        for (size_t i = 0; i < staging->download_targets.count; next += staging->download_targets.items[i++].bytes)
            memcpy(staging->download_targets.items[i].host, next, staging->download_targets.items[i].bytes);
    }
    staging->is_queued = false;
    staging->download_targets.count = 0;
    staging->bytes = staging->run_bytes = 0;
}

static struct staging_buffer *take_oldest(struct cuda_queue *queue)
{
    struct staging_buffer *staging = &queue->staging_buffers[queue->next_staging++ % STAGING_BUFFERS];
    drain_staging_buffer(queue, staging);
    return staging;
}

void staging_drain_all(struct cuda_queue *queue)
{
    for (size_t i = 0; i < STAGING_BUFFERS; i++)
        take_oldest(queue);
    queue->filling = NULL;
}

void staging_flush_run(struct cuda_queue *queue)
{
    struct staging_buffer *staging = queue->filling;
    if (!staging || !staging->run_bytes || queue->has_failed)
        return;
    bool is_upload = staging->direction == cudaMemcpyHostToDevice;
    uint8_t *pinned = staging->pinned + staging->bytes - staging->run_bytes;
    staging->is_queued = cuda_check(queue,
                                    cudaMemcpyAsync(is_upload ? staging->run_on_device : pinned,
                                                    is_upload ? pinned : staging->run_on_device, staging->run_bytes,
                                                    staging->direction, queue->stream),
                                    "start a copy") &&
                         cuda_check(queue, cudaEventRecord(staging->copied, queue->stream), "record an event");
    staging->run_bytes = 0;
}

// Returns a staging buffer with room to continue a copy at that device address, or NULL after a failure. A new run
// shares the previous run's buffer; otherwise short slices between long ones would use up the ring of buffers and wait
// for the GPU.
static struct staging_buffer *staging_for(struct cuda_queue *queue, enum cudaMemcpyKind direction, uint8_t *on_device)
{
    struct staging_buffer *staging = queue->filling;
    bool has_room = staging && staging->direction == direction && staging->bytes < STAGING_BYTES;
    if (has_room && staging->run_bytes && staging->run_on_device + staging->run_bytes == on_device)
        return queue->has_failed ? NULL : staging;
    if (!cuda_queue_ready(queue))
        return NULL;
    if (!has_room)
        staging = queue->filling = take_oldest(queue);
    staging->direction = direction;
    staging->run_on_device = on_device;
    return queue->has_failed ? NULL : staging;
}

void cuda_upload(struct device_queue *common, void *destination, const void *host, size_t bytes)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    struct staging_buffer *staging;
    for (size_t done = 0, step;
         done < bytes && (staging = staging_for(queue, cudaMemcpyHostToDevice, (uint8_t *)destination + done));
         done += step) {
        step = MIN(bytes - done, STAGING_BYTES - staging->bytes);
        memcpy(staging->pinned + staging->bytes, (const uint8_t *)host + done, step);
        staging->bytes += step;
        staging->run_bytes += step;
    }
}

void cuda_download(struct device_queue *common, void *host, const void *source, size_t bytes)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    struct staging_buffer *staging;
    for (size_t done = 0, step;
         done < bytes && (staging = staging_for(queue, cudaMemcpyDeviceToHost, (uint8_t *)source + done));
         done += step) {
        step = MIN(bytes - done, STAGING_BYTES - staging->bytes);
        *ARRAY_APPEND(staging->download_targets) = (struct download_target){(uint8_t *)host + done, step};
        staging->bytes += step;
        staging->run_bytes += step;
    }
}

static bool needs_staging(const struct device_queue *queue, struct slice host)
{
    return host.block->pool != queue->device->host_pool || host.size < BLOCK_POOL_MIN_BYTES;
}

static void copy_directly(struct cuda_queue *queue, void *destination, const void *source, struct slice host,
                          enum cudaMemcpyKind direction)
{
    if (!cuda_queue_ready(queue))
        return;
    *ARRAY_APPEND(queue->blocks_in_flight) = block_retain(host.block);
    cuda_check(queue, cudaMemcpyAsync(destination, source, host.size, direction, queue->stream), "start a copy");
}

void cuda_upload_slice(struct device_queue *common, void *destination, struct slice host)
{
    const uint8_t *bytes = slice_span(&host).data;
    if (needs_staging(common, host))
        cuda_upload(common, destination, bytes, host.size);
    else
        copy_directly(cuda_queue_of(common), destination, bytes, host, cudaMemcpyHostToDevice);
}

void cuda_download_slice(struct device_queue *common, struct slice host, const void *source)
{
    uint8_t *bytes = host.block->data + host.offset;
    if (needs_staging(common, host))
        cuda_download(common, bytes, source, host.size);
    else
        copy_directly(cuda_queue_of(common), bytes, source, host, cudaMemcpyDeviceToHost);
}

void cuda_copy(struct device_queue *common, void *destination, const void *source, size_t bytes)
{
    struct cuda_queue *queue = cuda_queue_of(common);
    if (cuda_queue_ready(queue) && bytes)
        cuda_check(queue, cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToDevice, queue->stream),
                   "start a copy");
}
