// expert_run: decodes the requests, takes them through the expert a block at a time, and encodes the answers.
#include "base/hash.h"
#include "base/memory.h"
#include "compute/experts/block.h"
#include "compute/optimizer.h"

#include <stdlib.h>

// A request that has been decoded.
struct entry {
    struct expert_task *task;
    struct payload *inputs[TENSOR_LIST_MAX]; // float32; a shadow's are its probes
    struct block *result;
    size_t samples, positions;
};

struct batch {
    struct expert *expert;
    struct device_queue *queue;
    enum direction direction;
    uint64_t dropout_seed;
    ARRAY(struct entry) entries;
};

// A position among the batch's samples, which are ordered by entry.
struct cursor {
    const struct entry *entry;
    size_t sample;
};

// How many rows of probes a shadow has; 0 if it is not whole.
static size_t probe_rows(const struct tensor *tensor)
{
    return payload_probes(tensor->data) ? tensor->data->slices[0].block->probe_rows : 0;
}

static struct payload *decode(const struct batch *batch, struct expert_task *task, size_t index)
{
    const struct tensor *tensor = &task->inputs.items[index];
    size_t rows = batch->expert->spec.shadow ? probe_rows(tensor) : 0;
    const float *probes = rows && rows == probe_rows(task->inputs.items) ? payload_probes(tensor->data) : NULL;
    struct error ignored;
    struct payload *decoded = probes ? payload_copy_of(span_of(probes, rows * SHADOW_PROBES * sizeof(float)))
                              : batch->expert->spec.shadow ? NULL
                                                           : tensor_decode(tensor, &ignored);
    if (!decoded)
        task->fault = batch->expert->spec.shadow ? "a shadow tensor arrived incomplete or out of order"
                                                 : "a compressed tensor is malformed, or too large to decode";
    return decoded;
}

static void release_entry(struct entry *entry)
{
    for (size_t i = 0; i < TENSOR_LIST_MAX; i++)
        payload_release(entry->inputs[i]);
    block_release(entry->result);
}

static size_t result_bytes(const struct batch *batch, const struct entry *entry)
{
    return entry->samples * entry->positions * batch->expert->spec.hidden * sizeof(float);
}

// Each result gets a block of its own, so that a caller who reads slowly does not keep other callers' results in
// memory.
static void admit(struct batch *batch, struct expert_task *task)
{
    bool shadow = batch->expert->spec.shadow;
    struct entry entry = {task, .samples = shadow ? probe_rows(task->inputs.items) : task->inputs.items[0].shape[0],
                          .positions = shadow ? 1 : task_positions(task)};
    for (size_t i = 0; i < task->inputs.count && !task->fault; i++)
        entry.inputs[i] = decode(batch, task, i);
    if (!task->fault &&
        !(entry.result = block_try_allocate_in(batch->queue->device->host_pool, result_bytes(batch, &entry))))
        task->fault = "the host has no memory for the output";
    if (task->fault)
        release_entry(&entry);
    else
        *ARRAY_APPEND(batch->entries) = entry;
}

// Returns the number of samples in the block at `start`. Sequences of different lengths cannot share a block.
static size_t count_block(const struct batch *batch, struct cursor start)
{
    size_t most = block_samples(batch->queue->device->block_rows, start.entry->positions), count = 0;
    for (const struct entry *entry = start.entry;
         entry < batch->entries.items + batch->entries.count && entry->positions == start.entry->positions; entry++)
        count += entry->samples;
    count -= start.sample;
    return divide_up(count, divide_up(count, most)); // blocks of even size, so that the last is not tiny
}

// Moves the cursor by up to `most` samples within one entry, and returns how many.
static size_t advance(struct cursor *cursor, size_t most)
{
    size_t count = MIN(most, cursor->entry->samples - cursor->sample);
    cursor->sample += count;
    if (cursor->sample == cursor->entry->samples)
        *cursor = (struct cursor){cursor->entry + 1};
    return count;
}

static void upload_range(struct device_queue *queue, float *destination, const struct payload *payload, size_t first,
                         size_t count)
{
    struct payload *part = payload_part(payload, first * sizeof(float), count * sizeof(float));
    device_queue_upload_payload(queue, destination, part);
    payload_release(part);
}

static void upload_input(struct pass *pass, struct cursor cursor, size_t index, float *destination,
                         size_t sample_floats)
{
    for (size_t done = 0, count; destination && done < pass->samples; done += count) {
        struct cursor here = cursor;
        count = advance(&cursor, pass->samples - done);
        upload_range(pass->queue, destination + done * sample_floats, here.entry->inputs[index],
                     here.sample * sample_floats, count * sample_floats);
    }
}

// Queues one block's uploads, computation and downloads, and moves the cursor to the next block.
static void queue_block(struct pass *pass, struct cursor *cursor)
{
    size_t sample_floats = pass->positions * pass->spec.hidden;
    upload_input(pass, *cursor, 0, pass->input, sample_floats);
    upload_input(pass, *cursor, 1, pass->mask,
                 class_of(&pass->spec)->mask == MASK_OF_POSITIONS ? pass->positions : sample_floats);
    upload_input(pass, *cursor, pass->mask ? 2 : 1, pass->gradient, sample_floats);
    const float *result = class_of(&pass->spec)->run(pass);
    for (size_t done = 0, count; done < pass->samples; done += count) {
        struct cursor here = *cursor;
        count = advance(cursor, pass->samples - done);
        size_t sample_bytes = sample_floats * sizeof(float);
        device_queue_download_slice(
            pass->queue, (struct slice){here.entry->result, here.sample * sample_bytes, count * sample_bytes},
            result + done * sample_floats);
    }
}

static size_t scratch_bytes(const struct batch *batch)
{
    double most = 0;
    for (struct cursor cursor = {batch->entries.items}; cursor.entry < batch->entries.items + batch->entries.count;) {
        size_t samples = count_block(batch, cursor);
        most = MAX(
            most, block_cost(&batch->expert->spec, batch->direction, samples, cursor.entry->positions).workspace_bytes);
        while (samples > 0)
            samples -= advance(&cursor, samples);
    }
    return (size_t)most;
}

// The workspace holds the weights' gradients, the optimizer's scratch, and then the scratch that each block uses anew.
static bool compute(struct batch *batch, struct error *error)
{
    const struct expert_spec *spec = &batch->expert->spec;
    bool learns = spec_learns(spec, batch->direction);
    size_t gradient_floats = learns ? expert_parameter_bytes(spec) / sizeof(float) : 0;
    size_t fixed_floats = gradient_floats + (learns ? optimizer_scratch_floats(spec) : 0);
    float *workspace = device_queue_workspace(batch->queue, fixed_floats * sizeof(float) + scratch_bytes(batch), error);
    if (!workspace)
        return false;
    struct cursor cursor = {batch->entries.items};
    for (uint64_t block = 0; cursor.entry < batch->entries.items + batch->entries.count; block++) {
        struct pass pass = block_lay_out(spec, batch->direction, count_block(batch, cursor), cursor.entry->positions,
                                         workspace + fixed_floats);
        pass.queue = batch->queue;
        pass.weights = batch->expert->weights;
        pass.weight_gradients = learns ? workspace : NULL;
        pass.accumulates = block > 0;
        pass.dropout_seed = (uint32_t)hash_combine(batch->dropout_seed, block);
        queue_block(&pass, &cursor);
    }
    return learns ? optimizer_step(batch->expert, batch->queue, workspace, workspace + gradient_floats, error)
                  : batch->queue->device->ops->finish(batch->queue, error);
}

// A mask has no gradient; hivemind answers with zeros of its type.
static struct tensor zeros_like(struct tensor tensor, bool shadow)
{
    size_t size = tensor_bytes(&tensor);
    struct block *block = shadow ? block_shadow(size, (float[SHADOW_PROBES]){0}) : block_allocate(size);
    if (!shadow)
        memset(block->data, 0, size);
    tensor.data = payload_of_block(block, size);
    return tensor;
}

static enum codec answer_codec(const struct batch *batch)
{
    return batch->direction == BACKWARD ? batch->expert->spec.input_codec : CODEC_NONE;
}

// Fills in the task's outputs. It takes over `result`, which is float32 and has the shape of the first input. The
// answer has that input's type.
static void answer(const struct batch *batch, struct expert_task *task, struct payload *result)
{
    const struct expert_spec *spec = &batch->expert->spec;
    struct tensor *output = &task->outputs.items[task->outputs.count++];
    *output = task->inputs.items[0];
    output->data = result;
    output->dtype = DTYPE_FLOAT32;
    output->codec = CODEC_NONE;
    output->is_wide = false;
    if (batch->direction == BACKWARD && class_of(spec)->mask != MASK_NONE)
        task->outputs.items[task->outputs.count++] = zeros_like(task->inputs.items[1], spec->shadow);
    if (spec->shadow && class_of(spec)->run) {
        output->codec = answer_codec(batch);
    } else if (!spec->shadow && !tensor_encode_as(output, task->inputs.items[0].dtype, answer_codec(batch))) {
        task->fault = "the host has no memory for the output";
        tensor_list_clear(&task->outputs);
    }
}

static struct payload *result_of(const struct batch *batch, const struct entry *entry)
{
    if (!batch->expert->spec.shadow)
        return payload_of_block(block_retain(entry->result), result_bytes(batch, entry));
    struct tensor encoded = entry->task->inputs.items[0];
    encoded.codec = answer_codec(batch);
    size_t size = tensor_bytes(&encoded);
    return payload_of_block(
        block_shadow_of_rows(size, (const float *)(const void *)entry->result->data, entry->samples), size);
}

// Runs an identity expert (nop). Payloads are immutable, so the output can share the input's bytes.
static void pass_through(struct batch *batch, struct expert_task *task)
{
    const struct tensor *last = &task->inputs.items[task->inputs.count - 1];
    bool is_float32 = last->dtype == DTYPE_FLOAT32 && !last->codec;
    struct payload *result = is_float32 ? payload_retain(last->data) : decode(batch, task, task->inputs.count - 1);
    if (result)
        answer(batch, task, result);
}

bool expert_is_intact(const struct expert *expert, struct error *error)
{
    return !expert->is_damaged ||
           FAIL(error,
                "%s failed within a step of this expert's optimizer, so its weights are lost; restart the server",
                expert->device->name);
}

bool expert_run(struct expert *expert, struct device_queue *queue, enum direction direction,
                struct expert_task *const *tasks, size_t count, uint64_t batch_number, struct error *error)
{
    struct batch batch = {expert, queue, direction, hash_combine(expert->spec.seed, batch_number)};
    for (size_t i = 0; i < count; i++) {
        tasks[i]->outputs.count = 0;
        tasks[i]->fault = NULL;
        (class_of(&expert->spec)->run ? admit : pass_through)(&batch, tasks[i]);
    }
    bool succeeded = batch.entries.count == 0 || (expert_is_intact(expert, error) && compute(&batch, error));
    for (size_t i = 0; i < batch.entries.count; i++) {
        if (succeeded)
            answer(&batch, batch.entries.items[i].task, result_of(&batch, &batch.entries.items[i]));
        release_entry(&batch.entries.items[i]);
    }
    free(batch.entries.items);
    return succeeded;
}
