// The device suite's cases for whole experts. A shape's rows are the samples of the largest request, and its width the
// hidden size.
#include "base/thread.h"
#include "compute/expert_state.h"
#include "tests/devices/trial.h"

#define TOLERANCE 5e-5
#define REQUESTS 3
#define SIDE_BY_SIDE 4

static const struct shape FFN_SHAPES[] = {{1, 7}, {140, 36}, {1900, 36, true}, {4, 1024, true}, {17000, 8, true}, {0}};
static const struct shape RELU_SHAPES[] = {{70, 5}, {9, 12}, {0}};
static const struct shape TRANSFORMER_SHAPES[] = {{3, 15}, {2, 32}, {3, 128, true}, {0}};
static const struct shape SIDE_BY_SIDE_SHAPES[] = {{9, 12}, {500, 64, true}, {0}};

struct tensor_list random_expert_inputs(const struct expert_spec *spec, size_t samples, uint32_t positions,
                                        uint64_t seed)
{
    struct tensor_list inputs = expert_schema(spec, samples);
    struct random random = {seed};
    if (spec->kind == EXPERT_TRANSFORMER)
        inputs.items[0].shape[1] = inputs.items[1].shape[1] = positions;
    inputs.items[inputs.count++] = inputs.items[0];
    for (struct tensor *tensor = inputs.items; tensor < inputs.items + inputs.count; tensor++) {
        uint8_t *bytes;
        tensor->data = payload_allocate(tensor_bytes(tensor), &bytes);
        memset(bytes, 0, tensor->data->size);
        if (tensor->dtype == DTYPE_FLOAT32)
            random_floats(&random, (float *)(void *)bytes, tensor_count(tensor), 1.5F);
        for (size_t i = 0; tensor->dtype != DTYPE_FLOAT32 && i < tensor_count(tensor); i++)
            bytes[i * dtype_bytes(tensor->dtype)] = (random_below(&random, 4) == 0) == (tensor->dtype == DTYPE_BOOL);
    }
    return inputs;
}

struct batch_of_requests {
    struct expert *expert;
    enum direction direction;
    size_t samples;
    uint64_t seed;
    struct expert_task tasks[REQUESTS];
    bool succeeded;
    struct error error;
};

static void run_batch(struct batch_of_requests *batch, struct device_queue *queue)
{
    const struct expert_spec *spec = &batch->expert->spec;
    struct expert_task *tasks = batch->tasks;
    uint32_t positions = spec->hidden < TRANSFORMER_POSITIONS ? 5 : TRANSFORMER_POSITIONS;
    for (size_t i = 0; i < REQUESTS; i++) {
        tasks[i].inputs =
            random_expert_inputs(spec, i == 1 ? batch->samples : 1, i == 2 ? 4 : positions, batch->seed + i);
        if (batch->direction == FORWARD)
            payload_release(tasks[i].inputs.items[--tasks[i].inputs.count].data);
    }
    batch->succeeded = expert_run(batch->expert, queue, batch->direction,
                                  (struct expert_task *[]){tasks, tasks + 1, tasks + 2}, REQUESTS, 1, &batch->error);
}

static void keep(struct trial *trial, const struct tensor *tensor)
{
    payload_read(tensor->data, 0, trial_result(trial, CONTENTS_FLOATS, tensor->data->size), tensor->data->size);
}

static void keep_answers(struct trial *trial, struct batch_of_requests *batch)
{
    if (!batch->succeeded)
        trial->error = batch->error;
    trial->has_failed |= !batch->succeeded;
    for (size_t i = 0; i < REQUESTS; i++) {
        if (batch->succeeded)
            keep(trial, batch->tasks[i].outputs.items);
        tensor_list_clear(&batch->tasks[i].outputs);
        tensor_list_clear(&batch->tasks[i].inputs);
    }
}

// Runs a forward pass and one or two optimizer steps, and then compares the weights and moments. Adam's rate is small,
// since it makes whole steps of the rounding noise in a gradient that is truly 0.
static void train(struct trial *trial, struct expert_spec spec)
{
    spec.hidden = trial->width;
    spec.optimizer = trial->variant ? (struct optimizer_spec){OPTIMIZER_ADAM, 1e-6}
                                    : (struct optimizer_spec){OPTIMIZER_SGD, 0.1, .clip_norm = 5};
    struct expert *expert = expert_create(trial->queue, &spec, &trial->error);
    trial->has_failed = !expert;
    for (uint64_t step = 0; step < 2 + trial->variant && !trial->has_failed; step++) {
        struct batch_of_requests batch = {expert, step ? BACKWARD : FORWARD, trial->rows, step};
        run_batch(&batch, trial->queue);
        keep_answers(trial, &batch);
    }
    struct tensor_file state = {0};
    trial->has_failed = trial->has_failed || !expert_export(expert, trial->queue, &state, &trial->error);
    for (size_t i = 0; i < state.tensors.count; i++)
        keep(trial, &state.tensors.items[i].tensor);
    tensor_file_free(&state);
    expert_destroy(expert);
}

static void ffn(struct trial *trial)
{
    train(trial, (struct expert_spec){EXPERT_FFN});
}

static void ffn_2020(struct trial *trial)
{
    train(trial, (struct expert_spec){EXPERT_FFN_2020});
}

static void det_dropout(struct trial *trial)
{
    train(trial, (struct expert_spec){EXPERT_DET_DROPOUT});
}

static void transformer(struct trial *trial)
{
    bool is_odd = trial->width % 2;
    train(trial, (struct expert_spec){EXPERT_TRANSFORMER, .heads = is_odd ? 3 : 4, .inner = is_odd ? 11 : 0});
}

static void *run_on_own_queue(void *context)
{
    struct batch_of_requests *batch = context;
    struct device_queue *queue = device_queue_open(batch->expert->device);
    run_batch(batch, queue);
    device_queue_close(queue);
    return NULL;
}

static void queues_side_by_side(struct trial *trial)
{
    struct expert *expert = expert_create(trial->queue, &(struct expert_spec){EXPERT_FFN, trial->width}, &trial->error);
    trial->has_failed = !expert;
    struct batch_of_requests batches[SIDE_BY_SIDE];
    pthread_t threads[SIDE_BY_SIDE];
    for (size_t i = 0; expert && i < SIDE_BY_SIDE; i++) {
        batches[i] = (struct batch_of_requests){expert, FORWARD, trial->rows + i, i};
        thread_start(&threads[i], "queue", run_on_own_queue, &batches[i]);
    }
    for (size_t i = 0; expert && i < SIDE_BY_SIDE; i++) {
        pthread_join(threads[i], NULL);
        keep_answers(trial, &batches[i]);
    }
    expert_destroy(expert);
}

// Coarse products move values across ReLU's kink, so those classes are judged at full precision only.
const struct suite_case EXPERT_CASES[] = {
    {"expert_ffn", ffn, 2, FFN_SHAPES, TOLERANCE, true, true},
    {"expert_transformer", transformer, 2, TRANSFORMER_SHAPES, TOLERANCE, true, true},
    {"expert_ffn_2020", ffn_2020, 2, RELU_SHAPES, TOLERANCE, false, true},
    {"expert_det_dropout", det_dropout, 2, RELU_SHAPES, TOLERANCE, false, true},
    {"queues_side_by_side", queues_side_by_side, 1, SIDE_BY_SIDE_SHAPES, TOLERANCE, false, true},
    {0},
};
