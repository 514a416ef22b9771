// The table of expert classes, their parameter sizes and input schemas, and creating an expert.
#include "compute/expert.h"

#include "base/memory.h"
#include "base/random.h"
#include "base/text.h"
#include "compute/experts/class.h"

#include <math.h>
#include <stdlib.h>

#define INITIALIZED_AT_ONCE (16 * KIB)
#define TRANSFORMER_HEADS 16

const struct expert_class *class_of(const struct expert_spec *spec)
{
    static const struct expert_class NOP_CLASS = {0}, NOP_DELAY_CLASS = {.delay_s = 0.5};
    static const struct expert_class *const CLASSES[] = {&FFN_CLASS,         &NOP_CLASS,       &TRANSFORMER_CLASS,
                                                         &DET_DROPOUT_CLASS, &NOP_DELAY_CLASS, &FFN_2020_CLASS};
    return CLASSES[spec->kind];
}

struct expert_spec spec_as_computed(const struct expert_spec *spec)
{
    struct expert_spec computed = *spec;
    computed.hidden = spec->shadow ? SHADOW_PROBES : spec->hidden;
    computed.heads = spec->shadow ? 1 : spec->heads ? spec->heads : TRANSFORMER_HEADS;
    computed.inner = spec->shadow ? 0 : spec->inner;
    return computed;
}

size_t spec_size(const struct expert_spec *spec, unsigned multiple)
{
    return multiple != INNER ? multiple * spec->hidden : spec->inner ? spec->inner : 4 * spec->hidden;
}

size_t parameter_floats(const struct expert_spec *spec, size_t index)
{
    const struct parameter *parameter = &class_of(spec)->parameters[index];
    return spec_size(spec, parameter->rows) * (parameter->columns ? spec_size(spec, parameter->columns) : 1);
}

size_t parameter_offset(const struct expert_spec *spec, size_t index)
{
    size_t floats = 0;
    for (size_t i = 0; i < index; i++)
        floats += round_up(parameter_floats(spec, i), MATRIX_ALIGNMENT);
    return floats;
}

uint64_t expert_seed(uint64_t seed, const char *uid)
{
    return random_stream(seed, uid, 0).state;
}

bool expert_spec_check(const struct expert_spec *spec, struct error *error)
{
    size_t heads = spec->heads ? spec->heads : TRANSFORMER_HEADS;
    return spec->kind != EXPERT_TRANSFORMER || spec->hidden % heads == 0 ||
           FAIL(error, "a transformer has %zu heads, so its hidden size must be a multiple of that; %zu is not", heads,
                spec->hidden);
}

size_t expert_parameter_bytes(const struct expert_spec *spec)
{
    return parameter_offset(spec, class_of(spec)->parameter_count) * sizeof(float);
}

static struct tensor_list schema_for(const struct expert_spec *spec, uint32_t samples, uint32_t positions)
{
    struct tensor rows = tensor_matrix(samples, spec->hidden, NULL), elements = rows;
    elements.dtype = DTYPE_INT64;
    if (class_of(spec)->mask == MASK_OF_POSITIONS)
        return (struct tensor_list){
            {{DTYPE_FLOAT32, 3, {samples, positions, (uint32_t)spec->hidden}}, {DTYPE_BOOL, 2, {samples, positions}}},
            2};
    return (struct tensor_list){{rows, elements}, class_of(spec)->mask == MASK_OF_ELEMENTS ? 2 : 1};
}

struct tensor_list expert_schema(const struct expert_spec *spec, size_t samples)
{
    return schema_for(spec, (uint32_t)samples, TRANSFORMER_POSITIONS);
}

// bfloat16 may stand for float32, except in a shadow, whose elements cannot be converted.
static bool takes_dtype(const struct expert_spec *spec, enum dtype given, enum dtype expected)
{
    return given == expected || (given == DTYPE_BFLOAT16 && expected == DTYPE_FLOAT32 && !spec->shadow);
}

bool expert_accepts(const struct expert_spec *spec, enum direction direction, const struct tensor_list *inputs,
                    bool complete, struct error *error)
{
    const struct tensor *first = inputs->items;
    uint32_t samples = inputs->count && first->rank ? first->shape[0] : 1;
    uint32_t positions = inputs->count && first->rank == 3 ? first->shape[1] : TRANSFORMER_POSITIONS;
    struct tensor_list expected = schema_for(spec, samples, positions);
    if (direction == BACKWARD)
        expected.items[expected.count++] = expected.items[0];
    struct span name = text_choice_at(EXPERT_KINDS, (int)spec->kind);
    if (inputs->count > expected.count || (complete && inputs->count < expected.count))
        return FAIL(error, "a %s request for %.*s has %zu tensor%s, not %zu",
                    direction == FORWARD ? "forward" : "backward", (int)name.size, name.data, expected.count,
                    expected.count == 1 ? "" : "s", inputs->count);
    for (size_t i = 0; i < inputs->count; i++)
        if (!takes_dtype(spec, inputs->items[i].dtype, expected.items[i].dtype) ||
            !tensors_have_same_shape(&inputs->items[i], &expected.items[i]))
            return FAIL(error, "tensor %zu is %s, and this expert takes %s there", i,
                        tensor_describe(&inputs->items[i]).text, tensor_describe(&expected.items[i]).text);
    if (positions > TRANSFORMER_POSITIONS_MAX)
        return FAIL(error, "the input has %u positions, and the limit is %d", positions, TRANSFORMER_POSITIONS_MAX);
    return (samples > 0 && positions > 0) || FAIL(error, "the batch is empty");
}

static void initialize(struct device_queue *queue, const struct expert_spec *spec, float *weights, size_t index)
{
    const struct parameter *parameter = &class_of(spec)->parameters[index];
    struct random random = random_stream(spec->seed, "weights", index);
    double fan_in =
        parameter->fan_in == INNER ? (double)spec_size(spec, INNER) : parameter->fan_in * (double)spec->hidden;
    float piece[INITIALIZED_AT_ONCE];
    size_t count = parameter_floats(spec, index);
    for (size_t done = 0; done < count; done += COUNT_OF(piece)) {
        size_t step = MIN(count - done, COUNT_OF(piece));
        if (fan_in > 0)
            random_floats(&random, piece, step, (float)(1 / sqrt(fan_in)));
        for (size_t i = 0; fan_in == 0 && i < step; i++)
            piece[i] = parameter->constant;
        queue->device->ops->upload(queue, weights + parameter_offset(spec, index) + done, piece, step * sizeof(float));
    }
}

struct expert *expert_create(struct device_queue *queue, const struct expert_spec *spec, struct error *error)
{
    struct expert *expert = NEW(struct expert);
    *expert = (struct expert){.spec = spec_as_computed(spec), .device = queue->device};
    if (class_of(spec)->parameter_count == 0)
        return expert;
    expert->weights = device_allocate(queue->device, expert_parameter_bytes(&expert->spec), error);
    for (size_t i = 0; expert->weights && i < class_of(spec)->parameter_count; i++)
        initialize(queue, &expert->spec, expert->weights, i);
    if (expert->weights && queue->device->ops->finish(queue, error))
        return expert;
    expert_destroy(expert);
    return NULL;
}

void expert_destroy(struct expert *expert)
{
    if (!expert)
        return;
    device_release(expert->device, expert->weights, expert_parameter_bytes(&expert->spec));
    device_release(expert->device, expert->moments, 2 * expert_parameter_bytes(&expert->spec));
    free(expert);
}
