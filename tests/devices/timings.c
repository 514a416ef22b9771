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
// What an encrypted message holds, and the most that a socket gives at once.
#define NOISE_SLICE_BYTES 65519
#define READ_SLICE_BYTES (512 * KIB)
#define ATTENTION_WIDTH TRANSFORMER_POSITIONS

struct rig {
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

typedef void timed_fn(struct rig *rig);

// Random and positive values: a GPU multiplies zeros faster, and second moments have roots.
static void refill(struct rig *rig)
{
    float *arrays[] = {rig->a, rig->b, rig->c, rig->d};
    for (size_t i = 0; i < ARRAYS; i++)
        rig->ops->upload(rig->queue, arrays[i], rig->host, rig->count * sizeof(float));
}

static double time_repeats(struct rig *rig, timed_fn *work, size_t repeats)
{
    int64_t start_ns = machine_monotonic_ns();
    for (size_t i = 0; i < repeats && !rig->has_failed; i++)
        work(rig);
    rig->has_failed = rig->has_failed || !rig->ops->finish(rig->queue, rig->error);
    return to_seconds(machine_monotonic_ns() - start_ns) / (double)repeats;
}

// NaN after a failure.
static double seconds_of(struct rig *rig, timed_fn *work)
{
    time_repeats(rig, work, 1); // loads the kernel
    size_t repeats = (size_t)MIN(1 + SPAN_S / time_repeats(rig, work, 1), 1000);
    double a = time_repeats(rig, work, repeats), b = time_repeats(rig, work, repeats),
           c = time_repeats(rig, work, repeats);
    return rig->has_failed ? NAN : MAX(MIN(a, b), MIN(MAX(a, b), c));
}

static void copy(struct rig *rig)
{
    rig->ops->copy(rig->queue, rig->a, rig->b, rig->count * sizeof(float));
}

static void map_of(struct rig *rig, enum map_kind kind, const float *second)
{
    rig->ops->map(rig->queue, &(struct map){kind, rig->a, rig->b, second, rig->count, 1, 1, UINT32_MAX / 10});
}

static void residual(struct rig *rig)
{
    map_of(rig, MAP_ADD, rig->c);
}

static void gelu(struct rig *rig)
{
    map_of(rig, MAP_GELU, rig->b);
}

static void gelu_backward(struct rig *rig)
{
    map_of(rig, MAP_GELU_BACKWARD, rig->c);
}

static void dropout(struct rig *rig)
{
    map_of(rig, MAP_DROPOUT, rig->b);
}

static void layer_norm_at(struct rig *rig, size_t width)
{
    rig->ops->layer_norm(rig->queue, &(struct layer_norm){rig->a, rig->a, rig->d, rig->c, rig->b, rig->c, rig->c, 1e-5F,
                                                          rig->count / width, width});
}

static void layer_norm(struct rig *rig)
{
    layer_norm_at(rig, rig->hidden);
}

static void wide_layer_norm(struct rig *rig)
{
    layer_norm_at(rig, 4 * rig->hidden);
}

static void layer_norm_backward(struct rig *rig)
{
    rig->ops->layer_norm_backward(
        rig->queue, &(struct layer_norm_backward){rig->a, rig->b, rig->d, rig->c, 4 * rig->rows, rig->hidden});
}

static void softmax(struct rig *rig)
{
    static const float NONE_HIDDEN[ATTENTION_WIDTH];
    size_t rows = rig->count / ATTENTION_WIDTH;
    rig->ops->upload(rig->queue, rig->c, NONE_HIDDEN, sizeof NONE_HIDDEN);
    rig->ops->softmax(rig->queue, &(struct softmax){rig->a, rig->c, rows, ATTENTION_WIDTH, rows});
}

static void softmax_backward(struct rig *rig)
{
    rig->ops->softmax_backward(
        rig->queue, &(struct softmax_backward){rig->a, rig->b, rig->count / ATTENTION_WIDTH, ATTENTION_WIDTH});
}

static void column_sums(struct rig *rig)
{
    rig->ops->column_sums(rig->queue, &(struct column_sums){rig->a, rig->b, NULL, 4 * rig->rows, rig->hidden});
}

static void square_sum(struct rig *rig)
{
    rig->ops->square_sum(rig->queue, &(struct square_sum){rig->a, rig->b, rig->count});
}

static void adam(struct rig *rig)
{
    rig->ops->update(rig->queue, &(struct update){rig->a, rig->c, rig->d, rig->b, rig->count, 1, 1e-6F, 1});
}

static void accumulate(struct rig *rig)
{
    rig->ops->accumulate(rig->queue, &(struct accumulate){rig->a, rig->b, rig->count, 0.5F});
}

static void delta(struct rig *rig)
{
    rig->ops->delta(rig->queue, &(struct delta){rig->a, rig->b, rig->count, 1, 0.5F});
}

static void pack_halves(struct rig *rig)
{
    rig->ops->pack_halves(rig->queue, &(struct pack_halves){(uint16_t *)(void *)rig->a, rig->b, rig->count});
}

static void upload(struct rig *rig)
{
    rig->ops->upload(rig->queue, rig->b, rig->host, rig->count * sizeof(float));
}

static void download(struct rig *rig)
{
    rig->ops->download(rig->queue, rig->host, rig->b, rig->count * sizeof(float));
}

static void copy_pinned(struct rig *rig, size_t slice_bytes, bool uploads)
{
    size_t bytes = rig->count * sizeof(float), slices = PINNED_BYTES / slice_bytes;
    for (size_t i = 0, done = 0; done < bytes; i++, done += slice_bytes) {
        struct slice slice = {rig->pinned, i % slices * slice_bytes, MIN(slice_bytes, bytes - done)};
        struct payload *payload = payload_of_slice(slice);
        if (uploads)
            device_queue_upload_payload(rig->queue, (uint8_t *)rig->b + done, payload);
        else
            device_queue_download_slice(rig->queue, slice, (uint8_t *)rig->b + done);
        payload_release(payload);
    }
}

static void upload_noise_slices(struct rig *rig)
{
    copy_pinned(rig, NOISE_SLICE_BYTES, true);
}

static void upload_read_slices(struct rig *rig)
{
    copy_pinned(rig, READ_SLICE_BYTES, true);
}

static void download_pinned(struct rig *rig)
{
    copy_pinned(rig, PINNED_BYTES, false);
}

static void print_kernels(struct rig *rig)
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
    for (size_t i = 0; i < COUNT_OF(KERNELS) && !rig->has_failed; i++) {
        refill(rig);
        double seconds = seconds_of(rig, KERNELS[i].work);
        double rate = KERNELS[i].passes * (double)rig->count * sizeof(float) / seconds;
        copy_rate = i == 0 ? rate : copy_rate;
        printf("  %-34s %10.1f %10.1f %11.0f%%\n", KERNELS[i].name, seconds * 1e6, rate / 1e9, 100 * rate / copy_rate);
    }
}

static void multiply(struct rig *rig)
{
    rig->ops->multiply(rig->queue, &rig->product);
}

static size_t positions_of(const struct rig *rig)
{
    return task_positions(&rig->task);
}

static size_t samples_of(const struct rig *rig)
{
    return rig->task.inputs.items[0].shape[0];
}

static void run_with_copies(struct rig *rig)
{
    rig->has_failed =
        !expert_run(rig->expert, rig->queue, rig->direction, &(struct expert_task *){&rig->task}, 1, 0, rig->error);
    tensor_list_clear(&rig->task.outputs);
}

// On the inputs and mask that a forward run has left at the start of the workspace.
static void run_forward_in_place(struct rig *rig)
{
    struct pass pass =
        block_lay_out(&rig->expert->spec, FORWARD, samples_of(rig), positions_of(rig), rig->queue->workspace);
    pass.queue = rig->queue;
    pass.weights = rig->expert->weights;
    class_of(&pass.spec)->run(&pass);
}

static void print_flops(const char *name, const char *what, double flops, double seconds, double best_rate)
{
    char label[64];
    snprintf(label, sizeof label, "%s%s", name, what);
    printf("  %-34s %10.1f %10.1f %11.0f%%", label, seconds * 1e6, flops / seconds / 1e9,
           100 * flops / seconds / best_rate);
}

static void print_pass(struct rig *rig, const char *name, const char *what, timed_fn *work, double best_rate)
{
    double seconds = seconds_of(rig, work);
    print_flops(name, what, expert_cost(&rig->expert->spec, rig->direction, samples_of(rig), positions_of(rig)).flops,
                seconds, best_rate);
    printf(" %12.0f\n", (double)samples_of(rig) / seconds);
}

static void print_expert(struct rig *rig, const char *name, enum expert_kind kind, double best_rate)
{
    struct expert_spec spec = {kind, rig->hidden, .optimizer.kind = OPTIMIZER_ADAM};
    size_t positions = kind == EXPERT_TRANSFORMER ? TRANSFORMER_POSITIONS : 1;
    size_t samples = block_samples(MIN(rig->rows, rig->queue->device->block_rows), positions);
    if (rig->has_failed || (rig->has_failed = !(rig->expert = expert_create(rig->queue, &spec, rig->error))))
        return;
    rig->task.inputs = random_expert_inputs(&spec, samples, (uint32_t)positions, 1);
    rig->task.inputs.count--;
    rig->direction = FORWARD;
    print_pass(rig, name, " forward, with copies", run_with_copies, best_rate);
    print_pass(rig, name, " forward", run_forward_in_place, best_rate);
    rig->task.inputs.count++;
    rig->direction = BACKWARD;
    print_pass(rig, name, " step, with copies", run_with_copies, best_rate);
    tensor_list_clear(&rig->task.inputs);
    expert_destroy(rig->expert);
}

static void print_products(struct rig *rig)
{
    size_t side = (size_t)sqrt((double)rig->count);
    side -= side > 256 ? side % 256 : 0;
    refill(rig);
    rig->product = (struct product){{rig->a, side}, {rig->b, side}, {rig->c, side, true}, side, side, side, {1, 1}, 1};
    double flops = 2 * pow((double)side, 3), seconds = seconds_of(rig, multiply);
    printf("  %-34s %10s %10s %12s %12s\n", "on one queue", "us", "GFLOP/s", "of the first", "samples/s");
    print_flops("a large square product", "", flops, seconds, flops / seconds);
    printf("\n");
    print_expert(rig, "ffn", EXPERT_FFN, flops / seconds);
    print_expert(rig, "transformer", EXPERT_TRANSFORMER, flops / seconds);
}

bool timings_print(struct device *device, size_t rows, size_t hidden, struct error *error)
{
    size_t count = rows * 4 * hidden, bytes = ARRAYS * count * sizeof(float);
    float *all = device_allocate(device, bytes, error);
    if (!all)
        return false;
    struct rig rig = {device_queue_open(device),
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
    memset(rig.pinned->data, 0, PINNED_BYTES);
    if (device->host_pool && !rig.pinned->pool)
        printf("  no memory could be pinned, so all copies are staged\n");
    random_floats(&(struct random){1}, rig.host, count, 1);
    for (size_t i = 0; i < count; i++)
        rig.host[i] = fabsf(rig.host[i]);
    if (device->precision == PRECISION_FP32)
        print_kernels(&rig);
    print_products(&rig);
    device_queue_close(rig.queue);
    device_release(device, all, bytes);
    block_release(rig.pinned);
    free(rig.host);
    return !rig.has_failed;
}
