#include "compute/view_parts.h"

#include "compute/scratch.h"

bool view_part_read(const struct part *part, struct device_queue *queue, float *host, struct error *error)
{
    const struct part_traits *traits = part->traits;
    struct scratch scratch;
    queue = part->device ? queue : NULL;
    if (!scratch_open(&scratch, queue, queue ? part->bytes.size : 0, error))
        return false;
    float *values = queue ? scratch_floats(&scratch) : host;
    scratch.ops->convert(queue, &(struct convert){traits->view, values, part->first, part->count});
    if (traits->minuend)
        scratch.ops->combine(queue,
                             &(struct combine){values, traits->minuend + part->first, values, part->count, 1, -1});
    if (queue)
        scratch.ops->download(queue, host, values, part->bytes.size);
    return scratch_close(&scratch, error);
}

bool view_part_open(const struct part *part, struct device_queue *queue, bool reads, struct part *plain,
                    struct error *error)
{
    struct block *block = block_try_allocate(part->bytes.size);
    *plain = *part;
    plain->bytes = (struct slice){block, 0, part->bytes.size};
    plain->device = NULL;
    plain->is_view = false;
    if (!block)
        return FAIL(error, "there is no memory for a float32 copy of %zu values", part->count);
    if (!reads || view_part_read(part, queue, part_values(plain), error))
        return true;
    block_release(block);
    plain->bytes.block = NULL;
    return false;
}

bool view_part_write(const struct part *part, struct device_queue *queue, const float *host, struct error *error)
{
    struct scratch scratch;
    queue = part->device ? queue : NULL;
    if (!scratch_open(&scratch, queue, queue ? part->bytes.size : 0, error))
        return false;
    float *values = queue ? scratch_floats(&scratch) : (float *)host;
    if (queue)
        scratch.ops->upload(queue, values, host, part->bytes.size);
    scratch.ops->convert(queue, &(struct convert){part->traits->view, values, part->first, part->count, true});
    return scratch_close(&scratch, error);
}
