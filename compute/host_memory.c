#include "compute/host_memory.h"

#include "base/memory.h"
#include "compute/half.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

void *host_allocate(struct device *device, size_t bytes, struct error *cause)
{
    (void)device;
    (void)cause;
    return allocate_large(bytes);
}

void host_release(struct device *device, void *memory)
{
    (void)device;
    free(memory);
}

void host_copy(struct device_queue *queue, void *destination, const void *source, size_t bytes)
{
    (void)queue;
    memcpy(destination, source, bytes);
}

void host_close_queue(struct device_queue *queue)
{
    free(queue);
}

static float value_at(const void *values, bool are_halves, size_t index)
{
    if (!are_halves)
        return ((const float *)values)[index];
    float value;
    halves_to_floats(&value, (const uint8_t *)values + index * sizeof(uint16_t), 1);
    return value;
}

void host_accumulate(struct device_queue *queue, const struct accumulate *operation)
{
    (void)queue;
    for (size_t i = 0; i < operation->count; i++)
        operation->sums[i] = (operation->is_first ? 0 : operation->sums[i]) +
                             operation->factor * value_at(operation->values, operation->are_halves, i);
}

void host_delta(struct device_queue *queue, const struct delta *operation)
{
    (void)queue;
    for (size_t i = 0; i < operation->count; i++) {
        float value = value_at(operation->values, operation->are_halves, i);
        value = operation->kept * value + operation->factor * (operation->mean[i] - value);
        if (operation->are_halves)
            halves_from_floats((uint8_t *)operation->values + i * sizeof(uint16_t), &value, 1);
        else
            ((float *)operation->values)[i] = value;
    }
}

void host_pack_halves(struct device_queue *queue, const struct pack_halves *operation)
{
    (void)queue;
    halves_from_floats((uint8_t *)operation->halves, operation->values, operation->count);
}

void host_flag_non_finite(struct device_queue *queue, const struct flag_non_finite *operation)
{
    (void)queue;
    for (size_t i = 0; i < operation->count; i++)
        if (!isfinite(operation->values[i]))
            *operation->flag = 1;
}
