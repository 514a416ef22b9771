#include "compute/experts/block.h"

#include "base/memory.h"
#include "compute/host_memory.h"

#include <stdlib.h>

// Adam reads the gradient twice, and reads and writes the weight and both moments.
#define UPDATE_PASSES 8

struct pass block_lay_out(const struct expert_spec *spec, enum direction direction, size_t samples, size_t positions,
                          float *scratch)
{
    struct pass pass = {
        .spec = *spec, .samples = samples, .positions = positions, .rows = samples * positions, .scratch = scratch};
    enum mask_kind mask = class_of(spec)->mask;
    pass.input = pass_take(&pass, pass.rows * spec->hidden);
    if (mask != MASK_NONE)
        pass.mask = pass_take(&pass, mask == MASK_OF_ELEMENTS ? pass.rows * spec->hidden : pass.rows);
    if (direction == BACKWARD)
        pass.gradient = pass_take(&pass, pass.rows * spec->hidden);
    return pass;
}

struct counting_queue {
    struct device_queue queue;
    struct expert_cost cost;
};

static void count_floats(struct device_queue *queue, size_t floats)
{
    CONTAINER_OF(queue, struct counting_queue, queue)->cost.traffic_bytes += (double)floats * sizeof(float);
}

static void count_product(struct device_queue *queue, const struct product *product)
{
    size_t batches = product->batches[0] * product->batches[1];
    CONTAINER_OF(queue, struct counting_queue, queue)->cost.flops +=
        2 * (double)(batches * product->rows) * (double)product->columns * (double)product->depth;
    count_floats(queue,
                 batches * ((product->rows + product->columns) * product->depth + product->rows * product->columns));
}

static void count_map(struct device_queue *queue, const struct map *map)
{
    count_floats(queue, 2 * map->count);
}

#define DEFINE_COUNT(name, passes)                                                                                     \
    static void count_##name(struct device_queue *queue, const struct name *operation)                                 \
    {                                                                                                                  \
        count_floats(queue, (passes)*operation->rows * operation->width);                                              \
    }

DEFINE_COUNT(layer_norm, 3)
DEFINE_COUNT(layer_norm_backward, 3)
DEFINE_COUNT(softmax, 2)
DEFINE_COUNT(softmax_backward, 3)
DEFINE_COUNT(column_sums, 1)

struct expert_cost block_cost(const struct expert_spec *spec, enum direction direction, size_t samples,
                              size_t positions)
{
    static const struct device_ops OPS = {.multiply = count_product,
                                          .map = count_map,
                                          .layer_norm = count_layer_norm,
                                          .layer_norm_backward = count_layer_norm_backward,
                                          .softmax = count_softmax,
                                          .softmax_backward = count_softmax_backward,
                                          .column_sums = count_column_sums};
    if (!class_of(spec)->run || samples == 0)
        return (struct expert_cost){0};
    struct device device = {.ops = &OPS};
    struct counting_queue counting_queue = {.queue.device = &device};
    float *dummy = allocate(sizeof(float)); // a base for addresses that are never dereferenced
    struct pass pass = block_lay_out(spec, direction, samples, positions, dummy);
    pass.queue = &counting_queue.queue;
    pass.weights = dummy;
    pass.weight_gradients = spec_learns(spec, direction) ? dummy : NULL;
    class_of(spec)->run(&pass);
    free(dummy);
    counting_queue.cost.workspace_bytes = (double)pass.scratch_floats * sizeof(float);
    return counting_queue.cost;
}

struct expert_cost expert_cost(const struct expert_spec *spec, enum direction direction, size_t samples,
                               size_t positions)
{
    struct expert_spec whole = *spec;
    whole.shadow = false;
    whole = spec_as_computed(&whole);
    positions = class_of(spec)->mask == MASK_OF_POSITIONS ? positions : 1;
    struct expert_cost cost = block_cost(&whole, direction, samples, positions);
    size_t block = block_samples(HOST_BLOCK_ROWS, positions);
    if (samples > block)
        cost.workspace_bytes *= (double)block / (double)samples;
    if (spec_learns(spec, direction)) {
        cost.workspace_bytes += (double)expert_parameter_bytes(spec);
        cost.traffic_bytes += UPDATE_PASSES * (double)expert_parameter_bytes(spec);
    }
    cost.delay_s = class_of(spec)->delay_s;
    return cost;
}
