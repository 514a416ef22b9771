// The training workload's small model: a network with one hidden layer, which learns to imitate a smaller one from
// noisy examples. Each peer's examples lie around a centre of their own, so no peer can learn the whole task alone. Its
// arithmetic gives the same bits on every machine.
#pragma once

#include "base/random.h"

#define TASK_INPUTS 32
#define TASK_HIDDEN 96
#define TASK_OUTPUTS 8
#define TASK_PARAMETERS ((TASK_INPUTS + 1) * TASK_HIDDEN + (TASK_HIDDEN + 1) * TASK_OUTPUTS)
#define HELD_OUT_EXAMPLES 256

struct example {
    float inputs[TASK_INPUTS], targets[TASK_OUTPUTS];
};

struct training_task {
    uint64_t seed;
    float teacher[TASK_PARAMETERS];
    struct example held_out[HELD_OUT_EXAMPLES]; // of all shards, and without noise
};

struct learner {
    float parameters[TASK_PARAMETERS], first_moments[TASK_PARAMETERS], second_moments[TASK_PARAMETERS];
    uint64_t shard, step_count;
};

void training_task_init(struct training_task *task, uint64_t seed, uint64_t shard_count);
// All learners of a task start from the same parameters.
void learner_init(struct learner *learner, const struct training_task *task, uint64_t shard);
// Takes one step on the shard's batch of that number: of Adam, or with a rate of 0 by the plain gradient.
void learner_step(struct learner *learner, const struct training_task *task, uint64_t batch, double rate);
// The mean squared error on the held-out examples.
double learner_loss(const struct learner *learner, const struct training_task *task);
