// Layers and their gradients. `index` is that of a layer's weight among its class's parameters; its bias comes next.
#pragma once

#include "compute/experts/class.h"

// One block of a batch on its way through an expert.
struct pass {
    struct device_queue *queue;
    struct expert_spec spec;
    size_t samples, positions, rows; // rows = samples * positions
    float *weights;
    float *weight_gradients; // laid out as the weights; NULL unless the expert learns in this pass
    bool accumulates;        // add to the weight gradients of an earlier block
    float *input, *mask;
    float *gradient; // with respect to the output; NULL in a forward pass
    uint32_t dropout_seed;
    float *scratch;
    size_t scratch_floats; // taken so far
};

// Allocates scratch memory that lasts until the end of the pass.
float *pass_take(struct pass *pass, size_t floats);
float *pass_parameter(const struct pass *pass, size_t index);

float *linear(struct pass *pass, size_t index, float *input, enum activation activation);
// For a caller that fuses the bias into a later pass over the data.
float *linear_without_bias(struct pass *pass, size_t index, float *input);
// Returns the gradient with respect to the input, added to `onto` unless that is NULL.
float *linear_backward(struct pass *pass, size_t index, float *input, float *gradient, float *onto);

// A linear layer and GELU. In a backward pass, `*before` is GELU's input. A forward pass fuses the two and does not
// keep it.
float *linear_gelu(struct pass *pass, size_t index, float *input, float **before);

// Applies LayerNorm, and overwrites `values`. `bias` and `residual` may be NULL.
struct layer_norm normalize(struct pass *pass, size_t index, float *values, const float *bias, const float *residual,
                            float epsilon);
// Turns `gradient` into the gradient with respect to the norm's input, in place.
void normalize_backward(struct pass *pass, size_t index, const struct layer_norm *norm, float *gradient);

// Applies an element-wise operation and returns its output. A NULL `output` takes new scratch memory. `second` may be
// NULL if the kind does not use it.
float *apply(struct pass *pass, enum map_kind kind, float *output, const float *first, const float *second,
             size_t count, float factor);
// Within a pass, one `site` always drops the same elements, so this is its own backward pass. `output` is `values`, or
// NULL for new scratch memory; without dropout it returns `values` either way.
float *drop_out(struct pass *pass, unsigned site, float *output, float *values, size_t count);
