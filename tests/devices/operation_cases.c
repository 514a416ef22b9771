// The device suite's cases for single operations. The shapes lie on both sides of a group of four, a warp, a block, and
// what the threads of one row hold in registers.
#include "compute/half.h"
#include "compute/host_training.h"
#include "compute/sparse.h"
#include "tests/devices/trial.h"

#include <math.h>
#include <stdlib.h>

#define TOLERANCE 2e-5

static const struct shape FLAT[] = {
    {1, 1}, {1, 3}, {1, 4}, {1, 257}, {1, 1028}, {1, 5124}, {1, 5127}, {1, 4 << 20, true}, {0}};
static const struct shape ROWS[] = {{1, 1},
                                    {3, 31},
                                    {9, 36},
                                    {43, 20},
                                    {2, 259},
                                    {2, 1024},
                                    {7, 1028},
                                    {2, 8196},
                                    {2048, 1024, true},
                                    {300, 4096, true},
                                    {70000, 12, true},
                                    {0}};
static const struct shape COLUMNS[] = {
    {1, 1}, {7, 33}, {9, 132}, {129, 5}, {200, 260}, {200, 43692, true}, {8192, 1024, true}, {130, 65540, true}, {0}};
static const struct shape PRODUCTS[] = {{1, 1}, {1, 7}, {5, 4}, {6, 10}, {33, 68}, {130, 256, true}, {0}};
static const struct shape SQUARES[] = {{1, 1}, {1, 8196}, {1, 65540}, {1, 4 << 20, true}, {0}};
static const struct shape VIEWS[] = {{1, 2}, {37, 45}, {1500, 1025, true}, {0}};
static const struct shape CHUNKED[] = {{1, 5}, {1, 4200}, {70, 130}, {2000, 1030, true}, {0}};
// The larger shapes are more than all of a queue's pinned buffers hold, in many pieces or in one.
static const struct shape COPIES[] = {
    {1, 1}, {300, 7}, {1, 1300001}, {300, 4099}, {1, 50000001, true}, {4500, 4099, true}, {0}};
// The large one is more than the pool has pinned at first.
static const struct shape SLICES[] = {{3, 100}, {30, 65519}, {3, 500001}, {250, 500001, true}, {0}};

static size_t count_of(const struct trial *trial)
{
    return trial->rows * trial->width;
}

static bool has_bit(const struct trial *trial, unsigned bit)
{
    return trial->variant >> bit & 1;
}

// Uploads in pieces through one host buffer, copies within the device, and downloads the pieces in reverse order.
static void copies(struct trial *trial)
{
    size_t bytes = count_of(trial);
    uint8_t *piece = allocate(trial->width), *result = trial_result(trial, CONTENTS_BYTES, bytes);
    uint8_t *first = trial_upload(trial, CONTENTS_BYTES, result, bytes);
    uint8_t *second = trial_upload(trial, CONTENTS_BYTES, result, bytes);
    for (size_t row = 0; row < trial->rows; row++) {
        random_bytes(&trial->random, piece, trial->width);
        trial->ops->upload(trial->queue, first + row * trial->width, piece, trial->width);
    }
    trial->ops->copy(trial->queue, second, first, bytes);
    for (size_t row = 0; row < trial->rows; row++)
        trial->ops->download(trial->queue, result + (trial->rows - 1 - row) * trial->width, second + row * trial->width,
                             trial->width);
    trial->ops->upload(trial->queue, second, piece, 1); // the download before it must not see this
    free(piece);
}

// Returns a slice at an odd offset. Every fifth is short, and every seventh in ordinary memory.
static struct slice received_slice(struct trial *trial, size_t index, size_t most_bytes)
{
    size_t size = MIN(index % 5 == 4 ? 9 : trial->width, most_bytes), offset = index % 13;
    struct block *block =
        block_allocate_in(index % 7 == 6 ? NULL : trial->queue->device->host_pool, offset + trial->width);
    return (struct slice){block, offset, size};
}

// Uploads from blocks like those that sockets fill, releasing each at once so that it may be reused. Then it downloads
// into such blocks.
static void pinned_copies(struct trial *trial)
{
    size_t bytes = count_of(trial), done = 0;
    uint8_t *result = trial_result(trial, CONTENTS_BYTES, bytes);
    uint8_t *on_device = trial_upload(trial, CONTENTS_BYTES, result, bytes);
    ARRAY(struct slice) downloads = {0};
    for (size_t index = 0; done < bytes; index++) {
        struct slice slice = received_slice(trial, index, bytes - done);
        random_bytes(&trial->random, slice.block->data + slice.offset, slice.size);
        struct payload *payload = payload_of_slice(slice);
        device_queue_upload_payload(trial->queue, on_device + done, payload);
        payload_release(payload);
        block_release(slice.block);
        done += slice.size;
    }
    for (done = 0; done < bytes; done += downloads.items[downloads.count - 1].size) {
        struct slice slice = received_slice(trial, downloads.count + 2, bytes - done);
        device_queue_download_slice(trial->queue, *ARRAY_APPEND(downloads) = slice, on_device + done);
    }
    trial->has_failed |= !trial->ops->finish(trial->queue, &trial->error);
    for (size_t i = 0; i < downloads.count; result += downloads.items[i++].size) {
        memcpy(result, slice_span(&downloads.items[i]).data, downloads.items[i].size);
        block_release(downloads.items[i].block);
    }
    free(downloads.items);
}

static struct matrix operand(struct trial *trial, size_t rows, size_t columns, bool transposed, const size_t batches[2])
{
    size_t stride = (transposed ? rows : columns) + trial->margin, area = stride * (transposed ? columns : rows);
    return (struct matrix){
        trial_floats(trial, area * batches[0] * batches[1], -1, 1), stride, transposed, {batches[1] * area, area}};
}

static void product(struct trial *trial)
{
    struct product product = {.rows = trial->rows,
                              .columns = trial->width,
                              .depth = trial->width + 4,
                              .batches = {has_bit(trial, 3) ? 3 : 1, has_bit(trial, 3) ? 2 : 1},
                              .scale = 0.5F,
                              .accumulates = has_bit(trial, 2)};
    product.output = operand(trial, product.rows, product.columns, false, product.batches);
    product.left = operand(trial, product.rows, product.depth, has_bit(trial, 0), product.batches);
    product.right = operand(trial, product.depth, product.columns, has_bit(trial, 1), product.batches);
    trial->ops->multiply(trial->queue, &product);
}

static void product_with_bias(struct trial *trial)
{
    struct product product = {.rows = trial->rows,
                              .columns = trial->width,
                              .depth = 9,
                              .batches = {1, 1},
                              .scale = 1,
                              .activation = (enum activation)trial->variant};
    product.output = (struct matrix){trial_unset(trial, count_of(trial)), trial->width};
    product.left = operand(trial, product.rows, product.depth, false, product.batches);
    product.right = operand(trial, product.depth, product.columns, true, product.batches);
    product.bias = trial_floats(trial, trial->width, -1, 1);
    trial->ops->multiply(trial->queue, &product);
}

static void map(struct trial *trial)
{
    struct map map = {(enum map_kind)(trial->variant / 2), .count = count_of(trial), .factor = 1.25F, .seed = 77,
                      .threshold = UINT32_MAX / 3};
    float *first = trial_floats(trial, map.count, -8, 8);
    map.first = first;
    map.second = trial_floats(trial, map.count, -8, 8);
    map.output = has_bit(trial, 0) ? first : trial_unset(trial, map.count);
    trial->ops->map(trial->queue, &map);
}

// The values are far from a mean of 0, where a variance from the sum of squares would lose its digits.
static void layer_norm(struct trial *trial)
{
    struct layer_norm norm = {trial_floats(trial, count_of(trial), 18, 22), .epsilon = 1e-5F, .rows = trial->rows,
                              .width = trial->width};
    norm.output = has_bit(trial, 0) ? norm.values : trial_unset(trial, count_of(trial));
    norm.inverse_deviations = trial_unset(trial, trial->rows);
    norm.bias = has_bit(trial, 0) ? trial_floats(trial, trial->width, -1, 1) : NULL;
    norm.residual = has_bit(trial, 0) ? trial_floats(trial, count_of(trial), -1, 1) : NULL;
    norm.scale = trial_floats(trial, trial->width, 0.5F, 2);
    norm.shift = trial_floats(trial, trial->width, -1, 1);
    trial->ops->layer_norm(trial->queue, &norm);
}

static void layer_norm_backward(struct trial *trial)
{
    struct layer_norm_backward norm = {trial_floats(trial, count_of(trial), -1, 2), .rows = trial->rows,
                                       .width = trial->width};
    norm.normalized = trial_floats(trial, count_of(trial), -1, 2);
    norm.inverse_deviations = trial_floats(trial, trial->rows, 0.5F, 2);
    norm.scale = trial_floats(trial, trial->width, 0.5F, 2);
    trial->ops->layer_norm_backward(trial->queue, &norm);
}

// The values' exponentials would overflow, and the second mask hides everything.
static void softmax(struct trial *trial)
{
    size_t rows_per_mask = 2, mask_count = divide_up(trial->rows, rows_per_mask) * trial->width;
    float *hidden = NEW_ARRAY(float, mask_count), *values = trial_floats(trial, count_of(trial), -400, 400);
    for (size_t i = 0; i < mask_count; i++)
        hidden[i] = random_below(&trial->random, 4) == 0 || i / trial->width == 1;
    trial->ops->softmax(trial->queue,
                        &(struct softmax){values, trial_upload(trial, CONTENTS_FLOATS, hidden, mask_count), trial->rows,
                                          trial->width, rows_per_mask});
    free(hidden);
}

static void softmax_backward(struct trial *trial)
{
    float *gradient = trial_floats(trial, count_of(trial), -(float)trial->width, 2 * (float)trial->width);
    const float *probabilities = trial_floats(trial, count_of(trial), 0, 2 / (float)trial->width);
    trial->ops->softmax_backward(trial->queue,
                                 &(struct softmax_backward){gradient, probabilities, trial->rows, trial->width});
}

static void column_sums(struct trial *trial)
{
    struct column_sums sums = {.rows = trial->rows, .width = trial->width, .accumulates = has_bit(trial, 0)};
    sums.sums = sums.accumulates ? trial_floats(trial, trial->width, -1, 1) : trial_unset(trial, trial->width);
    sums.values = trial_floats(trial, count_of(trial), -1, 1);
    sums.factors = has_bit(trial, 0) ? trial_floats(trial, count_of(trial), -1, 1) : NULL;
    trial->ops->column_sums(trial->queue, &sums);
}

// Each device splits the sum in its own way, so only the total of the parts is compared, and the parts are zeroed.
static void square_sum(struct trial *trial)
{
    static const float ZEROS[SQUARE_SUM_PARTS];
    float *parts = trial_unset(trial, SQUARE_SUM_PARTS), *total = trial_unset(trial, 1);
    trial->ops->square_sum(trial->queue,
                           &(struct square_sum){parts, trial_floats(trial, count_of(trial), -1, 1), count_of(trial)});
    trial->ops->column_sums(trial->queue, &(struct column_sums){total, parts, NULL, SQUARE_SUM_PARTS, 1});
    trial->ops->upload(trial->queue, parts, ZEROS, sizeof ZEROS);
}

// The variants are SGD, Adam's first step, and a later one.
static void update(struct trial *trial)
{
    struct update update = {trial_floats(trial, count_of(trial), -1, 1),
                            .count = count_of(trial),
                            .gradient_scale = 0.7F,
                            .rate = 0.1F,
                            .root_correction = 3,
                            .is_first = trial->variant == 1};
    update.gradients = trial_floats(trial, update.count, -9, 9);
    if (trial->variant > 0) {
        update.first_moments = trial_floats(trial, update.count, update.is_first ? NAN : -1, 1);
        update.second_moments = trial_floats(trial, update.count, update.is_first ? NAN : 0.1F, 1);
    }
    trial->ops->update(trial->queue, &update);
}

// Returns values over the whole range of halves and beyond both of its ends.
static void *spread_values(struct trial *trial, bool as_halves)
{
    static const float EDGES[] = {65519.9F,     -1e30F,       0x1p-25F, 0x1.8p-24F, -0.0F,
                                  1 + 0x1p-11F, 1 + 0x3p-11F, 1e-40F,   INFINITY,   NAN};
    size_t count = count_of(trial);
    float *values = NEW_ARRAY(float, count);
    uint8_t *halves = allocate(count * sizeof(uint16_t));
    random_floats(&trial->random, values, count, 1);
    for (size_t i = 0; i < count; i++)
        values[i] = i < COUNT_OF(EDGES) ? EDGES[i] : ldexpf(values[i], (int)(i % 47) - 28);
    halves_from_floats(halves, values, count);
    void *on_device = as_halves ? trial_upload(trial, CONTENTS_HALVES, halves, count)
                                : trial_upload(trial, CONTENTS_FLOATS, values, count);
    free(values);
    free(halves);
    return on_device;
}

static void accumulate(struct trial *trial)
{
    float *sums = trial_floats(trial, count_of(trial), has_bit(trial, 1) ? NAN : -1, 1);
    trial->ops->accumulate(trial->queue,
                           &(struct accumulate){sums, spread_values(trial, has_bit(trial, 0)), count_of(trial), 0.3F,
                                                has_bit(trial, 0), has_bit(trial, 1)});
}

static void delta(struct trial *trial)
{
    void *values = spread_values(trial, has_bit(trial, 0));
    trial->ops->delta(trial->queue,
                      &(struct delta){values, trial_floats(trial, count_of(trial), -3, 3), count_of(trial),
                                      has_bit(trial, 1), has_bit(trial, 1) ? 0.3F : 1, has_bit(trial, 0)});
}

static void pack_halves(struct trial *trial)
{
    uint16_t *halves = spread_values(trial, true);
    trial->ops->pack_halves(trial->queue, &(struct pack_halves){halves, spread_values(trial, false), count_of(trial)});
}

static void flag_non_finite(struct trial *trial)
{
    static const float LAST_VALUES[] = {3e38F, -INFINITY, NAN};
    float *values = trial_floats(trial, count_of(trial), -1, 1);
    trial->ops->upload(trial->queue, values + count_of(trial) - 1, &LAST_VALUES[trial->variant], sizeof(float));
    trial->ops->flag_non_finite(
        trial->queue,
        &(struct flag_non_finite){trial_upload(trial, CONTENTS_FLOATS, &(uint32_t){0}, 1), values, count_of(trial)});
}

// Each type, either way, contiguous or transposed, and from the second value on.
static void convert(struct trial *trial)
{
    size_t count = count_of(trial);
    struct view view = {NULL, trial->variant % 4, 2 * has_bit(trial, 2), {trial->width, trial->rows}, {trial->rows, 1}};
    float *values = NEW_ARRAY(float, count);
    double *elements = NEW_ARRAY(double, count + 1);
    random_floats(&trial->random, values, count, 1e5F);
    host_convert(NULL, &(struct convert){{elements, view.element}, values, 0, count, true});
    view.data = trial_upload(trial, CONTENTS_BYTES, elements, count * sizeof *elements);
    trial->ops->convert(trial->queue, &(struct convert){view, trial_floats(trial, count, -1e5F, 1e5F), 1, count - 1,
                                                        has_bit(trial, 3)});
    free(values);
    free(elements);
}

static void combine(struct trial *trial)
{
    float *first = spread_values(trial, false), *second = trial_floats(trial, count_of(trial), -3, 3);
    float *output = trial->variant == 0 ? first : trial->variant == 1 ? second : trial_unset(trial, count_of(trial));
    trial->ops->combine(trial->queue, &(struct combine){output, first, second, count_of(trial), 0.9F, -0.7F});
}

// The second variant has only a few sizes, and so many ties. Then half of what was kept is taken away.
static void top_k_and_scatter(struct trial *trial)
{
    struct tensor layout = {.rank = trial->rows > 1 ? 2 : 1, .shape = {(uint32_t)trial->width, (uint32_t)trial->rows}};
    struct chunks chunks = sparse_chunks_of(&layout, trial->variant ? 700 : 64);
    size_t count = count_of(trial), entries = chunks.count * chunks.k;
    float *host = NEW_ARRAY(float, MAX(count, entries));
    uint16_t *indices = trial_upload(trial, CONTENTS_HALVES, host, entries);
    float *kept = trial_upload(trial, CONTENTS_FLOATS, host, entries);
    random_floats(&trial->random, host, count, 3);
    for (size_t i = 0; trial->variant && i < count; i++)
        host[i] = roundf(host[i]);
    float *values = trial_upload(trial, CONTENTS_FLOATS, host, count);
    trial->ops->top_k(trial->queue, &(struct top_k){chunks, values, indices, kept});
    trial->ops->scatter(trial->queue, &(struct scatter){chunks, values, indices, kept, -0.5F});
    free(host);
}

const struct suite_case OPERATION_CASES[] = {
    {"copies", copies, 1, COPIES, .ignores_margin = true},
    {"pinned_copies", pinned_copies, 1, SLICES, .ignores_margin = true},
    {"product", product, 16, PRODUCTS, TOLERANCE, true},
    {"product_with_bias", product_with_bias, ACTIVATION_RELU + 1, PRODUCTS, TOLERANCE, true},
    {"map", map, 2 * (MAP_DROPOUT + 1), FLAT, TOLERANCE},
    {"layer_norm", layer_norm, 2, ROWS, TOLERANCE},
    {"layer_norm_backward", layer_norm_backward, 1, ROWS, TOLERANCE},
    {"softmax", softmax, 1, ROWS, TOLERANCE},
    {"softmax_backward", softmax_backward, 1, ROWS, TOLERANCE},
    {"column_sums", column_sums, 2, COLUMNS, TOLERANCE},
    {"square_sum", square_sum, 1, SQUARES, TOLERANCE},
    {"update", update, 3, FLAT, TOLERANCE},
    {"accumulate", accumulate, 4, FLAT},
    {"delta", delta, 4, FLAT},
    {"pack_halves", pack_halves, 1, FLAT},
    {"flag_non_finite", flag_non_finite, 3, FLAT},
    {"convert", convert, 16, VIEWS, .ignores_margin = true},
    {"combine", combine, 3, FLAT},
    {"top_k_and_scatter", top_k_and_scatter, 2, CHUNKED},
    {0},
};
