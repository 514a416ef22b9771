#include "net/moe/hosted.h"

#include <stdlib.h>

bool hosted_accepts(const struct expert_signature *signature, enum direction direction,
                    const struct tensor_list *inputs, bool complete, struct error *error)
{
    size_t expected = signature->inputs.count + (direction == BACKWARD ? signature->outputs.count : 0);
    if (inputs->count > expected || (complete && inputs->count < expected))
        return FAIL(error, "a %s request for this expert has %zu tensor%s, not %zu",
                    direction == FORWARD ? "forward" : "backward", expected, expected == 1 ? "" : "s", inputs->count);
    for (size_t i = 0; i < inputs->count; i++) {
        const struct tensor *tensor = &inputs->items[i];
        if (tensor->rank == 0 || tensor->shape[0] != inputs->items[0].shape[0])
            return FAIL(error, "tensor %zu is %s, and each needs one row for each sample of the batch", i,
                        tensor_describe(tensor).text);
        if (tensor->shape[0] == 0)
            return FAIL(error, "the batch is empty");
    }
    return true;
}

bool hosted_can_merge(const struct tensor_list *first, const struct tensor_list *second)
{
    for (size_t i = 0; i < first->count; i++) {
        struct tensor other = second->items[i];
        other.shape[0] = first->items[i].shape[0];
        if (other.dtype != first->items[i].dtype || !tensors_have_same_shape(&first->items[i], &other))
            return false;
    }
    return true;
}

static uint32_t rows_of(const struct expert_task *task)
{
    return task->fault ? 0 : task->inputs.items[0].shape[0];
}

// The task's outputs hold its decoded inputs until the batch has been joined.
static void decode(struct expert_task *task)
{
    struct error ignored;
    task->outputs = tensor_list_share(&task->inputs);
    for (size_t i = 0; i < task->outputs.count; i++)
        if (!tensor_to_plain(&task->outputs.items[i], &ignored))
            task->fault = "a compressed tensor is malformed, or the server has no memory to decode it";
}

static bool join(struct tensor_list *joined, struct expert_task *const *tasks, size_t count, uint32_t rows,
                 struct error *error)
{
    for (size_t i = 0; i < tasks[0]->inputs.count; i++) {
        struct tensor whole = {tasks[0]->inputs.items[i].dtype, tasks[0]->inputs.items[i].rank};
        memcpy(whole.shape, tasks[0]->inputs.items[i].shape, sizeof whole.shape);
        whole.shape[0] = rows;
        uint8_t *next = tensor_allocate(&whole, error);
        if (!next)
            return false;
        joined->items[joined->count++] = whole;
        for (size_t task = 0; task < count; task++) {
            const struct payload *part = tasks[task]->outputs.items[i].data;
            if (tasks[task]->fault)
                continue;
            payload_read(part, 0, next, part->size);
            next += part->size;
        }
    }
    return true;
}

static bool check_results(const struct tensor_list *results, size_t expected, uint32_t rows, struct error *error)
{
    if (results->count != expected)
        return FAIL(error, "the expert has given %zu tensors, and its schema has %zu", results->count, expected);
    for (size_t i = 0; i < results->count; i++)
        if (results->items[i].rank == 0 || results->items[i].shape[0] != rows)
            return FAIL(error, "the expert's result %zu is %s, and the batch has %u rows", i,
                        tensor_describe(&results->items[i]).text, rows);
    return true;
}

static void cut_apart(const struct tensor_list *results, const struct tensor_list *schema,
                      struct expert_task *const *tasks, size_t count)
{
    size_t first_row = 0;
    for (size_t task = 0; task < count; first_row += rows_of(tasks[task++])) {
        for (size_t i = 0; !tasks[task]->fault && i < results->count; i++) {
            struct tensor part = tensor_rows(&results->items[i], first_row, rows_of(tasks[task]));
            tensor_compress(&part, schema->items[i].codec);
            tasks[task]->outputs.items[tasks[task]->outputs.count++] = part;
        }
    }
}

bool hosted_run(struct expert_host *host, size_t expert, enum direction direction, struct expert_task *const *tasks,
                size_t count, struct error *error)
{
    const struct expert_signature *signature = &host->signatures[expert];
    const struct tensor_list *schema = direction == FORWARD ? &signature->outputs : &signature->inputs;
    struct hosted_batch batch = {expert, direction};
    uint32_t rows = 0;
    for (size_t task = 0; task < count; task++) {
        decode(tasks[task]);
        rows += rows_of(tasks[task]);
    }
    bool succeeded = rows == 0 || join(&batch.inputs, tasks, count, rows, error);
    for (size_t task = 0; task < count; task++)
        tensor_list_clear(&tasks[task]->outputs);
    if (succeeded && rows > 0)
        succeeded = host->compute(host, &batch, error) && check_results(&batch.outputs, schema->count, rows, error);
    if (succeeded)
        cut_apart(&batch.outputs, schema, tasks, count);
    tensor_list_clear(&batch.inputs);
    tensor_list_clear(&batch.outputs);
    return succeeded;
}
