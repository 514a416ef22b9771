// Calibration of memory bandwidth, the codecs, the cipher and matrix products, and the timing loop of all calibrations.
#include "base/machine.h"
#include "base/random.h"
#include "base/samples.h"
#include "cli/real/calibrate/measurements.h"
#include "compute/parts.h"
#include "net/real/libp2p/records.h"

#include <math.h>
#include <stdlib.h>

#define TIMINGS 5
// Larger than the processor's caches, as a model's tensors are.
#define COLD_BYTES (256 * MIB)
#define PIECE_BYTES (512 * KIB)
#define MATRIX_SIDE ((size_t)1536)
#define MATRIX_BYTES (MATRIX_SIDE * MATRIX_SIDE * sizeof(float))
#define ROWS_MAX 1536

double seconds_per_unit(const struct calibration *calibration, trial_fn *trial, void *context)
{
    struct samples timings = {0};
    for (int timing = 0; timing <= TIMINGS; timing++) {
        int64_t started_ns = machine_monotonic_ns(), elapsed_ns = 0;
        double units = 0;
        for (; elapsed_ns < calibration->timing_ns; elapsed_ns = machine_monotonic_ns() - started_ns)
            units += trial(context);
        if (timing > 0)
            samples_add(&timings, to_seconds(elapsed_ns) / units);
    }
    double median_s = samples_median(&timings);
    samples_free(&timings);
    return median_s;
}

// Steps through uncached memory, a piece at a time.
struct memory_cursor {
    struct block *block;
    size_t offset;
    enum codec codec;
    struct cipher cipher;
    uint8_t *scratch;
};

static struct slice next_piece(struct memory_cursor *cursor, size_t size)
{
    if (cursor->offset + size > COLD_BYTES)
        cursor->offset = 0;
    cursor->offset += size;
    return (struct slice){cursor->block, cursor->offset - size, size};
}

static double copy_piece(void *context)
{
    struct slice from = next_piece(context, PIECE_BYTES), to = next_piece(context, PIECE_BYTES);
    memcpy(to.block->data + to.offset, slice_span(&from).data, PIECE_BYTES);
    return 2 * PIECE_BYTES;
}

// Encodes a piece, then decodes it and adds it to another piece.
static double encode_and_decode_piece(void *context)
{
    struct memory_cursor *cursor = context;
    struct part from = {.count = PIECE_BYTES / sizeof(float), .bytes = next_piece(cursor, PIECE_BYTES)};
    struct part to = {.count = from.count, .bytes = next_piece(cursor, PIECE_BYTES)};
    from.codec = cursor->codec;
    struct tensor encoded = part_encode(&from, NULL);
    part_apply(&to, NULL, &(struct part_answer){encoded}, 1e-6F);
    payload_release(encoded.data);
    return 2 * PIECE_BYTES;
}

static double seal_record(void *context)
{
    struct memory_cursor *cursor = context;
    struct slice record = next_piece(cursor, RECORD_PLAIN_MAX_BYTES);
    cipher_seal(&cursor->cipher, cursor->scratch, slice_span(&record), (struct span){0});
    return RECORD_PLAIN_MAX_BYTES;
}

void measure_host(struct calibration *calibration)
{
    struct memory_cursor cursor = {block_allocate(COLD_BYTES), .scratch = allocate(PIECE_BYTES)};
    struct random random = random_stream(1, "calibration", 0);
    random_floats(&random, (float *)(void *)cursor.block->data, COLD_BYTES / sizeof(float), 1);
    calibration->profile.memory_bits_per_s = 8 / seconds_per_unit(calibration, copy_piece, &cursor);
    for (cursor.codec = CODEC_NONE + 1; cursor.codec < CODEC_COUNT; cursor.codec++)
        calibration->profile.codec_bits_per_s[cursor.codec] =
            8 / seconds_per_unit(calibration, encode_and_decode_piece, &cursor);
    cipher_set_key(&cursor.cipher, cipher_choose(cipher_speeds_here(), cipher_speeds_here()), cursor.block->data);
    buffer_print(&calibration->remarks, "# %s alone, on one core: %.3g GB/s. It is a part of io_rate.\n",
                 cipher_name(cursor.cipher.kind), 1e-9 / seconds_per_unit(calibration, seal_record, &cursor));
    cipher_free(&cursor.cipher);
    block_release(cursor.block);
    free(cursor.scratch);
}

struct products {
    struct device_queue *queue;
    float *memory; // the input matrix, the output matrix, and then many weight matrices
    void *host;
    size_t rows, next;
    bool failed;
    struct error *error;
};

static float *matrix_at(const struct products *products, size_t index)
{
    return products->memory + index * MATRIX_SIDE * MATRIX_SIDE;
}

static void finish(struct products *products)
{
    products->failed |= !products->queue->device->ops->finish(products->queue, products->error);
}

static double multiply_once(void *context)
{
    struct products *products = context;
    float *weights = matrix_at(products, 2 + products->next++ % (COLD_BYTES / MATRIX_BYTES - 2));
    products->queue->device->ops->multiply(products->queue,
                                           &(struct product){.output = {matrix_at(products, 1), MATRIX_SIDE},
                                                             .left = {matrix_at(products, 0), MATRIX_SIDE},
                                                             .right = {weights, MATRIX_SIDE, true},
                                                             .rows = products->rows,
                                                             .columns = MATRIX_SIDE,
                                                             .depth = MATRIX_SIDE,
                                                             .batches = {1, 1},
                                                             .scale = 1});
    finish(products);
    return 1;
}

static double upload_once(void *context)
{
    struct products *products = context;
    products->queue->device->ops->upload(products->queue,
                                         matrix_at(products, products->next++ % (COLD_BYTES / MATRIX_BYTES)),
                                         products->host, MATRIX_BYTES);
    finish(products);
    return MATRIX_BYTES;
}

// The sums for a least-squares fit of time = a * flops + b * bytes, with each error taken relative to its time.
struct fit {
    double flops_flops, flops_bytes, bytes_bytes, flops, bytes;
    double most_flops_per_s, most_bytes_per_s;
};

static void fit_add(struct fit *fit, double flops_per_s, double bytes_per_s)
{
    fit->flops_flops += flops_per_s * flops_per_s;
    fit->flops_bytes += flops_per_s * bytes_per_s;
    fit->bytes_bytes += bytes_per_s * bytes_per_s;
    fit->flops += flops_per_s;
    fit->bytes += bytes_per_s;
    fit->most_flops_per_s = MAX(fit->most_flops_per_s, flops_per_s);
    fit->most_bytes_per_s = MAX(fit->most_bytes_per_s, bytes_per_s);
}

// On a busy machine the fit may give negative costs. The best rates that were seen are then used instead.
static void set_speeds_of_cores(struct host_profile *profile, const struct fit *fit)
{
    double determinant = fit->flops_flops * fit->bytes_bytes - fit->flops_bytes * fit->flops_bytes;
    double s_per_flop = (fit->flops * fit->bytes_bytes - fit->bytes * fit->flops_bytes) / determinant;
    double s_per_byte = (fit->bytes * fit->flops_flops - fit->flops * fit->flops_bytes) / determinant;
    bool is_valid = s_per_flop > 0 && s_per_byte > 0;
    profile->core_flops = (is_valid ? 1 / s_per_flop : fit->most_flops_per_s) / (double)profile->cores;
    profile->matrix_bits_per_s = 8 * (is_valid ? 1 / s_per_byte : fit->most_bytes_per_s);
}

bool measure_device(struct calibration *calibration, struct device *device, struct error *error)
{
    struct products products = {.memory = device_allocate(device, COLD_BYTES, error), .error = error};
    if (!products.memory)
        return false;
    products.queue = device_queue_open(device);
    products.host = allocate(MATRIX_BYTES);
    struct random random = random_stream(1, "calibration", 1);
    random_floats(&random, products.host, MATRIX_SIDE * MATRIX_SIDE, 1);
    while (products.next < COLD_BYTES / MATRIX_BYTES)
        upload_once(&products);
    double staging_bits_per_s = !device->is_gpu ? INFINITY : 8 / seconds_per_unit(calibration, upload_once, &products);
    struct fit fit = {0};
    buffer_print(&calibration->remarks, "# GFLOP/s of %s, by batch size:\n#  ", device->name);
    for (products.rows = ROWS_MAX / 256; products.rows <= ROWS_MAX && !products.failed; products.rows *= 4) {
        double time_s = seconds_per_unit(calibration, multiply_once, &products);
        double flops = 2 * (double)(products.rows * MATRIX_SIDE * MATRIX_SIDE);
        fit_add(&fit, flops / time_s,
                (double)(MATRIX_BYTES + 2 * products.rows * MATRIX_SIDE * sizeof(float)) / time_s);
        buffer_print(&calibration->remarks, " %zu: %.0f%s", products.rows, flops / time_s / 1e9,
                     products.rows < ROWS_MAX ? "," : "\n");
    }
    if (!device->is_gpu) {
        set_speeds_of_cores(&calibration->profile, &fit);
    } else {
        calibration->profile.devices = 1;
        calibration->profile.device_flops = fit.most_flops_per_s;
        calibration->profile.device_bits_per_s = 8 * fit.most_bytes_per_s;
        calibration->profile.staging_bits_per_s = staging_bits_per_s;
    }
    free(products.host);
    device_queue_close(products.queue);
    device_release(device, products.memory, COLD_BYTES);
    return !products.failed;
}
