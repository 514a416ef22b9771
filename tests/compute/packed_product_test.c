// The AVX-512 matrix product. Small whole numbers make every sum exact in any order, so the results must equal the
// reference's.
#include "base/memory.h"
#include "base/random.h"
#include "compute/cpu/cpu.h"
#include "compute/cpu/packed_product.h"
#include "compute/device.h"

#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

#define PADDING_FLOATS 3

struct shape {
    size_t rows, columns, depth;
};

// The padding between the rows is NaN, which spoils any result that reads it.
static struct matrix random_matrix(uint64_t seed, size_t rows, size_t columns, bool transposed, size_t padding)
{
    struct random random = {seed};
    size_t width = transposed ? rows : columns, height = transposed ? columns : rows;
    struct matrix matrix = {NEW_ARRAY(float, height *(width + padding)), width + padding, transposed};
    for (size_t i = 0; i < height * matrix.stride; i++)
        matrix.data[i] = i % matrix.stride < width ? (float)random_below(&random, 9) - 4 : NAN;
    return matrix;
}

// The bits of `variant` choose the two transpositions, and then accumulation with a scale, or a bias with ReLU.
static struct product random_product(struct shape shape, unsigned variant)
{
    bool activates = variant & 4;
    return (struct product){random_matrix(1, shape.rows, shape.columns, false, activates ? 0 : PADDING_FLOATS),
                            random_matrix(2, shape.rows, shape.depth, variant & 1, PADDING_FLOATS),
                            random_matrix(3, shape.depth, shape.columns, variant & 2, PADDING_FLOATS),
                            shape.rows,
                            shape.columns,
                            shape.depth,
                            {1, 1},
                            activates ? 1 : 0.5F,
                            !activates,
                            activates ? random_matrix(4, 1, shape.columns, false, 0).data : NULL,
                            activates ? ACTIVATION_RELU : ACTIVATION_NONE};
}

static void multiply_on(struct device *device, const struct product *product)
{
    struct error error;
    struct device_queue *queue = device_queue_open(device);
    device->ops->multiply(queue, product);
    cr_assert(device->ops->finish(queue, &error), "%s", error.message);
    device_queue_close(queue);
    device_close(device);
}

static void free_product(const struct product *product)
{
    free(product->output.data);
    free(product->left.data);
    free(product->right.data);
    free((void *)product->bias);
}

static void expect_reference_results(struct shape shape, void (*multiply)(const struct product *product))
{
    for (unsigned variant = 0; variant < 8; variant++) {
        struct product got = random_product(shape, variant), expected = random_product(shape, variant);
        multiply(&got);
        multiply_on(reference_device_open(), &expected);
        size_t wrong = 0;
        for (size_t i = 0; i < shape.rows * got.output.stride; i++)
            wrong += i % got.output.stride < shape.columns ? got.output.data[i] != expected.output.data[i]
                                                           : !isnan(got.output.data[i]);
        cr_expect_eq(wrong, 0, "%zu values are wrong at %zu x %zu x %zu, variant %u", wrong, shape.rows, shape.columns,
                     shape.depth, variant);
        free_product(&got);
        free_product(&expected);
    }
}

static void multiply_directly(const struct product *product)
{
    void *workspace = allocate_large(PACKED_PRODUCT_WORKSPACE_BYTES);
    cr_assert(workspace);
    memset(workspace, 0xff, PACKED_PRODUCT_WORKSPACE_BYTES);
    row_kernels_at(0)->packed_product(product, row_kernels_at(0)->bias_activation, workspace);
    free(workspace);
}

static void multiply_in_tiles(const struct product *product)
{
    multiply_on(cpu_device_open(3, row_kernels_at(0)), product);
}

Test(packed_product, is_exact_at_the_edges_of_panels_and_blocks)
{
    static const struct shape SHAPES[] = {{1, 1, 1},    {7, 15, 3},   {8, 48, 16},    {9, 49, 17},   {17, 80, 33},
                                          {3, 81, 512}, {5, 17, 513}, {9, 241, 1025}, {2049, 5, 19}, {2048, 2, 512}};
    if (!row_kernels_at(0)->packed_product)
        cr_skip_test("this processor has no AVX-512");
    for (size_t i = 0; i < COUNT_OF(SHAPES); i++)
        expect_reference_results(SHAPES[i], multiply_directly);
}

Test(packed_product, tiles_on_several_threads_make_the_whole_product)
{
    expect_reference_results((struct shape){61, 1001, 150}, multiply_in_tiles);
}
