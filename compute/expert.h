// An expert: a class, its weights and its optimizer's state on a device, and its passes over a batch of requests.
#pragma once

#include "compute/device.h"
#include "compute/tensor.h"

// In the order of `enum expert_kind`.
#define EXPERT_KINDS "ffn|nop|transformer|det_dropout|nop_delay|ffn_2020"
enum expert_kind {
    EXPERT_FFN,
    EXPERT_NOP,
    EXPERT_TRANSFORMER,
    EXPERT_DET_DROPOUT,
    EXPERT_NOP_DELAY,
    EXPERT_FFN_2020,
};

// A transformer's schema states this sequence length, but it accepts any up to the maximum, at which attention needs
// 256 MiB a sample.
#define TRANSFORMER_POSITIONS 128
#define TRANSFORMER_POSITIONS_MAX 2048

#define OPTIMIZER_KINDS "none|adam|sgd"
struct optimizer_spec {
    enum {
        OPTIMIZER_NONE,
        OPTIMIZER_ADAM,
        OPTIMIZER_SGD
    } kind;
    double learning_rate;                  // 0 for hivemind's: 0.001 for Adam, and 0.01 for SGD
    double clip_norm;                      // 0 for none
    uint64_t warmup_steps, training_steps; // of the linear schedule; `training_steps` = 0 turns it off
};

struct expert_spec {
    enum expert_kind kind;
    size_t hidden;
    uint64_t seed; // of the initial weights and of dropout
    // A shadow expert takes shadow tensors (base/block.h). It runs the same class with SHADOW_PROBES as its hidden
    // size, and takes a tensor's probes as its only row.
    bool shadow;
    struct optimizer_spec optimizer;
    enum codec input_codec; // what callers are told to send inputs in, and what their gradients come back in
    // Transformer only. 0 gives hivemind's defaults: 16 heads, and an inner width of four times the hidden size.
    size_t heads, inner;
    bool without_dropout;
};

struct expert {
    struct expert_spec spec;
    struct device *device;
    float *weights;
    float *moments; // Adam's first, then its second, each laid out as the weights; NULL until the first step
    uint64_t steps, skipped_steps;
    bool is_damaged; // the device failed within a step, which may have changed only some of the weights
};

enum direction {
    FORWARD,
    BACKWARD
};

// One request's part of a batch.
struct expert_task {
    struct tensor_list inputs;  // in a backward pass, followed by the output's gradient
    struct tensor_list outputs; // in a backward pass, a gradient for each input; empty after a failure
    const char *fault;          // static text, set if this request failed on its own
};

struct expert_cost {
    double flops, traffic_bytes, workspace_bytes, delay_s;
};

// Derives the seed of the expert with this uid from a seed that several experts share.
uint64_t expert_seed(uint64_t seed, const char *uid);
bool expert_spec_check(const struct expert_spec *spec, struct error *error);

// These describe the expert at its full size, shadow or not.
size_t expert_parameter_bytes(const struct expert_spec *spec);
// Returns the cost of one batch. `positions` counts for a transformer only.
struct expert_cost expert_cost(const struct expert_spec *spec, enum direction direction, size_t samples,
                               size_t positions);
// Describes the inputs of a request of that many samples, without data.
struct tensor_list expert_schema(const struct expert_spec *spec, size_t samples);
// Checks that a pass can take these tensors or, if they are not `complete`, that they are a valid start of its inputs.
// It looks only at their types and shapes.
bool expert_accepts(const struct expert_spec *spec, enum direction direction, const struct tensor_list *inputs,
                    bool complete, struct error *error);

// Returns false if `is_damaged` is set. Such an expert is neither run nor saved.
bool expert_is_intact(const struct expert *expert, struct error *error);

// The functions that take a queue block until the device is done, so they belong in jobs.
struct expert *expert_create(struct device_queue *queue, const struct expert_spec *spec, struct error *error);
void expert_destroy(struct expert *expert);
// Runs a batch of requests. Backward also takes one step of the optimizer with the sum of all gradients, unless they
// are not finite. Several queues may run one expert forward at once, but backward needs it alone. `batch_number` varies
// the dropout.
bool expert_run(struct expert *expert, struct device_queue *queue, enum direction direction,
                struct expert_task *const *tasks, size_t count, uint64_t batch_number, struct error *error);

// How far a lower precision may move a result of the order of 1: several times the rounding of an operand.
static inline double precision_tolerance(enum precision precision)
{
    return precision == PRECISION_BF16 ? 5e-2 : precision == PRECISION_TF32 ? 1e-2 : 0;
}

static inline size_t task_positions(const struct expert_task *task)
{
    return task->inputs.items[0].rank == 3 ? task->inputs.items[0].shape[1] : 1;
}
