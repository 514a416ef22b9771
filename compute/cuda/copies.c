// Copies between the host and a GPU. Long slices of the pinned pool go straight to the copy engine. The rest is staged:
// the host fills or empties one pinned buffer while the engine works on the others, and a buffer is touched again only
// after its event.
#include "base/block_pool.h"
#include "compute/cuda/queue.h"

#include <string.h>

static void settle(struct cuda_lane *lane, struct pinned_stage *stage)
{
    if (stage->is_queued && cuda_check(lane, cudaEventSynchronize(stage->copied), "run its work")) {
        const uint8_t *next = stage->pinned;
        for (size_t i = 0; i < stage->deliveries.count; next += stage->deliveries.items[i++].bytes)
            memcpy(stage->deliveries.items[i].host, next, stage->deliveries.items[i].bytes);
    }
    stage->is_queued = false;
    stage->deliveries.count = 0;
    stage->bytes = stage->run_bytes = 0;
}

static struct pinned_stage *take_oldest(struct cuda_lane *lane)
{
    struct pinned_stage *stage = &lane->stages[lane->next_stage++ % STAGES];
    settle(lane, stage);
    return stage;
}

void stages_settle(struct cuda_lane *lane)
{
    for (size_t i = 0; i < STAGES; i++)
        take_oldest(lane);
    lane->filling = NULL;
}

void stages_queue_gathered(struct cuda_lane *lane)
{
    struct pinned_stage *stage = lane->filling;
    if (!stage || !stage->run_bytes || lane->has_failed)
        return;
    bool is_upload = stage->direction == cudaMemcpyHostToDevice;
    uint8_t *pinned = stage->pinned + stage->bytes - stage->run_bytes;
    stage->is_queued =
        cuda_check(lane,
                   cudaMemcpyAsync(is_upload ? stage->run_on_device : pinned, is_upload ? pinned : stage->run_on_device,
                                   stage->run_bytes, stage->direction, lane->stream),
                   "start a copy") &&
        cuda_check(lane, cudaEventRecord(stage->copied, lane->stream), "record an event");
    stage->run_bytes = 0;
}

// The stage in which a copy goes on at that address, with some room. NULL after a failure. A new run shares the stage
// of the last, or the short slices between long ones would go round the ring and wait for the GPU.
static struct pinned_stage *stage_for(struct cuda_lane *lane, enum cudaMemcpyKind direction, uint8_t *on_device)
{
    struct pinned_stage *stage = lane->filling;
    bool has_room = stage && stage->direction == direction && stage->bytes < STAGE_BYTES;
    if (has_room && stage->run_bytes && stage->run_on_device + stage->run_bytes == on_device)
        return lane->has_failed ? NULL : stage;
    if (!cuda_lane_ready(lane))
        return NULL;
    if (!has_room)
        stage = lane->filling = take_oldest(lane);
    stage->direction = direction;
    stage->run_on_device = on_device;
    return lane->has_failed ? NULL : stage;
}

void cuda_upload(struct lane *common, void *destination, const void *host, size_t bytes)
{
    struct cuda_lane *lane = cuda_lane_of(common);
    struct pinned_stage *stage;
    for (size_t done = 0, step;
         done < bytes && (stage = stage_for(lane, cudaMemcpyHostToDevice, (uint8_t *)destination + done));
         done += step) {
        step = MIN(bytes - done, STAGE_BYTES - stage->bytes);
        memcpy(stage->pinned + stage->bytes, (const uint8_t *)host + done, step);
        stage->bytes += step;
        stage->run_bytes += step;
    }
}

void cuda_download(struct lane *common, void *host, const void *source, size_t bytes)
{
    struct cuda_lane *lane = cuda_lane_of(common);
    struct pinned_stage *stage;
    for (size_t done = 0, step;
         done < bytes && (stage = stage_for(lane, cudaMemcpyDeviceToHost, (uint8_t *)source + done)); done += step) {
        step = MIN(bytes - done, STAGE_BYTES - stage->bytes);
        *ARRAY_APPEND(stage->deliveries) = (struct delivery){(uint8_t *)host + done, step};
        stage->bytes += step;
        stage->run_bytes += step;
    }
}

static bool needs_staging(const struct lane *lane, struct slice host)
{
    return host.block->pool != lane->device->host_pool || host.size < BLOCK_POOL_MIN_BYTES;
}

static void copy_directly(struct cuda_lane *lane, void *destination, const void *source, struct slice host,
                          enum cudaMemcpyKind direction)
{
    if (!cuda_lane_ready(lane))
        return;
    *ARRAY_APPEND(lane->blocks_in_flight) = block_retain(host.block);
    cuda_check(lane, cudaMemcpyAsync(destination, source, host.size, direction, lane->stream), "start a copy");
}

void cuda_upload_slice(struct lane *common, void *destination, struct slice host)
{
    const uint8_t *bytes = slice_span(&host).data;
    if (needs_staging(common, host))
        cuda_upload(common, destination, bytes, host.size);
    else
        copy_directly(cuda_lane_of(common), destination, bytes, host, cudaMemcpyHostToDevice);
}

void cuda_download_slice(struct lane *common, struct slice host, const void *source)
{
    uint8_t *bytes = host.block->data + host.offset;
    if (needs_staging(common, host))
        cuda_download(common, bytes, source, host.size);
    else
        copy_directly(cuda_lane_of(common), bytes, source, host, cudaMemcpyDeviceToHost);
}

void cuda_copy(struct lane *common, void *destination, const void *source, size_t bytes)
{
    struct cuda_lane *lane = cuda_lane_of(common);
    if (cuda_lane_ready(lane) && bytes)
        cuda_check(lane, cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDeviceToDevice, lane->stream),
                   "start a copy");
}
