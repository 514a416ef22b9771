#include "compute/experts/layers.h"

#include "base/hash.h"
#include "base/memory.h"

#define DROPOUT_RATE 0.1

float *pass_take(struct pass *pass, size_t floats)
{
    float *taken = pass->scratch + pass->scratch_floats;
    pass->scratch_floats += round_up(floats, MATRIX_ALIGNMENT);
    return taken;
}

float *pass_parameter(const struct pass *pass, size_t index)
{
    return pass->weights + parameter_offset(&pass->spec, index);
}

static float *gradient_of(const struct pass *pass, size_t index)
{
    return pass->weight_gradients + parameter_offset(&pass->spec, index);
}

static size_t outputs_of(const struct pass *pass, size_t index)
{
    return spec_size(&pass->spec, class_of(&pass->spec)->parameters[index].rows);
}

static size_t inputs_of(const struct pass *pass, size_t index)
{
    return spec_size(&pass->spec, class_of(&pass->spec)->parameters[index].columns);
}

static float *project(struct pass *pass, size_t index, float *input, const float *bias, enum activation activation)
{
    size_t inputs = inputs_of(pass, index), outputs = outputs_of(pass, index);
    struct product product = {{pass_take(pass, pass->rows * outputs), outputs},
                              {input, inputs},
                              {pass_parameter(pass, index), inputs, true},
                              pass->rows,
                              outputs,
                              inputs,
                              {1, 1},
                              1,
                              false,
                              bias,
                              activation};
    pass->queue->device->ops->multiply(pass->queue, &product);
    return product.output.data;
}

float *linear(struct pass *pass, size_t index, float *input, enum activation activation)
{
    return project(pass, index, input, pass_parameter(pass, index + 1), activation);
}

float *linear_without_bias(struct pass *pass, size_t index, float *input)
{
    return project(pass, index, input, NULL, ACTIVATION_NONE);
}

float *linear_gelu(struct pass *pass, size_t index, float *input, float **before)
{
    *before = linear(pass, index, input, pass->gradient ? ACTIVATION_NONE : ACTIVATION_GELU);
    return pass->gradient ? apply(pass, MAP_GELU, NULL, *before, NULL, pass->rows * outputs_of(pass, index), 1)
                          : *before;
}

static void sum_columns(struct pass *pass, size_t index, const float *values, const float *factors)
{
    if (pass->weight_gradients)
        pass->queue->device->ops->column_sums(
            pass->queue, &(struct column_sums){gradient_of(pass, index), values, factors, pass->rows,
                                               outputs_of(pass, index), pass->accumulates});
}

float *linear_backward(struct pass *pass, size_t index, float *input, float *gradient, float *onto)
{
    const struct device_ops *ops = pass->queue->device->ops;
    size_t inputs = inputs_of(pass, index), outputs = outputs_of(pass, index);
    sum_columns(pass, index + 1, gradient, NULL);
    if (pass->weight_gradients)
        ops->multiply(pass->queue, &(struct product){{gradient_of(pass, index), inputs},
                                                     {gradient, outputs, true},
                                                     {input, inputs},
                                                     outputs,
                                                     inputs,
                                                     pass->rows,
                                                     {1, 1},
                                                     1,
                                                     pass->accumulates});
    float *result = onto ? onto : pass_take(pass, pass->rows * inputs);
    ops->multiply(pass->queue, &(struct product){{result, inputs},
                                                 {gradient, outputs},
                                                 {pass_parameter(pass, index), inputs},
                                                 pass->rows,
                                                 inputs,
                                                 outputs,
                                                 {1, 1},
                                                 1,
                                                 onto != NULL});
    return result;
}

struct layer_norm normalize(struct pass *pass, size_t index, float *values, const float *bias, const float *residual,
                            float epsilon)
{
    struct layer_norm norm = {values,
                              values,
                              pass_take(pass, pass->rows),
                              bias,
                              residual,
                              pass_parameter(pass, index),
                              pass_parameter(pass, index + 1),
                              epsilon,
                              pass->rows,
                              outputs_of(pass, index)};
    if (pass->gradient)
        norm.output = pass_take(pass, norm.rows * norm.width);
    pass->queue->device->ops->layer_norm(pass->queue, &norm);
    return norm;
}

void normalize_backward(struct pass *pass, size_t index, const struct layer_norm *norm, float *gradient)
{
    sum_columns(pass, index, gradient, norm->values);
    sum_columns(pass, index + 1, gradient, NULL);
    pass->queue->device->ops->layer_norm_backward(
        pass->queue, &(struct layer_norm_backward){gradient, norm->values, norm->inverse_deviations, norm->scale,
                                                   norm->rows, norm->width});
}

float *apply(struct pass *pass, enum map_kind kind, float *output, const float *first, const float *second,
             size_t count, float factor)
{
    struct map map = {kind, output ? output : pass_take(pass, count), first, second ? second : first, count, factor};
    pass->queue->device->ops->map(pass->queue, &map);
    return map.output;
}

float *drop_out(struct pass *pass, unsigned site, float *output, float *values, size_t count)
{
    if (pass->spec.without_dropout)
        return values;
    struct map map = {MAP_DROPOUT,
                      output ? output : pass_take(pass, count),
                      values,
                      values,
                      count,
                      (float)(1 / (1 - DROPOUT_RATE)),
                      (uint32_t)hash_combine(pass->dropout_seed, site),
                      (uint32_t)(DROPOUT_RATE * 0x1p32)};
    pass->queue->device->ops->map(pass->queue, &map);
    return map.output;
}
