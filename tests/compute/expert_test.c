// Every expert class on every device, against PyTorch's numbers, finite differences and the plain reference.
#include "base/random.h"
#include "base/text.h"
#include "compute/cpu/cpu.h"
#include "compute/expert_state.h"
#include "compute/experts/class.h"
#include "compute/optimizer.h"
#include "tests/devices/suite.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <math.h>

static struct device *device;
static struct device_queue *queue;
static struct error error;

static void take_device(struct device *opened)
{
    if (device) {
        device_queue_close(queue);
        device_close(device);
    }
    device = opened;
    queue = device ? device_queue_open(device) : NULL;
}

static void close_device(void)
{
    take_device(NULL);
    expect_no_leaks();
}

TestSuite(expert, .fini = close_device);

static struct expert *create(struct expert_spec spec, const json_t *weights)
{
    struct expert *expert = expert_create(queue, &spec, &error);
    struct tensor_file file = {0};
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)weights, name, value)
        tensor_file_add(&file, name, tensor_at(value, ""));
    cr_assert(expert && (!weights || expert_import(expert, queue, &file, &error)), "%s", error.message);
    tensor_file_free(&file);
    return expert;
}

// Runs one request. The caller clears the returned list.
static struct tensor_list pass(struct expert *expert, enum direction direction, struct tensor_list inputs)
{
    struct expert_task task = {inputs};
    task.inputs.count -= direction == FORWARD; // the gradient is last
    cr_assert(expert_accepts(&expert->spec, direction, &task.inputs, true, &error), "%s", error.message);
    cr_assert(expert_run(expert, queue, direction, &(struct expert_task *){&task}, 1, 7, &error), "%s", error.message);
    return task.outputs;
}

static void expect_pass(struct expert *expert, enum direction direction, struct tensor_list inputs,
                        const json_t *vector, const char *expected)
{
    struct tensor_list outputs = pass(expert, direction, inputs);
    expect_tensor(outputs.items, vector, expected, 1e-5);
    tensor_list_clear(&outputs);
}

static struct tensor_list inputs_of(const json_t *vector)
{
    struct tensor_list inputs = {.count = 0};
    for (; inputs.count < json_array_size(at(vector, "inputs")); inputs.count++)
        inputs.items[inputs.count] = tensor_at(json_array_get(at(vector, "inputs"), inputs.count), "");
    inputs.items[inputs.count++] = tensor_at(vector, "grad_output");
    return inputs;
}

// With `before`, it compares `expected` with the weights' decrease, which after one SGD step at rate 1 is the gradient.
static void expect_weights(const struct expert *expert, const json_t *expected, const json_t *before)
{
    struct tensor_file state = {0};
    const char *name;
    json_t *value;
    cr_assert(expert_export(expert, queue, &state, &error));
    json_object_foreach ((json_t *)expected, name, value) {
        const float *got = floats_of(tensor_file_find(&state, name)), *wanted = floats_at(value, "");
        const float *start = before ? floats_at(json_object_get(before, name), "") : NULL;
        size_t count = tensor_count(tensor_file_find(&state, name));
        double largest = 0;
        // The keys' bias has no true gradient, and Adam makes steps of its rounding noise.
        for (size_t i = 0; i < count; i++)
            if (before || !strstr(name, "in_proj_bias") || i * 3 / count != 1)
                largest =
                    fmax(largest, isnan(got[i]) ? INFINITY : fabsf((start ? start[i] - got[i] : got[i]) - wanted[i]));
        cr_expect_lt(largest, 1e-5, "%s is off by %g", name, largest);
    }
    tensor_file_free(&state);
}

static void check_vector(enum expert_kind kind, const json_t *vector)
{
    struct expert_spec spec = {kind,
                               (size_t)number_at(vector, "hid"),
                               .without_dropout = true,
                               .optimizer = {OPTIMIZER_SGD, 1},
                               .heads = (size_t)json_integer_value(json_object_get(vector, "heads")),
                               .inner = (size_t)json_integer_value(json_object_get(vector, "ff"))};
    struct tensor_list inputs = inputs_of(vector);
    struct expert *expert = create(spec, at(vector, "weights"));
    expect_pass(expert, FORWARD, inputs, vector, "output");
    expect_pass(expert, BACKWARD, inputs, vector, "grad_input");
    expect_weights(expert, json_object_get(vector, "weight_grads"), at(vector, "weights"));
    expert_destroy(expert);
    spec.optimizer = (struct optimizer_spec){OPTIMIZER_ADAM};
    expert = create(spec, at(vector, "weights"));
    for (int step = 1; step <= 3 && json_object_get(vector, "weights_after_1"); step++) {
        struct tensor_list outputs = pass(expert, BACKWARD, inputs);
        tensor_list_clear(&outputs);
        expect_weights(expert, json_object_get(vector, arena_print(&test_arena, "weights_after_%d", step)), NULL);
        if (step == 3)
            expect_pass(expert, FORWARD, inputs, vector, "output_after_last_step");
    }
    expert_destroy(expert);
    tensor_list_clear(&inputs);
}

static void check_against_pytorch(void)
{
    check_vector(EXPERT_FFN, vectors_load("expert_ffn"));
    check_vector(EXPERT_TRANSFORMER, vectors_load("expert_transformer"));
    check_vector(EXPERT_TRANSFORMER, at(vectors_load("expert_other"), "transformer_2_heads"));
    check_vector(EXPERT_DET_DROPOUT, at(vectors_load("expert_other"), "det_dropout"));
    check_vector(EXPERT_FFN_2020, at(vectors_load("expert_other"), "ffn_2020"));
}

static const struct expert_spec ODD_SPECS[] = {{EXPERT_FFN, 7},
                                               {EXPERT_FFN, 36},
                                               {EXPERT_FFN_2020, 5},
                                               {EXPERT_DET_DROPOUT, 9},
                                               {EXPERT_TRANSFORMER, 15, .heads = 3, .inner = 11},
                                               {EXPERT_TRANSFORMER, 32}};

// Collects the outputs of one batch of three requests, their gradients, and then the weights after a step with
// clipping.
static void run_batch(struct expert_spec spec, size_t rows, struct tensor_file *results)
{
    spec.optimizer = (struct optimizer_spec){OPTIMIZER_SGD, 1, .clip_norm = 5};
    struct expert *expert = create(spec, NULL);
    struct expert_task tasks[3];
    for (enum direction direction = FORWARD; direction <= BACKWARD; direction++) {
        for (size_t i = 0; i < COUNT_OF(tasks); i++) {
            tasks[i].inputs = random_expert_inputs(&spec, i == 1 ? rows : 1, i == 2 ? 20 : 5, i);
            if (direction == FORWARD)
                payload_release(tasks[i].inputs.items[--tasks[i].inputs.count].data);
        }
        cr_assert(
            expert_run(expert, queue, direction, (struct expert_task *[]){tasks, tasks + 1, tasks + 2}, 3, 1, &error),
            "%s", error.message);
        for (size_t i = 0; i < COUNT_OF(tasks); i++) {
            tensor_file_add(results, "answer", tasks[i].outputs.items[0]);
            tasks[i].outputs.items[0].data = NULL;
            tensor_list_clear(&tasks[i].outputs);
            tensor_list_clear(&tasks[i].inputs);
        }
    }
    cr_assert(expert_export(expert, queue, results, &error));
    expert_destroy(expert);
}

static void expect_same_results(struct tensor_file *got, struct tensor_file *expected, const struct expert_spec *spec)
{
    for (size_t i = 0; i < expected->tensors.count; i++) {
        double difference = largest_difference(&got->tensors.items[i].tensor, &expected->tensors.items[i].tensor);
        cr_expect_lt(difference, 5e-5, "class %d at %zu: %s (%zu) is off by %g", spec->kind, spec->hidden,
                     expected->tensors.items[i].name, i, difference);
    }
    tensor_file_free(got);
    tensor_file_free(expected);
}

static void expect_case_to_pass(void *context, const char *name, size_t trials, const char *failure)
{
    (void)context;
    cr_expect(trials > 0 && !failure, "%s on %s: %s", name, device->name, failure);
}

static void check_against_reference(void)
{
    suite_run(device, &(struct suite_options){.is_quick = !device->is_gpu, .report = expect_case_to_pass});
}

Test(expert, the_reference_matches_pytorch)
{
    take_device(reference_device_open());
    check_against_pytorch();
}

Test(expert, the_cpu_matches_pytorch_and_the_reference_with_each_family_of_instructions)
{
    for (size_t rank = 0; row_kernels_at(rank); rank++) {
        take_device(cpu_device_open(3, row_kernels_at(rank)));
        check_against_pytorch();
        check_against_reference();
    }
}

Test(expert, a_gpu_matches_pytorch_and_the_reference)
{
    take_device(hardware_gpu_open());
    check_against_pytorch();
    check_against_reference();
}

Test(expert, an_emulated_gpu_matches_pytorch)
{
    take_device(emulated_gpu_open());
    check_against_pytorch();
}

Test(expert, a_batch_gives_the_same_in_small_blocks)
{
    take_device(reference_device_open());
    for (size_t i = 0; i < COUNT_OF(ODD_SPECS); i++) {
        struct expert_spec spec = ODD_SPECS[i];
        struct tensor_file got = {0}, expected = {0};
        spec.without_dropout = true;
        device->block_rows = 1000;
        run_batch(spec, 23, &expected);
        device->block_rows = 7;
        run_batch(spec, 23, &got);
        expect_same_results(&got, &expected, &spec);
    }
}

// Returns the dot product of the output and its gradient, with `*value` shifted.
static double objective(struct expert *expert, struct tensor_list inputs, float *value, float shift)
{
    float before = *value;
    *value += shift;
    struct tensor_list outputs = pass(expert, FORWARD, inputs);
    const float *output = floats_of(outputs.items), *gradient = floats_of(&inputs.items[inputs.count - 1]);
    double sum = 0;
    for (size_t i = 0; i < tensor_count(outputs.items); i++)
        sum += (double)output[i] * gradient[i];
    tensor_list_clear(&outputs);
    *value = before;
    return sum;
}

// A kink of ReLU may lie within a step, so the better of two steps counts.
static void expect_slope(struct expert *expert, struct tensor_list inputs, float *value, double expected)
{
    double miss = INFINITY;
    for (int i = 0; i < 2; i++) {
        float step = i ? 1e-2F : 1e-3F;
        miss = fmin(
            miss, fabs((objective(expert, inputs, value, step) - objective(expert, inputs, value, -step)) / (2 * step) -
                       expected));
    }
    cr_expect_lt(miss, 3e-3 * (1 + fabs(expected)), "class %d: %g is off by %g", expert->spec.kind, expected, miss);
}

// This holds with dropout too, since the same batch number draws the same masks.
Test(expert, gradients_agree_with_finite_differences)
{
    take_device(reference_device_open());
    for (size_t i = 0; i < COUNT_OF(ODD_SPECS); i++) {
        struct expert_spec spec = ODD_SPECS[i];
        struct expert *frozen = create(spec, NULL);
        spec.optimizer = (struct optimizer_spec){OPTIMIZER_SGD, 1};
        struct expert *stepped = create(spec, NULL);
        struct tensor_list inputs = random_expert_inputs(&spec, 3, 5, 9), gradients = pass(stepped, BACKWARD, inputs);
        float *input = (float *)(void *)inputs.items[0].data->slices[0].block->data;
        for (size_t place = 0; place < tensor_count(inputs.items); place += 1 + tensor_count(inputs.items) / 20)
            expect_slope(frozen, inputs, input + place, floats_of(gradients.items)[place]);
        for (size_t index = 0; index < class_of(&spec)->parameter_count; index++) {
            for (size_t sample = 0; sample < 4; sample++) {
                size_t place = parameter_offset(&spec, index) + sample * (parameter_floats(&spec, index) - 1) / 3;
                expect_slope(frozen, inputs, frozen->weights + place, frozen->weights[place] - stepped->weights[place]);
            }
        }
        tensor_list_clear(&inputs);
        tensor_list_clear(&gradients);
        expert_destroy(frozen);
        expert_destroy(stepped);
    }
}

static double distance_after_step(struct optimizer_spec optimizer, float first_input)
{
    struct expert_spec spec = {EXPERT_FFN, 16, .optimizer = optimizer};
    struct expert *before = create(spec, NULL), *after = create(spec, NULL);
    struct tensor_list inputs = random_expert_inputs(&spec, 8, 1, 1);
    memcpy(inputs.items[0].data->slices[0].block->data, &first_input, sizeof first_input);
    struct tensor_list gradients = pass(after, BACKWARD, inputs);
    double squares = 0;
    for (size_t index = 0; index < class_of(&spec)->parameter_count; index++)
        for (size_t i = parameter_offset(&spec, index), end = i + parameter_floats(&spec, index); i < end; i++)
            squares += pow(after->weights[i] - before->weights[i], 2);
    tensor_list_clear(&inputs);
    tensor_list_clear(&gradients);
    expert_destroy(before);
    expert_destroy(after);
    return sqrt(squares);
}

Test(expert, clipping_the_schedule_and_the_guard_against_nan)
{
    take_device(reference_device_open());
    cr_expect_float_eq(distance_after_step((struct optimizer_spec){OPTIMIZER_SGD, .clip_norm = 2}, 1), 0.01 * 2, 1e-6);
    cr_expect_gt(distance_after_step((struct optimizer_spec){OPTIMIZER_SGD}, 1), 0.1);
    cr_expect_eq(distance_after_step((struct optimizer_spec){OPTIMIZER_NONE}, 1), 0);
    cr_expect_eq(distance_after_step((struct optimizer_spec){OPTIMIZER_ADAM}, NAN), 0);
    static const double FACTORS[][2] = {{0, 0}, {5, 0.5}, {10, 1}, {60, 0.5}, {110, 0}, {500, 0}};
    for (size_t i = 0; i < COUNT_OF(FACTORS); i++)
        cr_expect_float_eq(
            optimizer_update_at(&(struct optimizer_spec){OPTIMIZER_SGD, 1, 0, 10, 110}, (uint64_t)FACTORS[i][0]).rate,
            FACTORS[i][1], 1e-7);
}

Test(expert, sizes_and_costs_are_hiveminds)
{
    static const struct {
        enum expert_kind kind;
        double parameters, flops;
    } CASES[] = {{EXPERT_FFN, 8395776, 16777216},
                 {EXPERT_FFN_2020, 25191424, 50331648},
                 {EXPERT_TRANSFORMER, 12596224, 128 * 25690112.0},
                 {EXPERT_DET_DROPOUT, 4197376, 8388608}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        struct expert_spec spec = {CASES[i].kind, 1024, .optimizer.kind = OPTIMIZER_ADAM};
        cr_expect_eq((double)expert_parameter_bytes(&spec), 4 * CASES[i].parameters);
        cr_expect_eq(expert_cost(&spec, FORWARD, 1, 128).flops, CASES[i].flops);
    }
}

Test(expert, training_goes_on_from_a_file_as_if_it_had_not_stopped, .init = shell_enter, .fini = shell_leave)
{
    take_device(reference_device_open());
    struct expert_spec spec = {EXPERT_FFN, 8, .optimizer.kind = OPTIMIZER_ADAM};
    struct tensor_list inputs = random_expert_inputs(&spec, 4, 1, 1), outputs;
    struct expert *experts[2] = {create(spec, NULL)};
    struct tensor_file states[2] = {0};
    for (int step = 0; step < 3; step++) {
        outputs = pass(experts[0], BACKWARD, inputs);
        tensor_list_clear(&outputs);
    }
    cr_assert(expert_export(experts[0], queue, states, &error) && tensor_file_write(states, "state", &error), "%s",
              error.message);
    // This file holds the same state, in the first version of the format.
    cr_assert(tensor_file_read(states + 1, SOURCE_DIR "/tests/compute/checkpoint_format_1.safetensors", &error), "%s",
              error.message);
    spec.seed++;
    experts[1] = create(spec, NULL);
    cr_assert(expert_import(experts[1], queue, states + 1, &error), "%s", error.message);
    for (int i = 0; i < 2; i++) {
        outputs = pass(experts[i], BACKWARD, inputs);
        tensor_list_clear(&outputs);
        tensor_file_free(states + i);
        cr_assert(expert_export(experts[i], queue, states + i, &error) && experts[i]->steps == 4);
        expert_destroy(experts[i]);
    }
    cr_assert_eq(states->tensors.count, 18);
    expect_same_results(states, states + 1, &spec);
    cr_assert(tensor_file_read(states, "state", &error) && tensor_file_find(states, "optimizer.exp_avg_sq.ffn.weight"));
    tensor_file_free(states);
    tensor_list_clear(&inputs);
}
