// hivemind's TransformerEncoderLayer: self-attention and a feed-forward block, each followed by dropout, the residual
// and a LayerNorm. As in hivemind, dropout is always on, and a backward pass draws its masks anew.
#include "base/memory.h"
#include "compute/experts/layers.h"

#include <math.h>

#define EPSILON 1e-5F

enum {
    IN_PROJECTION = 0,
    OUT_PROJECTION = 2,
    FIRST = 4,
    SECOND = 6,
    FIRST_NORM = 8,
    SECOND_NORM = 10
};
enum {
    DROP_WEIGHTS,
    DROP_ATTENDED,
    DROP_INNER,
    DROP_OUTER
};
enum {
    QUERIES,
    KEYS,
    VALUES
};

static const struct parameter PARAMETERS[] = {
    {"self_attn.in_proj_weight", 3, 1, 4.0 / 6}, // Xavier's bound
    {"self_attn.in_proj_bias", 3},
    {"self_attn.out_proj.weight", 1, 1, 1},
    {"self_attn.out_proj.bias", 1},
    LINEAR_PARAMETERS("linear1", 1, INNER),
    LINEAR_PARAMETERS("linear2", INNER, 1),
    NORM_PARAMETERS("norm1", 1),
    NORM_PARAMETERS("norm2", 1),
};

struct attention {
    float *projected;         // [rows, 3 hidden]
    float *weights, *dropped; // [samples, heads, positions, positions]
    float *attended;          // [rows, hidden]
    size_t weight_count;
};

// One [positions, head width] matrix for each sample and head, within rows of `parts` times the hidden size.
static struct matrix heads_of(const struct pass *pass, float *data, size_t parts, size_t part, bool transposed)
{
    size_t hidden = pass->spec.hidden;
    return (struct matrix){data + part * hidden,
                           parts * hidden,
                           transposed,
                           {pass->positions * parts * hidden, hidden / pass->spec.heads}};
}

static struct matrix squares_of(const struct pass *pass, float *data, bool transposed)
{
    size_t area = pass->positions * pass->positions;
    return (struct matrix){data, pass->positions, transposed, {pass->spec.heads * area, area}};
}

// Multiplies for each sample and head. The output is [positions, positions] if `gives_square`, and else the left
// operand is.
static void multiply_heads(struct pass *pass, struct matrix output, struct matrix left, struct matrix right,
                           bool gives_square, bool is_scaled)
{
    size_t width = pass->spec.hidden / pass->spec.heads, positions = pass->positions;
    pass->queue->device->ops->multiply(pass->queue,
                                       &(struct product){output,
                                                         left,
                                                         right,
                                                         positions,
                                                         gives_square ? positions : width,
                                                         gives_square ? width : positions,
                                                         {pass->samples, pass->spec.heads},
                                                         is_scaled ? (float)(1 / sqrt((double)width)) : 1});
}

static struct attention attend(struct pass *pass)
{
    struct attention a = {linear(pass, IN_PROJECTION, pass->input, ACTIVATION_NONE),
                          .weight_count = pass->rows * pass->spec.heads * pass->positions};
    a.weights = pass_take(pass, a.weight_count);
    multiply_heads(pass, squares_of(pass, a.weights, false), heads_of(pass, a.projected, 3, QUERIES, false),
                   heads_of(pass, a.projected, 3, KEYS, true), true, true);
    pass->queue->device->ops->softmax(pass->queue,
                                      &(struct softmax){a.weights, pass->mask, pass->rows * pass->spec.heads,
                                                        pass->positions, pass->spec.heads * pass->positions});
    a.dropped = drop_out(pass, DROP_WEIGHTS, pass->gradient ? NULL : a.weights, a.weights, a.weight_count);
    a.attended = pass_take(pass, pass->rows * pass->spec.hidden);
    multiply_heads(pass, heads_of(pass, a.attended, 1, 0, false), squares_of(pass, a.dropped, false),
                   heads_of(pass, a.projected, 3, VALUES, false), false, false);
    return a;
}

// Returns the gradient with respect to the projections.
static float *attend_backward(struct pass *pass, const struct attention *a, float *by_attended)
{
    float *by_projected = pass_take(pass, pass->rows * 3 * pass->spec.hidden),
          *by_weights = pass_take(pass, a->weight_count);
    struct matrix gradient = heads_of(pass, by_attended, 1, 0, false);
    multiply_heads(pass, heads_of(pass, by_projected, 3, VALUES, false), squares_of(pass, a->dropped, true), gradient,
                   false, false);
    multiply_heads(pass, squares_of(pass, by_weights, false), gradient, heads_of(pass, a->projected, 3, VALUES, true),
                   true, false);
    drop_out(pass, DROP_WEIGHTS, by_weights, by_weights, a->weight_count);
    pass->queue->device->ops->softmax_backward(
        pass->queue,
        &(struct softmax_backward){by_weights, a->weights, pass->rows * pass->spec.heads, pass->positions});
    multiply_heads(pass, heads_of(pass, by_projected, 3, QUERIES, false), squares_of(pass, by_weights, false),
                   heads_of(pass, a->projected, 3, KEYS, false), false, true);
    multiply_heads(pass, heads_of(pass, by_projected, 3, KEYS, false), squares_of(pass, by_weights, true),
                   heads_of(pass, a->projected, 3, QUERIES, false), false, true);
    return by_projected;
}

static struct layer_norm project_and_normalize(struct pass *pass, size_t layer, float *input, unsigned site,
                                               size_t norm, const float *residual)
{
    float *values = linear(pass, layer, input, ACTIVATION_NONE);
    return normalize(pass, norm, drop_out(pass, site, values, values, pass->rows * pass->spec.hidden), NULL, residual,
                     EPSILON);
}

// Leaves the residual's gradient in `pass->gradient`, and returns the gradient of the layer's input.
static float *project_and_normalize_backward(struct pass *pass, size_t layer, float *input, unsigned site, size_t norm,
                                             const struct layer_norm *normed)
{
    normalize_backward(pass, norm, normed, pass->gradient);
    return linear_backward(pass, layer, input,
                           drop_out(pass, site, NULL, pass->gradient, pass->rows * pass->spec.hidden), NULL);
}

static float *run(struct pass *pass)
{
    size_t inner_floats = pass->rows * spec_size(&pass->spec, INNER);
    struct attention attention = attend(pass);
    struct layer_norm first =
        project_and_normalize(pass, OUT_PROJECTION, attention.attended, DROP_ATTENDED, FIRST_NORM, pass->input);
    float *before_gelu, *inner = linear_gelu(pass, FIRST, first.output, &before_gelu);
    drop_out(pass, DROP_INNER, inner, inner, inner_floats);
    struct layer_norm second = project_and_normalize(pass, SECOND, inner, DROP_OUTER, SECOND_NORM, first.output);
    if (!pass->gradient)
        return second.output;
    float *by_inner = project_and_normalize_backward(pass, SECOND, inner, DROP_OUTER, SECOND_NORM, &second);
    drop_out(pass, DROP_INNER, by_inner, by_inner, inner_floats);
    apply(pass, MAP_GELU_BACKWARD, by_inner, by_inner, before_gelu, inner_floats, 1);
    linear_backward(pass, FIRST, first.output, by_inner, pass->gradient);
    float *by_attended =
        project_and_normalize_backward(pass, OUT_PROJECTION, attention.attended, DROP_ATTENDED, FIRST_NORM, &first);
    return linear_backward(pass, IN_PROJECTION, pass->input, attend_backward(pass, &attention, by_attended),
                           pass->gradient);
}

const struct expert_class TRANSFORMER_CLASS = {PARAMETERS, COUNT_OF(PARAMETERS), MASK_OF_POSITIONS, .run = run};
