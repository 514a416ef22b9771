#include "compute/cpu/cpu.h"

#include "base/machine.h"
#include "base/memory.h"
#include "compute/cpu/packed_product.h"
#include "compute/cpu/thread_pool.h"
#include "compute/host_memory.h"
#include "compute/host_training.h"

#include <dlfcn.h>
#include <oneapi/dnnl/dnnl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

// Both operands are packed anew for every tile, so larger tiles waste less time on packing.
#define TILE_MAX_SIDE 4096
#define TILE_MIN_SIDE 64
// Below these sizes oneDNN, which can skip the packing, was as fast as our own product or faster, on a Skylake Xeon.
#define PACKED_MIN_ROWS 8
#define PACKED_MIN_COLUMNS 192
#define PACKED_MIN_DEPTH 64
// Less work than this is not worth waking another thread for.
#define PIECE_MIN_FLOPS (2 * MIB)
#define PIECE_MIN_FLOATS (64 * KIB)
// With two queues, a second batch uses the cores while the first one copies or waits for its last tile.
#define QUEUES 2

struct cpu_device {
    struct device device;
    struct thread_pool *thread_pool;
    unsigned threads;
    atomic_uint busy_queues;
    const struct row_kernels *kernels;
    void (*set_openmp_threads)(int count); // NULL if this oneDNN has no OpenMP
    pthread_mutex_t workspaces_lock;
    ARRAY(void *) idle_workspaces; // for packed products; as many as have ever run at once
};

struct cpu_queue {
    struct device_queue queue;
    bool is_busy;      // from its first operation until finish
    atomic_int status; // oneDNN's latest error since the last finish
};

struct tiling {
    struct cpu_queue *queue;
    const struct product *product;
    size_t rows, columns; // of one tile
};

static struct cpu_device *cpu_of(const struct device_queue *queue)
{
    return CONTAINER_OF(queue->device, struct cpu_device, device);
}

static size_t tiles_per_matrix(const struct tiling *tiling)
{
    return divide_up(tiling->product->rows, tiling->rows) * divide_up(tiling->product->columns, tiling->columns);
}

static size_t tile_count(const struct tiling *tiling)
{
    return tiles_per_matrix(tiling) * tiling->product->batches[0] * tiling->product->batches[1];
}

static size_t even_share(size_t total, size_t limit)
{
    return round_up(divide_up(total, divide_up(total, limit)), 16);
}

static float *corner(const struct product *product, const struct matrix *matrix, size_t batch, size_t row,
                     size_t column)
{
    return matrix->data + batch / product->batches[1] * matrix->batch_strides[0] +
           batch % product->batches[1] * matrix->batch_strides[1] +
           (matrix->transposed ? column * matrix->stride + row : row * matrix->stride + column);
}

static void multiply_with_onednn(struct cpu_queue *queue, const struct product *tile)
{
    const struct cpu_device *cpu = cpu_of(&queue->queue);
    // oneDNN gets one thread, and our thread pool does the rest, since OpenMP's threads would spin while they wait. The
    // setting is per thread.
    if (cpu->set_openmp_threads)
        cpu->set_openmp_threads(1);
    dnnl_status_t status =
        dnnl_sgemm(tile->left.transposed ? 'T' : 'N', tile->right.transposed ? 'T' : 'N', (dnnl_dim_t)tile->rows,
                   (dnnl_dim_t)tile->columns, (dnnl_dim_t)tile->depth, tile->scale, tile->left.data,
                   (dnnl_dim_t)tile->left.stride, tile->right.data, (dnnl_dim_t)tile->right.stride,
                   tile->accumulates ? 1 : 0, tile->output.data, (dnnl_dim_t)tile->output.stride);
    if (status != dnnl_success)
        atomic_store(&queue->status, (int)status);
    for (size_t i = 0; tile->bias && i < tile->rows; i++)
        cpu->kernels->bias_activation(tile->output.data + i * tile->output.stride, tile->bias, tile->activation,
                                      tile->columns);
}

// Reuses an idle workspace or allocates one. Returns NULL if there is no memory.
static void *take_workspace(struct cpu_device *cpu)
{
    pthread_mutex_lock(&cpu->workspaces_lock);
    void *workspace = cpu->idle_workspaces.count ? cpu->idle_workspaces.items[--cpu->idle_workspaces.count] : NULL;
    pthread_mutex_unlock(&cpu->workspaces_lock);
    return workspace ? workspace : allocate_large(PACKED_PRODUCT_WORKSPACE_BYTES);
}

// Returns false, having done nothing, if oneDNN should compute this tile.
static bool multiply_packed(struct cpu_device *cpu, const struct product *tile)
{
    if (!cpu->kernels->packed_product || tile->rows < PACKED_MIN_ROWS || tile->columns < PACKED_MIN_COLUMNS ||
        tile->depth < PACKED_MIN_DEPTH)
        return false;
    void *workspace = take_workspace(cpu);
    if (!workspace)
        return false;
    cpu->kernels->packed_product(tile, cpu->kernels->bias_activation, workspace);
    pthread_mutex_lock(&cpu->workspaces_lock);
    *ARRAY_APPEND(cpu->idle_workspaces) = workspace;
    pthread_mutex_unlock(&cpu->workspaces_lock);
    return true;
}

static void run_tile(void *context, size_t index)
{
    const struct tiling *tiling = context;
    const struct product *product = tiling->product;
    size_t batch = index / tiles_per_matrix(tiling), place = index % tiles_per_matrix(tiling);
    size_t tiles_across = divide_up(product->columns, tiling->columns);
    size_t row = place / tiles_across * tiling->rows, column = place % tiles_across * tiling->columns;
    struct product tile = *product;
    tile.rows = MIN(tiling->rows, product->rows - row);
    tile.columns = MIN(tiling->columns, product->columns - column);
    tile.output.data = corner(product, &product->output, batch, row, column);
    tile.left.data = corner(product, &product->left, batch, row, 0);
    tile.right.data = corner(product, &product->right, batch, 0, column);
    tile.bias = product->bias ? product->bias + column : NULL;
    if (!multiply_packed(cpu_of(&tiling->queue->queue), &tile))
        multiply_with_onednn(tiling->queue, &tile);
}

// Queues that are busy together divide the threads, so that neither cuts its work smaller than it must.
static size_t threads_for(struct device_queue *queue)
{
    struct cpu_queue *own = CONTAINER_OF(queue, struct cpu_queue, queue);
    if (!own->is_busy)
        atomic_fetch_add(&cpu_of(queue)->busy_queues, 1);
    own->is_busy = true;
    return divide_up(cpu_of(queue)->threads, atomic_load(&cpu_of(queue)->busy_queues));
}

static void multiply(struct device_queue *queue, const struct product *product)
{
    struct tiling tiling = {CONTAINER_OF(queue, struct cpu_queue, queue), product,
                            even_share(product->rows, TILE_MAX_SIDE), even_share(product->columns, TILE_MAX_SIDE)};
    size_t threads = threads_for(queue);
    while (tile_count(&tiling) < threads && tiling.rows * tiling.columns * product->depth >= PIECE_MIN_FLOPS) {
        size_t *longer = tiling.rows > tiling.columns ? &tiling.rows : &tiling.columns;
        if (*longer < 2 * TILE_MIN_SIDE)
            break;
        *longer = round_up(*longer / 2, 16);
    }
    parallel_for(cpu_of(queue)->thread_pool, tile_count(&tiling), run_tile, &tiling);
}

struct bands {
    range_fn *kernel;
    const void *operation;
    size_t total, each;
};

static void run_band(void *context, size_t band)
{
    const struct bands *bands = context;
    bands->kernel(bands->operation, band * bands->each, MIN((band + 1) * bands->each, bands->total));
}

// Divides `total` items, usually rows, among the threads. Each item touches `floats` values.
static void run_in_bands(struct device_queue *queue, range_fn *kernel, const void *operation, size_t total,
                         size_t floats)
{
    size_t each = MAX(divide_up(total, threads_for(queue)), divide_up(PIECE_MIN_FLOATS, MAX(floats, 1)));
    parallel_for(cpu_of(queue)->thread_pool, divide_up(total, each), run_band,
                 &(struct bands){kernel, operation, total, each});
}

static void map(struct device_queue *queue, const struct map *map)
{
    run_in_bands(queue, cpu_of(queue)->kernels->map, map, map->count, 1);
}

static void layer_norm(struct device_queue *queue, const struct layer_norm *norm)
{
    run_in_bands(queue, cpu_of(queue)->kernels->layer_norm, norm, norm->rows, norm->width);
}

static void layer_norm_backward(struct device_queue *queue, const struct layer_norm_backward *norm)
{
    run_in_bands(queue, cpu_of(queue)->kernels->layer_norm_backward, norm, norm->rows, norm->width);
}

static void softmax(struct device_queue *queue, const struct softmax *softmax)
{
    run_in_bands(queue, cpu_of(queue)->kernels->softmax, softmax, softmax->rows, softmax->width);
}

static void softmax_backward(struct device_queue *queue, const struct softmax_backward *softmax)
{
    run_in_bands(queue, cpu_of(queue)->kernels->softmax_backward, softmax, softmax->rows, softmax->width);
}

static void column_sums(struct device_queue *queue, const struct column_sums *sums)
{
    run_in_bands(queue, cpu_of(queue)->kernels->column_sums, sums, sums->width, sums->rows);
}

static void square_sum(struct device_queue *queue, const struct square_sum *squares)
{
    run_in_bands(queue, cpu_of(queue)->kernels->square_sum, squares, SQUARE_SUM_PARTS,
                 squares->count / SQUARE_SUM_PARTS);
}

static void update(struct device_queue *queue, const struct update *update)
{
    run_in_bands(queue, cpu_of(queue)->kernels->update, update, update->count, 1);
}

static bool finish(struct device_queue *queue, struct error *error)
{
    struct cpu_queue *own = CONTAINER_OF(queue, struct cpu_queue, queue);
    if (own->is_busy)
        atomic_fetch_sub(&cpu_of(queue)->busy_queues, 1);
    own->is_busy = false;
    int status = atomic_exchange(&own->status, dnnl_success);
    if (status == dnnl_out_of_memory)
        return FAIL(error, "oneDNN ran out of memory");
    return status == dnnl_success || FAIL(error, "oneDNN's matrix product failed with status %d", status);
}

static struct device_queue *open_queue(struct device *device)
{
    (void)device;
    return &NEW(struct cpu_queue)->queue;
}

static void close_device(struct device *device)
{
    struct cpu_device *cpu = CONTAINER_OF(device, struct cpu_device, device);
    thread_pool_destroy(cpu->thread_pool);
    for (size_t i = 0; i < cpu->idle_workspaces.count; i++)
        free(cpu->idle_workspaces.items[i]);
    free(cpu->idle_workspaces.items);
    pthread_mutex_destroy(&cpu->workspaces_lock);
    free(cpu);
}

struct device *cpu_device_open(unsigned threads, const struct row_kernels *kernels)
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
    struct cpu_device *cpu = NEW(struct cpu_device);
    cpu->device = (struct device){.ops = &OPS, .queues = QUEUES, .block_rows = HOST_BLOCK_ROWS};
    cpu->thread_pool = thread_pool_create(threads);
    cpu->threads = threads;
    cpu->kernels = kernels;
    pthread_mutex_init(&cpu->workspaces_lock, NULL);
    // The function is looked up at run time, so that it comes from the OpenMP library that oneDNN brought along,
    // whichever compiler built this.
    *(void **)&cpu->set_openmp_threads = dlsym(RTLD_DEFAULT, "omp_set_num_threads");
    struct buffer processor = {0};
    machine_describe_processor(&processor);
    snprintf(cpu->device.name, sizeof cpu->device.name, "cpu (%s, %s, oneDNN %d.%d)", buffer_text(&processor),
             kernels->instructions, dnnl_version()->major, dnnl_version()->minor);
    buffer_free(&processor);
    return &cpu->device;
}
