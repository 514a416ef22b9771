#include "scenarios/workloads/training_model.h"

#include "base/exact_math.h"
#include "compute/device.h"

#include <math.h>

#define BATCH_EXAMPLES 16
#define TEACHER_HIDDEN 24
#define SHARD_SPREAD 0.5F
#define NOISE 0.2F

// The parameters as they lie in memory. A layer's rows are its inputs, so that the inner loops run along its outputs.
struct layers {
    float first[TASK_INPUTS][TASK_HIDDEN], first_biases[TASK_HIDDEN];
    float second[TASK_OUTPUTS][TASK_HIDDEN], second_biases[TASK_OUTPUTS];
};

static struct layers *layers_of(const float *parameters)
{
    return (struct layers *)parameters;
}

static void forward(const struct layers *layers, const float *inputs, float *hidden, float *outputs)
{
    memcpy(hidden, layers->first_biases, sizeof layers->first_biases);
    for (size_t i = 0; i < TASK_INPUTS; i++)
        for (size_t h = 0; h < TASK_HIDDEN; h++)
            hidden[h] += inputs[i] * layers->first[i][h];
    for (size_t h = 0; h < TASK_HIDDEN; h++)
        hidden[h] = MAX(hidden[h], 0);
    for (size_t o = 0; o < TASK_OUTPUTS; o++) {
        outputs[o] = layers->second_biases[o];
        for (size_t h = 0; h < TASK_HIDDEN; h++)
            outputs[o] += hidden[h] * layers->second[o][h];
    }
}

// Only the first `width` hidden units reach the outputs.
static void draw_parameters(float *parameters, struct random random, size_t width, float gain)
{
    struct layers *layers = layers_of(parameters);
    memset(layers, 0, sizeof *layers);
    for (size_t i = 0; i < TASK_INPUTS; i++)
        random_floats(&random, layers->first[i], TASK_HIDDEN, gain / sqrtf(TASK_INPUTS));
    for (size_t o = 0; o < TASK_OUTPUTS; o++)
        random_floats(&random, layers->second[o], width, gain / sqrtf((float)width));
}

static void draw_example(const struct training_task *task, uint64_t shard, struct random *random, float noise,
                         struct example *example)
{
    struct random of_shard = random_stream(task->seed, "shard", shard);
    float centre[TASK_INPUTS], hidden[TASK_HIDDEN], errors[TASK_OUTPUTS];
    random_floats(&of_shard, centre, TASK_INPUTS, SHARD_SPREAD);
    random_floats(random, example->inputs, TASK_INPUTS, 1);
    for (size_t i = 0; i < TASK_INPUTS; i++)
        example->inputs[i] += centre[i];
    forward(layers_of(task->teacher), example->inputs, hidden, example->targets);
    random_floats(random, errors, TASK_OUTPUTS, noise);
    for (size_t o = 0; o < TASK_OUTPUTS; o++)
        example->targets[o] += errors[o];
}

void training_task_init(struct training_task *task, uint64_t seed, uint64_t shard_count)
{
    struct random random = random_stream(seed, "held out", 0);
    task->seed = seed;
    draw_parameters(task->teacher, random_stream(seed, "teacher", 0), TEACHER_HIDDEN, 2.5F);
    for (size_t i = 0; i < HELD_OUT_EXAMPLES; i++)
        draw_example(task, i % shard_count, &random, 0, &task->held_out[i]);
}

void learner_init(struct learner *learner, const struct training_task *task, uint64_t shard)
{
    *learner = (struct learner){.shard = shard};
    draw_parameters(learner->parameters, random_stream(task->seed, "first weights", 0), TASK_HIDDEN, 1);
}

static void add_gradient(struct layers *restrict gradient, const struct layers *restrict layers,
                         const struct example *example)
{
    float hidden[TASK_HIDDEN], outputs[TASK_OUTPUTS], of_hidden[TASK_HIDDEN] = {0};
    forward(layers, example->inputs, hidden, outputs);
    for (size_t o = 0; o < TASK_OUTPUTS; o++) {
        float of_output = 2 * (outputs[o] - example->targets[o]) / (BATCH_EXAMPLES * TASK_OUTPUTS);
        gradient->second_biases[o] += of_output;
        for (size_t h = 0; h < TASK_HIDDEN; h++) {
            gradient->second[o][h] += of_output * hidden[h];
            of_hidden[h] += hidden[h] > 0 ? of_output * layers->second[o][h] : 0;
        }
    }
    for (size_t h = 0; h < TASK_HIDDEN; h++)
        gradient->first_biases[h] += of_hidden[h];
    for (size_t i = 0; i < TASK_INPUTS; i++)
        for (size_t h = 0; h < TASK_HIDDEN; h++)
            gradient->first[i][h] += example->inputs[i] * of_hidden[h];
}

void learner_step(struct learner *learner, const struct training_task *task, uint64_t batch, double rate)
{
    struct random random = random_stream(hash_combine(task->seed, learner->shard), "batch", batch);
    float gradient[TASK_PARAMETERS] = {0};
    for (size_t i = 0; i < BATCH_EXAMPLES; i++) {
        struct example example;
        draw_example(task, learner->shard, &random, NOISE, &example);
        add_gradient(layers_of(gradient), layers_of(learner->parameters), &example);
    }
    double steps = (double)++learner->step_count;
    struct update update = {learner->parameters, .gradients = gradient, TASK_PARAMETERS, 1, 1};
    if (rate > 0) {
        update.first_moments = learner->first_moments;
        update.second_moments = learner->second_moments;
        update.rate = (float)(rate / (1 - exact_exp(steps * exact_log(ADAM_BETA1))));
        update.root_correction = (float)(1 / sqrt(1 - exact_exp(steps * exact_log(ADAM_BETA2))));
    }
    reference_update(&update);
}

double learner_loss(const struct learner *learner, const struct training_task *task)
{
    double sum = 0;
    for (const struct example *example = task->held_out; example < task->held_out + HELD_OUT_EXAMPLES; example++) {
        float hidden[TASK_HIDDEN], outputs[TASK_OUTPUTS];
        forward(layers_of(learner->parameters), example->inputs, hidden, outputs);
        for (size_t o = 0; o < TASK_OUTPUTS; o++)
            sum += (outputs[o] - example->targets[o]) * (outputs[o] - example->targets[o]);
    }
    return sum / (HELD_OUT_EXAMPLES * TASK_OUTPUTS);
}
