#include "compute/gathered_parts.h"

#include <stdlib.h>

bool gathered_part_accepts(const struct part *part, const struct tensor *tensor)
{
    size_t count = tensor_count(tensor);
    if (!tensor->data || tensor->dtype != DTYPE_FLOAT32 || tensor->codec != CODEC_NONE || count == 0 ||
        count % part->count != 0 || tensor->data->size != count * sizeof(float))
        return false;
    bool are_finite = true;
    for (size_t first = 0; first < count; first += part->count) {
        float head[GATHERED_HEAD_VALUES];
        payload_read(tensor->data, first * sizeof(float), head, sizeof head);
        are_finite &= floats_are_finite(head, GATHERED_HEAD_VALUES);
    }
    return are_finite;
}

void gathered_part_join(const struct part *part, struct contribution *contributions, size_t count)
{
    struct payload **messages = NEW_ARRAY(struct payload *, count);
    struct payload *own = payload_copy_of(span_of(part_values(part), part->bytes.size));
    for (size_t i = 0; i < count; i++) {
        struct contribution *each = &contributions[i];
        each->is_bad = !each->is_own &&
                       !(tensor_count(&each->tensor) == part->count && gathered_part_accepts(part, &each->tensor));
        messages[i] = each->is_own || each->is_bad ? own : each->tensor.data;
    }
    size_t bytes = count * part->count * sizeof(float);
    struct payload *all =
        part->shadow ? payload_of_block(block_shadow(bytes, part_values(part)), bytes) : payload_join(messages, count);
    for (struct contribution *each = contributions; each < contributions + count; each++) {
        payload_release(each->tensor.data);
        each->tensor.data = NULL;
        if (!each->is_bad)
            each->tensor = (struct tensor){DTYPE_FLOAT32, 1, {(uint32_t)(count * part->count)}, payload_retain(all)};
    }
    payload_release(all);
    payload_release(own);
    free(messages);
}
