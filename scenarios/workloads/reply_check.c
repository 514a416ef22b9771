#include "scenarios/workloads/reply_check.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

// The reference is slow, and should not keep the user waiting for more than a second or so.
#define FLOPS_BUDGET 1e9
#define ROWS_MIN 4
#define ROWS_MAX 256
// Outputs are of the order of 1, and summing in another order changes them by at most 1e-5.
#define TOLERANCE 1e-3

struct short_text numbered_expert_uid(uint32_t expert)
{
    struct short_text uid;
    snprintf(uid.text, sizeof uid.text, "expert.%u", expert);
    return uid;
}

void reply_check_init(struct reply_check *check, const struct expert_spec *spec, enum precision precision,
                      uint64_t expected_replies)
{
    *check = (struct reply_check){.spec = *spec,
                                  .tolerance = MAX(TOLERANCE, precision_tolerance(precision)),
                                  .random = random_stream(spec->seed, "checked rows", 0)};
    // The limit ignores whether payloads are shadows, so that a run checks the same number of replies either way.
    check->most = (size_t)MAX(ROWS_MIN, MIN(ROWS_MAX, FLOPS_BUDGET / (expert_cost(spec, FORWARD, 1, 1).flops + 1)));
    check->stride = MAX(expected_replies / check->most, 1);
}

bool reply_has_form(uint32_t expert, const struct tensor_list *inputs, const struct tensor_list *outputs,
                    enum direction direction, struct error *error)
{
    if (outputs->count != (direction == FORWARD ? 1 : inputs->count))
        return FAIL(error, "expert.%u answered with %zu tensors", expert, outputs->count);
    for (size_t i = 0; i < outputs->count; i++) {
        const struct tensor *input = &inputs->items[i], *output = &outputs->items[i];
        if (output->dtype != input->dtype || output->codec || !tensors_have_same_shape(input, output))
            return FAIL(error, "expert.%u answered %s with %s", expert, tensor_describe(input).text,
                        tensor_describe(output).text);
        if (payload_probes(input->data) && !payload_probes(output->data))
            return FAIL(error, "a reply of expert.%u arrived incomplete or out of order", expert);
    }
    return true;
}

// Copies the sample, because a slice would keep its whole block alive. A shadow is small, so it is only retained.
static struct tensor copy_sample(struct tensor tensor, size_t sample)
{
    if (payload_probes(tensor.data)) {
        payload_retain(tensor.data);
        return tensor;
    }
    const struct payload *whole = tensor.data;
    uint8_t *bytes;
    tensor.shape[0] = 1;
    tensor.data = payload_allocate(tensor_bytes(&tensor), &bytes);
    payload_read(whole, sample * tensor.data->size, bytes, tensor.data->size);
    return tensor;
}

void reply_check_offer(struct reply_check *check, uint32_t expert, const struct tensor_list *inputs,
                       const struct tensor *output)
{
    if (check->spec.kind == EXPERT_TRANSFORMER || check->seen++ % check->stride != 0 ||
        check->rows.count == check->most)
        return;
    size_t sample = random_below(&check->random, output->shape[0]);
    struct kept_row row = {expert, .output = {{copy_sample(*output, sample)}, 1}};
    for (; row.inputs.count < inputs->count; row.inputs.count++)
        row.inputs.items[row.inputs.count] = copy_sample(inputs->items[row.inputs.count], sample);
    *ARRAY_APPEND(check->rows) = row;
}

static float value_at(const struct tensor *tensor, size_t index)
{
    const float *probes = payload_probes(tensor->data);
    float value = probes ? probes[index] : 0;
    if (!probes)
        payload_read(tensor->data, index * sizeof value, &value, sizeof value);
    return value;
}

static bool verify_row(struct expert *expert, struct device_queue *queue, const struct kept_row *row, double tolerance,
                       struct error *error)
{
    struct expert_task task = {row->inputs};
    bool right = expert_run(expert, queue, FORWARD, &(struct expert_task *){&task}, 1, 0, error) &&
                 (!task.fault || FAIL(error, "%s", task.fault));
    for (size_t i = 0; right && i < expert->spec.hidden; i++) {
        float expected = value_at(task.outputs.items, i), got = value_at(row->output.items, i);
        if (!(fabsf(got - expected) <= tolerance))
            right = FAIL(error, "expert.%u answered %g where the reference gives %g", row->expert, got, expected);
    }
    tensor_list_clear(&task.outputs);
    return right;
}

// Checks the rows of the expert of row `first`, unless an earlier row has that expert too.
static bool verify_expert(const struct reply_check *check, struct device_queue *queue, size_t first,
                          struct error *error)
{
    const struct kept_row *rows = check->rows.items;
    for (size_t i = 0; i < first; i++)
        if (rows[i].expert == rows[first].expert)
            return true;
    struct expert_spec spec = check->spec;
    spec.seed = expert_seed(spec.seed, numbered_expert_uid(rows[first].expert).text);
    struct expert *expert = expert_create(queue, &spec, error);
    bool right = expert != NULL;
    for (size_t i = first; right && i < check->rows.count; i++)
        right = rows[i].expert != rows[first].expert || verify_row(expert, queue, &rows[i], check->tolerance, error);
    expert_destroy(expert);
    return right;
}

bool reply_check_verify(const struct reply_check *check, struct error *error)
{
    struct device *device = reference_device_open();
    struct device_queue *queue = device_queue_open(device);
    bool right = true;
    for (size_t i = 0; right && i < check->rows.count; i++)
        right = verify_expert(check, queue, i, error);
    device_queue_close(queue);
    device_close(device);
    return right;
}

void reply_check_free(struct reply_check *check)
{
    for (size_t i = 0; i < check->rows.count; i++) {
        tensor_list_clear(&check->rows.items[i].inputs);
        tensor_list_clear(&check->rows.items[i].output);
    }
    free(check->rows.items);
}
