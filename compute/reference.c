// The reference device: each operation as its definition reads, summed in double precision and in index order.
#include "base/exact_math.h"
#include "base/memory.h"
#include "compute/host_memory.h"
#include "compute/host_training.h"

#include <math.h>
#include <stdlib.h>

// (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u))
static double gelu_gate(double x)
{
    return 1 / (1 + exact_exp(-2 * GELU_SCALE * x * (1 + GELU_CUBIC * x * x)));
}

static double activate(enum activation activation, double x)
{
    return activation == ACTIVATION_GELU ? x * gelu_gate(x) : activation == ACTIVATION_RELU && x < 0 ? 0 : x;
}

static float *element(const struct matrix *matrix, const size_t batch[2], size_t row, size_t column)
{
    return matrix->data + batch[0] * matrix->batch_strides[0] + batch[1] * matrix->batch_strides[1] +
           (matrix->transposed ? column * matrix->stride + row : row * matrix->stride + column);
}

static void multiply_one(const struct product *product, const size_t batch[2])
{
    size_t left_step = product->left.transposed ? product->left.stride : 1;
    size_t right_step = product->right.transposed ? 1 : product->right.stride;
    for (size_t row = 0; row < product->rows; row++) {
        for (size_t column = 0; column < product->columns; column++) {
            const float *left = element(&product->left, batch, row, 0),
                        *right = element(&product->right, batch, 0, column);
            float *output = element(&product->output, batch, row, column);
            double sum = 0;
            for (size_t i = 0; i < product->depth; i++)
                sum += (double)left[i * left_step] * right[i * right_step];
            sum = product->scale * sum + (product->accumulates ? *output : 0) +
                  (product->bias ? product->bias[column] : 0);
            *output = (float)activate(product->activation, sum);
        }
    }
}

static void multiply(struct device_queue *queue, const struct product *product)
{
    (void)queue;
    for (size_t outer = 0; outer < product->batches[0]; outer++)
        for (size_t inner = 0; inner < product->batches[1]; inner++)
            multiply_one(product, (size_t[]){outer, inner});
}

static double map_one(const struct map *map, size_t position)
{
    double x = map->first[position], y = map->second[position], gate;
    switch (map->kind) {
    case MAP_ADD:
        return x + y;
    case MAP_MULTIPLY:
        return x * y * map->factor;
    case MAP_GELU:
        return activate(ACTIVATION_GELU, x);
    case MAP_RELU:
        return activate(ACTIVATION_RELU, x);
    case MAP_GELU_BACKWARD:
        gate = gelu_gate(y);
        return x * (gate + y * gate * (1 - gate) * 2 * GELU_SCALE * (1 + 3 * GELU_CUBIC * y * y));
    case MAP_RELU_BACKWARD:
        return y > 0 ? x : 0;
    default:
        return dropout_keeps(map->seed, map->threshold, (uint32_t)position) ? x * map->factor : 0;
    }
}

static void map(struct device_queue *queue, const struct map *map)
{
    (void)queue;
    for (size_t i = 0; i < map->count; i++)
        map->output[i] = (float)map_one(map, i);
}

static void layer_norm(struct device_queue *queue, const struct layer_norm *norm)
{
    (void)queue;
    for (size_t row = 0; row < norm->rows; row++) {
        float *values = norm->values + row * norm->width;
        double sum = 0, squares = 0;
        for (size_t i = 0; i < norm->width; i++) {
            values[i] +=
                (norm->bias ? norm->bias[i] : 0) + (norm->residual ? norm->residual[row * norm->width + i] : 0);
            sum += values[i];
        }
        double mean = sum / (double)norm->width;
        for (size_t i = 0; i < norm->width; i++)
            squares += (values[i] - mean) * (values[i] - mean);
        double deviation = sqrt(squares / (double)norm->width + norm->epsilon);
        norm->inverse_deviations[row] = (float)(1 / deviation);
        for (size_t i = 0; i < norm->width; i++) {
            double normalized = (values[i] - mean) / deviation;
            values[i] = (float)normalized;
            norm->output[row * norm->width + i] = (float)(normalized * norm->scale[i] + norm->shift[i]);
        }
    }
}

static void layer_norm_backward(struct device_queue *queue, const struct layer_norm_backward *norm)
{
    (void)queue;
    for (size_t row = 0; row < norm->rows; row++) {
        float *gradient = norm->gradient + row * norm->width;
        const float *normalized = norm->normalized + row * norm->width;
        double sum = 0, along = 0;
        for (size_t i = 0; i < norm->width; i++) {
            sum += (double)gradient[i] * norm->scale[i];
            along += (double)gradient[i] * norm->scale[i] * normalized[i];
        }
        for (size_t i = 0; i < norm->width; i++)
            gradient[i] =
                (float)(((double)gradient[i] * norm->scale[i] - (sum + along * normalized[i]) / (double)norm->width) *
                        norm->inverse_deviations[row]);
    }
}

static void softmax(struct device_queue *queue, const struct softmax *softmax)
{
    (void)queue;
    for (size_t row = 0; row < softmax->rows; row++) {
        float *values = softmax->values + row * softmax->width;
        const float *hidden = softmax->hidden + row / softmax->rows_per_mask * softmax->width;
        double largest = -INFINITY, sum = 0;
        for (size_t i = 0; i < softmax->width; i++)
            largest = hidden[i] != 0 ? largest : MAX(largest, values[i]);
        for (size_t i = 0; i < softmax->width; i++)
            sum += hidden[i] != 0 ? 0 : exact_exp(values[i] - largest);
        for (size_t i = 0; i < softmax->width; i++)
            values[i] = hidden[i] != 0 ? 0 : (float)(exact_exp(values[i] - largest) / sum);
    }
}

static void softmax_backward(struct device_queue *queue, const struct softmax_backward *softmax)
{
    (void)queue;
    for (size_t row = 0; row < softmax->rows; row++) {
        float *gradient = softmax->gradient + row * softmax->width;
        const float *probabilities = softmax->probabilities + row * softmax->width;
        double mean = 0;
        for (size_t i = 0; i < softmax->width; i++)
            mean += (double)gradient[i] * probabilities[i];
        for (size_t i = 0; i < softmax->width; i++)
            gradient[i] = (float)(probabilities[i] * (gradient[i] - mean));
    }
}

static void column_sums(struct device_queue *queue, const struct column_sums *sums)
{
    (void)queue;
    for (size_t column = 0; column < sums->width; column++) {
        double sum = sums->accumulates ? sums->sums[column] : 0;
        for (size_t i = column; i < sums->rows * sums->width; i += sums->width)
            sum += (double)sums->values[i] * (sums->factors ? sums->factors[i] : 1);
        sums->sums[column] = (float)sum;
    }
}

static void square_sum(struct device_queue *queue, const struct square_sum *squares)
{
    (void)queue;
    double sum = 0;
    for (size_t i = 0; i < squares->count; i++)
        sum += (double)squares->values[i] * squares->values[i];
    for (size_t part = 0; part < SQUARE_SUM_PARTS; part++)
        squares->parts[part] = part == 0 ? (float)sum : 0;
}

void reference_update(const struct update *update)
{
    for (size_t i = 0; i < update->count; i++) {
        double gradient = (double)update->gradients[i] * update->gradient_scale, step = gradient;
        if (update->first_moments) {
            double first = (update->is_first ? 0 : ADAM_BETA1 * update->first_moments[i]) + (1 - ADAM_BETA1) * gradient;
            double second = (update->is_first ? 0 : ADAM_BETA2 * update->second_moments[i]) +
                            (1 - ADAM_BETA2) * gradient * gradient;
            update->first_moments[i] = (float)first;
            update->second_moments[i] = (float)second;
            step = first / (sqrt(second) * update->root_correction + ADAM_EPSILON);
        }
        update->weights[i] = (float)(update->weights[i] - update->rate * step);
    }
}

static void update(struct device_queue *queue, const struct update *update)
{
    (void)queue;
    reference_update(update);
}

static bool finish(struct device_queue *queue, struct error *error)
{
    (void)queue;
    (void)error;
    return true;
}

static struct device_queue *open_queue(struct device *device)
{
    (void)device;
    return NEW(struct device_queue);
}

static void close_device(struct device *device)
{
    free(device);
}

struct device *reference_device_open(void)
{
    static const struct device_ops OPS = {
        .close = close_device,
        .allocate = host_allocate,
        .release = host_release,
        .open_queue = open_queue,
        .close_queue = host_close_queue,
        .upload = host_copy,
        .download = host_copy,
        .copy = host_copy,
        .multiply = multiply,
        .map = map,
        .layer_norm = layer_norm,
        .layer_norm_backward = layer_norm_backward,
        .softmax = softmax,
        .softmax_backward = softmax_backward,
        .column_sums = column_sums,
        .square_sum = square_sum,
        .update = update,
        .accumulate = host_accumulate,
        .delta = host_delta,
        .pack_halves = host_pack_halves,
        .flag_non_finite = host_flag_non_finite,
        .convert = host_convert,
        .combine = host_combine,
        .top_k = host_top_k,
        .scatter = host_scatter,
        .finish = finish,
    };
    struct device *device = NEW(struct device);
    *device = (struct device){.ops = &OPS, .name = "the reference kernels", .queues = 1, .block_rows = HOST_BLOCK_ROWS};
    return device;
}
