#include "compute/device_parts.h"

#include "compute/device.h"

// Keeps every array in the workspace fit for wide loads.
#define ALIGNMENT_BYTES 16

bool part_note_failure(const struct part *part, const struct error *error)
{
    if (part->device && !atomic_exchange(&part->device->has_failed, true))
        part->device->failure = *error;
    return false;
}

static uint8_t *workspace_for(const struct part *part, struct device_queue *queue, size_t bytes)
{
    struct error error;
    uint8_t *workspace = device_queue_workspace(queue, MAX(bytes, ALIGNMENT_BYTES), &error);
    if (!workspace)
        part_note_failure(part, &error);
    return workspace;
}

static bool finish(const struct part *part, struct device_queue *queue)
{
    struct error error;
    return queue->device->ops->finish(queue, &error) || part_note_failure(part, &error);
}

// One kernel for all the parts of a tensor.
bool device_parts_are_finite(const struct part *parts, size_t count, struct device_queue *queue)
{
    uint32_t flag = 0, *on_device = (uint32_t *)(void *)workspace_for(parts, queue, sizeof flag);
    if (!on_device)
        return false;
    queue->device->ops->upload(queue, on_device, &flag, sizeof flag);
    for (const struct part *first = parts, *end = parts; first < parts + count; first = end) {
        size_t values = 0;
        for (; end < parts + count && end->tensor == first->tensor; end++)
            values += end->count;
        queue->device->ops->flag_non_finite(queue, &(struct flag_non_finite){on_device, part_values(first), values});
    }
    queue->device->ops->download(queue, &flag, on_device, sizeof flag);
    return finish(parts, queue) && !flag;
}

bool device_part_fetch(const struct part *part, struct device_queue *queue, struct slice host, bool as_halves)
{
    void *encoded = as_halves ? (void *)workspace_for(part, queue, host.size) : part_values(part);
    if (as_halves && !encoded)
        return false;
    if (as_halves)
        queue->device->ops->pack_halves(queue, &(struct pack_halves){encoded, part_values(part), part->count});
    device_queue_download_slice(queue, host, encoded);
    return finish(part, queue);
}

bool device_part_add(const struct part *part, struct device_queue *queue, const struct source *delta, float factor)
{
    uint8_t *values = workspace_for(part, queue, delta->data->size);
    if (!values)
        return false;
    device_queue_upload_payload(queue, values, delta->data);
    queue->device->ops->accumulate(
        queue, &(struct accumulate){part_values(part), values, part->count, factor, delta->is_half});
    return finish(part, queue);
}

bool device_part_approach(const struct part *part, struct device_queue *queue, const struct source *mean, float share)
{
    float *values = share == 1 ? part_values(part) : (float *)(void *)workspace_for(part, queue, part->bytes.size);
    if (!values)
        return false;
    device_queue_upload_payload(queue, values, mean->data);
    if (share != 1)
        queue->device->ops->delta(queue, &(struct delta){part_values(part), values, part->count, 1, share});
    return finish(part, queue);
}

static size_t room_for(const struct term *term)
{
    return term->source.data ? round_up(term->source.data->size, ALIGNMENT_BYTES) : 0;
}

static uint8_t *first_term_after(const struct part *part, float *mean)
{
    return (uint8_t *)mean + round_up(part->bytes.size, ALIGNMENT_BYTES);
}

// Fills the workspace with the mean, followed by the terms' values. Returns the mean, or NULL after a failure.
static float *queue_mean(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count)
{
    const struct device_ops *ops = queue->device->ops;
    size_t bytes = round_up(part->bytes.size, ALIGNMENT_BYTES);
    for (size_t i = 0; i < count; i++)
        bytes += room_for(&terms[i]);
    float *mean = (float *)(void *)workspace_for(part, queue, bytes);
    if (!mean)
        return NULL;
    uint8_t *values = first_term_after(part, mean);
    bool is_first = true;
    for (const struct term *term = terms; term < terms + count; values += room_for(term++)) {
        if (!term->source.data)
            continue;
        if (term->is_own)
            ops->copy(queue, values, part_values(part), part->bytes.size);
        else
            device_queue_upload_payload(queue, values, term->source.data);
        ops->accumulate(queue,
                        &(struct accumulate){mean, values, part->count, term->share, term->source.is_half, is_first});
        is_first = false;
    }
    return mean;
}

bool device_part_deltas(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count,
                        bool moves)
{
    float *mean = queue_mean(part, queue, terms, count);
    if (!mean)
        return false;
    uint8_t *values = first_term_after(part, mean);
    for (const struct term *term = terms; term < terms + count; values += room_for(term++)) {
        if (!term->delta)
            continue;
        queue->device->ops->delta(queue, &(struct delta){values, mean, part->count, 0, moves, term->source.is_half});
        device_queue_download_slice(queue, term->delta->slices[0], values);
    }
    return finish(part, queue);
}

bool device_part_mean(const struct part *part, struct device_queue *queue, const struct term *terms, size_t count,
                      struct slice mean)
{
    const float *on_device = queue_mean(part, queue, terms, count);
    if (on_device)
        device_queue_download_slice(queue, mean, on_device);
    return on_device && finish(part, queue);
}
