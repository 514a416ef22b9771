#include "compute/tensor_memory.h"

#include "base/units.h"

#define MAPPED_MIN_BYTES (128 * KIB)
#define PAGE_BYTES (4 * KIB)

static bool is_shadow(const struct tensor_memory *memory)
{
    return memory->contents == TENSOR_CONTENTS_SHADOW;
}

static bool allocate_on_host(struct tensor_memory *memory, struct error *error)
{
    if (!memory->block) {
        memory->block = memory->size < MAPPED_MIN_BYTES ? block_allocate(memory->size) : block_try_map(memory->size);
        if (!memory->block)
            return FAIL(error, "there is no memory for a tensor of %s",
                        unit_format(UNIT_BYTES, (double)memory->size).text);
        memory->block->allows_zero_copy = memory->block->is_mapping;
    }
    // Touch every page now, so that the page faults do not slow the thread that reads the sockets.
    for (size_t offset = 0; offset < memory->size; offset += PAGE_BYTES)
        memory->block->data[offset] = 0;
    return true;
}

bool tensor_memory_allocate(struct tensor_memory *memory, struct device_queue *queue, struct error *error)
{
    if (is_shadow(memory))
        return true;
    if (!memory->on_device)
        return allocate_on_host(memory, error);
    if (!queue)
        return FAIL(error, "this peer has no device");
    memory->device = queue->device;
    memory->device_bytes = device_allocate(queue->device, memory->size, error);
    return memory->device_bytes != NULL;
}

void tensor_memory_adopt(struct tensor_memory *memory, struct block *block)
{
    block_release(memory->block);
    memory->block = block;
}

void tensor_memory_reset(struct tensor_memory *memory)
{
    rope_clear(&memory->partial_shadow);
    if (is_shadow(memory))
        tensor_memory_adopt(memory, NULL);
}

void tensor_memory_free(struct tensor_memory *memory)
{
    rope_clear(&memory->partial_shadow);
    block_release(memory->block);
    if (!memory->is_borrowed)
        device_release(memory->device, memory->device_bytes, memory->size);
}

struct slice tensor_memory_slice(const struct tensor_memory *memory, size_t offset, size_t size)
{
    return (struct slice){memory->block, offset, size};
}

bool tensor_memory_download(const struct tensor_memory *memory, struct device_queue *queue, size_t offset, size_t size,
                            struct payload **bytes, struct error *error)
{
    if (is_shadow(memory)) {
        *bytes = payload_of_slice(tensor_memory_slice(memory, offset, size));
        return true;
    }
    uint8_t *host;
    *bytes = device_queue_allocate_payload(queue, size, &host);
    device_queue_download_slice(queue, (*bytes)->slices[0], memory->device_bytes + offset);
    return queue->device->ops->finish(queue, error);
}

void tensor_memory_start_writing(struct tensor_memory *memory)
{
    rope_clear(&memory->partial_shadow);
}

bool tensor_memory_place(const struct tensor_memory *memory, struct slice *place)
{
    *place = tensor_memory_slice(memory, 0, memory->size);
    return !memory->on_device && !is_shadow(memory);
}

bool tensor_memory_accepts(const struct tensor_memory *memory, const struct payload *bytes)
{
    return is_shadow(memory) == !bytes->slices[0].block->data;
}

void tensor_memory_write(struct tensor_memory *memory, size_t offset, const struct payload *bytes, bool is_in_place)
{
    if (is_shadow(memory))
        rope_append_payload(&memory->partial_shadow, bytes);
    else if (!memory->on_device && !is_in_place)
        payload_read(bytes, 0, memory->block->data + offset, bytes->size);
}

bool tensor_memory_upload(const struct tensor_memory *memory, struct device_queue *queue, size_t offset,
                          const struct payload *bytes, struct error *error)
{
    if (is_shadow(memory))
        return true;
    device_queue_upload_payload(queue, memory->device_bytes + offset, bytes);
    return queue->device->ops->finish(queue, error);
}

// The slices of a shadow make one shadow again only if all of them came, in order.
bool tensor_memory_finish_writing(struct tensor_memory *memory, struct error *error)
{
    if (!is_shadow(memory))
        return true;
    struct payload *written = rope_take(&memory->partial_shadow, memory->partial_shadow.size);
    bool is_whole = payload_probes(written) != NULL;
    tensor_memory_adopt(memory, is_whole ? block_retain(written->slices[0].block) : NULL);
    payload_release(written);
    return is_whole || FAIL(error, "what came is not one shadow");
}
