// The host's clock is read around many queued repetitions and one `finish`. Each figure is the median of three.
#include "tests/devices/timings.h"

#include "base/machine.h"
#include "base/random.h"
#include "compute/experts/block.h"
#include "tests/devices/suite.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SPAN_S 0.03
#define ARRAYS 4
#define PINNED_BYTES (16 * MIB)
// These are the most that one Noise message holds, and the most that one read of a socket gives.
#define NOISE_SLICE_BYTES 65519
#define READ_SLICE_BYTES (512 * KIB)
#define ATTENTION_WIDTH TRANSFORMER_POSITIONS

struct benchmark {
    struct device_queue *queue;
    const struct device_ops *ops;
    size_t rows, hidden, count; // each array has `count` floats: the rows at four times the hidden size
    float *a, *b, *c, *d, *host;
    struct block *pinned; // of PINNED_BYTES
    struct product product;
    struct expert *expert;
    struct expert_task task;
    enum direction direction;
    bool has_failed;
    struct error *error;
};

typedef void timed_fn(struct benchmark *bench);

// The values are random, since a GPU multiplies zeros faster, and positive, since Adam takes roots of second moments.
static void refill(struct benchmark *bench)
{
    float *arrays[] = {bench->a, bench->b, bench->c, bench->d};
    for (size_t i = 0; i < ARRAYS; i++)
        bench->ops->upload(bench->queue, arrays[i], bench->host, bench->count * sizeof(float));
}

static double time_repeats(struct benchmark *bench, timed_fn *work, size_t repeats)
{
    int64_t start_ns = machine_monotonic_ns();
    for (size_t i = 0; i < repeats && !bench->has_failed; i++)
        work(bench);
    bench->has_failed = bench->has_failed || !bench->ops->finish(bench->queue, bench->error);
    return to_seconds(machine_monotonic_ns() - start_ns) / (double)repeats;
}

// Returns the time of one repetition, or NaN after a failure.
static double seconds_of(struct benchmark *bench, timed_fn *work)
{
    time_repeats(bench, work, 1); // loads the kernel
    size_t repeats = (size_t)MIN(1 + SPAN_S / time_repeats(bench, work, 1), 1000);
    double a = time_repeats(bench, work, repeats), b = time_repeats(bench, work, repeats),
           c = time_repeats(bench, work, repeats);
    return bench->has_failed ? NAN : MAX(MIN(a, b), MIN(MAX(a, b), c));
}

static void copy(struct benchmark *bench)
{
    bench->ops->copy(bench->queue, bench->a, bench->b, bench->count * sizeof(float));
}

static void map_of(struct benchmark *bench, enum map_kind kind, const float *second)
{
    bench->ops->map(bench->queue, &(struct map){kind, bench->a, bench->b, second, bench->count, 1, 1, UINT32_MAX / 10});
}

static void residual(struct benchmark *bench)
{
    map_of(bench, MAP_ADD, bench->c);
}

static void gelu(struct benchmark *bench)
{
    map_of(bench, MAP_GELU, bench->b);
}

static void gelu_backward(struct benchmark *bench)
{
    map_of(bench, MAP_GELU_BACKWARD, bench->c);
}

static void dropout(struct benchmark *bench)
{
    map_of(bench, MAP_DROPOUT, bench->b);
}

static void layer_norm_at(struct benchmark *bench, size_t width)
{
    bench->ops->layer_norm(bench->queue, &(struct layer_norm){bench->a, bench->a, bench->d, bench->c, bench->b,
                                                              bench->c, bench->c, 1e-5F, bench->count / width, width});
}

static void layer_norm(struct benchmark *bench)
{
    layer_norm_at(bench, bench->hidden);
}

static void wide_layer_norm(struct benchmark *bench)
{
    layer_norm_at(bench, 4 * bench->hidden);
}

static void layer_norm_backward(struct benchmark *bench)
{
    bench->ops->layer_norm_backward(bench->queue, &(struct layer_norm_backward){bench->a, bench->b, bench->d, bench->c,
                                                                                4 * bench->rows, bench->hidden});
}

static void softmax(struct benchmark *bench)
{
    static const float NONE_HIDDEN[ATTENTION_WIDTH];
    size_t rows = bench->count / ATTENTION_WIDTH;
    bench->ops->upload(bench->queue, bench->c, NONE_HIDDEN, sizeof NONE_HIDDEN);
    bench->ops->softmax(bench->queue, &(struct softmax){bench->a, bench->c, rows, ATTENTION_WIDTH, rows});
}

static void softmax_backward(struct benchmark *bench)
{
    bench->ops->softmax_backward(
        bench->queue, &(struct softmax_backward){bench->a, bench->b, bench->count / ATTENTION_WIDTH, ATTENTION_WIDTH});
}

static void column_sums(struct benchmark *bench)
{
    bench->ops->column_sums(bench->queue,
                            &(struct column_sums){bench->a, bench->b, NULL, 4 * bench->rows, bench->hidden});
}

static void square_sum(struct benchmark *bench)
{
    bench->ops->square_sum(bench->queue, &(struct square_sum){bench->a, bench->b, bench->count});
}

static void adam(struct benchmark *bench)
{
    bench->ops->update(bench->queue,
                       &(struct update){bench->a, bench->c, bench->d, bench->b, bench->count, 1, 1e-6F, 1});
}

static void accumulate(struct benchmark *bench)
{
    bench->ops->accumulate(bench->queue, &(struct accumulate){bench->a, bench->b, bench->count, 0.5F});
}

static void delta(struct benchmark *bench)
{
    bench->ops->delta(bench->queue, &(struct delta){bench->a, bench->b, bench->count, 1, 0.5F});
}

static void pack_halves(struct benchmark *bench)
{
    bench->ops->pack_halves(bench->queue, &(struct pack_halves){(uint16_t *)(void *)bench->a, bench->b, bench->count});
}

static void upload(struct benchmark *bench)
{
    bench->ops->upload(bench->queue, bench->b, bench->host, bench->count * sizeof(float));
}

static void download(struct benchmark *bench)
{
    bench->ops->download(bench->queue, bench->host, bench->b, bench->count * sizeof(float));
}

static void copy_pinned(struct benchmark *bench, size_t slice_bytes, bool uploads)
{
    size_t bytes = bench->count * sizeof(float), slices = PINNED_BYTES / slice_bytes;
    for (size_t i = 0, done = 0; done < bytes; i++, done += slice_bytes) {
        struct slice slice = {bench->pinned, i % slices * slice_bytes, MIN(slice_bytes, bytes - done)};
        struct payload *payload = payload_of_slice(slice);
        if (uploads)
            device_queue_upload_payload(bench->queue, (uint8_t *)bench->b + done, payload);
        else
            device_queue_download_slice(bench->queue, slice, (uint8_t *)bench->b + done);
        payload_release(payload);
    }
}

static void upload_noise_slices(struct benchmark *bench)
{
    copy_pinned(bench, NOISE_SLICE_BYTES, true);
}

static void upload_read_slices(struct benchmark *bench)
{
    copy_pinned(bench, READ_SLICE_BYTES, true);
}

static void download_pinned(struct benchmark *bench)
{
    copy_pinned(bench, PINNED_BYTES, false);
}

static void print_kernels(struct benchmark *bench)
{
    static const struct {
        const char *name;
        timed_fn *work;
        double passes; // the arrays that it must read and write
    } KERNELS[] = {
        {"copy on the device", copy, 2},
        {"residual", residual, 3},
        {"gelu", gelu, 2},
        {"gelu backward", gelu_backward, 3},
        {"dropout", dropout, 2},
        {"bias, residual and layer norm", layer_norm, 3},
        {"the same, four times as wide", wide_layer_norm, 3},
        {"layer norm backward", layer_norm_backward, 3},
        {"softmax", softmax, 2},
        {"softmax backward", softmax_backward, 3},
        {"column sums", column_sums, 1},
        {"gradient norm", square_sum, 1},
        {"adam", adam, 7},
        {"accumulate", accumulate, 3},
        {"delta", delta, 3},
        {"float16 codec", pack_halves, 1.5},
        {"upload, staged", upload, 1},
        {"upload, pinned slices of 64 KiB", upload_noise_slices, 1},
        {"upload, pinned slices of 512 KiB", upload_read_slices, 1},
        {"download, staged", download, 1},
        {"download, pinned", download_pinned, 1},
    };
    double copy_rate = NAN;
    printf("  %-34s %10s %10s %12s\n", "kernel", "us", "GB/s", "of the copy");
    for (size_t i = 0; i < COUNT_OF(KERNELS) && !bench->has_failed; i++) {
        refill(bench);
        double seconds = seconds_of(bench, KERNELS[i].work);
        double rate = KERNELS[i].passes * (double)bench->count * sizeof(float) / seconds;
        copy_rate = i == 0 ? rate : copy_rate;
        printf("  %-34s %10.1f %10.1f %11.0f%%\n", KERNELS[i].name, seconds * 1e6, rate / 1e9, 100 * rate / copy_rate);
    }
}

static void multiply(struct benchmark *bench)
{
    bench->ops->multiply(bench->queue, &bench->product);
}

static size_t positions_of(const struct benchmark *bench)
{
    return task_positions(&bench->task);
}

static size_t samples_of(const struct benchmark *bench)
{
    return bench->task.inputs.items[0].shape[0];
}

static void run_with_copies(struct benchmark *bench)
{
    bench->has_failed = !expert_run(bench->expert, bench->queue, bench->direction,
                                    &(struct expert_task *){&bench->task}, 1, 0, bench->error);
    tensor_list_clear(&bench->task.outputs);
}

// Runs on the inputs and mask that a forward run has left at the start of the workspace.
static void run_forward_in_place(struct benchmark *bench)
{
    struct pass pass =
        block_lay_out(&bench->expert->spec, FORWARD, samples_of(bench), positions_of(bench), bench->queue->workspace);
    pass.queue = bench->queue;
    pass.weights = bench->expert->weights;
    class_of(&pass.spec)->run(&pass);
}

static void print_flops(const char *name, const char *what, double flops, double seconds, double best_rate)
{
    char label[64];
    snprintf(label, sizeof label, "%s%s", name, what);
    printf("  %-34s %10.1f %10.1f %11.0f%%", label, seconds * 1e6, flops / seconds / 1e9,
           100 * flops / seconds / best_rate);
}

static void print_pass(struct benchmark *bench, const char *name, const char *what, timed_fn *work, double best_rate)
{
    double seconds = seconds_of(bench, work);
    print_flops(name, what,
                expert_cost(&bench->expert->spec, bench->direction, samples_of(bench), positions_of(bench)).flops,
                seconds, best_rate);
    printf(" %12.0f\n", (double)samples_of(bench) / seconds);
}

static void print_expert(struct benchmark *bench, const char *name, enum expert_kind kind, double best_rate)
{
    struct expert_spec spec = {kind, bench->hidden, .optimizer.kind = OPTIMIZER_ADAM};
    size_t positions = kind == EXPERT_TRANSFORMER ? TRANSFORMER_POSITIONS : 1;
    size_t samples = block_samples(MIN(bench->rows, bench->queue->device->block_rows), positions);
    if (bench->has_failed || (bench->has_failed = !(bench->expert = expert_create(bench->queue, &spec, bench->error))))
        return;
    bench->task.inputs = random_expert_inputs(&spec, samples, (uint32_t)positions, 1);
    bench->task.inputs.count--;
    bench->direction = FORWARD;
    print_pass(bench, name, " forward, with copies", run_with_copies, best_rate);
    print_pass(bench, name, " forward", run_forward_in_place, best_rate);
    bench->task.inputs.count++;
    bench->direction = BACKWARD;
    print_pass(bench, name, " step, with copies", run_with_copies, best_rate);
    tensor_list_clear(&bench->task.inputs);
    expert_destroy(bench->expert);
}

static void print_products(struct benchmark *bench)
{
    size_t side = (size_t)sqrt((double)bench->count);
    side -= side > 256 ? side % 256 : 0;
    refill(bench);
    bench->product =
        (struct product){{bench->a, side}, {bench->b, side}, {bench->c, side, true}, side, side, side, {1, 1}, 1};
    double flops = 2 * pow((double)side, 3), seconds = seconds_of(bench, multiply);
    printf("  %-34s %10s %10s %12s %12s\n", "on one queue", "us", "GFLOP/s", "of the first", "samples/s");
    print_flops("a large square product", "", flops, seconds, flops / seconds);
    printf("\n");
    print_expert(bench, "ffn", EXPERT_FFN, flops / seconds);
    print_expert(bench, "transformer", EXPERT_TRANSFORMER, flops / seconds);
}

bool timings_print(struct device *device, size_t rows, size_t hidden, struct error *error)
{
    size_t count = rows * 4 * hidden, bytes = ARRAYS * count * sizeof(float);
    float *all = device_allocate(device, bytes, error);
    if (!all)
        return false;
    struct benchmark bench = {device_queue_open(device),
                              device->ops,
                              rows,
                              hidden,
                              count,
                              all,
                              all + count,
                              all + 2 * count,
                              all + 3 * count,
                              NEW_ARRAY(float, count),
                              block_allocate_in(device->host_pool, PINNED_BYTES),
                              .error = error};
    memset(bench.pinned->data, 0, PINNED_BYTES);
    if (device->host_pool && !bench.pinned->pool)
        printf("  no memory could be pinned, so all copies are staged\n");
    random_floats(&(struct random){1}, bench.host, count, 1);
    for (size_t i = 0; i < count; i++)
        bench.host[i] = fabsf(bench.host[i]);
    if (device->precision == PRECISION_FP32)
        print_kernels(&bench);
    print_products(&bench);
    device_queue_close(bench.queue);
    device_release(device, all, bytes);
    block_release(bench.pinned);
    free(bench.host);
    return !bench.has_failed;
}
