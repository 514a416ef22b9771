// Tests the library's outer optimizer and its typed tensors, on the host and on a GPU.
#include "api/apiary.h"
#include "compute/half.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#define ROWS 70
#define COLUMNS 300
#define COUNT (ROWS * COLUMNS)

// Peer 0 keeps its model on the device, and peer 1 on the host. Both have a transposed matrix of bfloat16.
static struct device_queue *queue;
static apiary_peer *peers[2];
static uint16_t on_host[2][COUNT];
static void *models[2];

static void finish(apiary_task *task)
{
    cr_assert_eq(apiary_wait(task, 100), APIARY_DONE, "%s", apiary_message(task));
    apiary_release(task);
}

static void open_peers(struct device *gpu)
{
    struct error error;
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(peers[0] = apiary_peer_start(NULL, NULL), &info);
    peers[1] = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), info.addresses}, NULL);
    finish(apiary_join(peers[1]));
    queue = device_queue_open(gpu);
    models[0] = device_allocate(gpu, sizeof on_host[0], &error);
    models[1] = on_host[1];
}

static void close_peers(void)
{
    struct device *gpu = queue->device;
    apiary_peer_stop(peers[0]);
    apiary_peer_stop(peers[1]);
    device_release(gpu, models[0], sizeof on_host[0]);
    device_queue_close(queue);
    device_close(gpu);
    expect_no_leaks();
}

static apiary_typed_tensor tensor_of(unsigned peer)
{
    static const int64_t SHAPE[] = {ROWS, COLUMNS}, STRIDES[] = {1, ROWS};
    return (apiary_typed_tensor){models[peer], SHAPE, 2, "bfloat16", STRIDES};
}

static void set_models(uint64_t first_seed, uint64_t second_seed)
{
    struct error error;
    float values[COUNT];
    for (unsigned peer = 0; peer < 2; peer++) {
        random_floats(&(struct random){peer ? second_seed : first_seed}, values, COUNT, 1);
        bfloats_from_floats((uint8_t *)on_host[peer], values, COUNT);
    }
    queue->device->ops->upload(queue, models[0], on_host[0], sizeof on_host[0]);
    cr_assert(queue->device->ops->finish(queue, &error), "%s", error.message);
}

// Returns how many values have changed since set_models.
static size_t expect_equal_models(void)
{
    struct error error;
    uint16_t values[COUNT];
    queue->device->ops->download(queue, values, models[0], sizeof values);
    cr_assert(queue->device->ops->finish(queue, &error), "%s", error.message);
    cr_expect(memcmp(values, on_host[1], sizeof values) == 0);
    size_t changed = 0;
    for (size_t i = 0; i < COUNT; i++)
        changed += values[i] != on_host[0][i];
    return changed;
}

static void train_with(const char *compression, uint64_t delay_steps)
{
    apiary_diloco *dilocos[2];
    apiary_error error;
    set_models(1, 1);
    for (unsigned peer = 0; peer < 2; peer++) {
        apiary_diloco_options options = {sizeof options,
                                         compression,
                                         1,
                                         .delay_steps = delay_steps,
                                         .compression = compression,
                                         .target_group_size = 2,
                                         .device = peer ? "cpu" : "cuda"};
        dilocos[peer] = apiary_diloco_create(peers[peer], &options, &(apiary_model_tensor){tensor_of(peer)}, 1, &error);
        cr_assert(dilocos[peer], "%s", error.message);
        finish(apiary_diloco_start(dilocos[peer]));
    }
    for (unsigned round = 0; round < 2; round++) {
        set_models(2 + round, 20 + round);
        apiary_task *tasks[] = {apiary_diloco_step(dilocos[0]), apiary_diloco_step(dilocos[1])};
        for (unsigned peer = 0; peer < 2; peer++)
            finish(tasks[peer]);
        for (unsigned peer = 0; peer < 2; peer++)
            finish(apiary_diloco_finish_sync(dilocos[peer]));
    }
    cr_expect_gt(expect_equal_models(), COUNT / 2);
    static float weights[2][COUNT], errors[2][COUNT];
    for (unsigned peer = 0; peer < 2; peer++) {
        apiary_diloco_info info = {sizeof info};
        apiary_task *task =
            apiary_diloco_save(dilocos[peer], &(apiary_diloco_arrays){weights[peer], NULL, errors[peer]});
        apiary_wait(task, 100);
        apiary_diloco_describe(task, &info);
        finish(task);
        cr_expect(info.progress.revision == 2 && info.value_count == COUNT, "%s", compression);
        cr_expect_eq(errors[peer][COUNT - 1] != 0 || errors[peer][0] != 0, strcmp(compression, "none") != 0);
    }
    cr_expect(span_equal(span_of(weights[0], sizeof *weights), span_of(weights[1], sizeof *weights)), "%s",
              compression);
    apiary_diloco_close(dilocos[0]); // the other is left to its peer's stop
}

static void average_typed(void)
{
    apiary_averager *averagers[2];
    apiary_task *steps[2];
    set_models(1, 2);
    for (unsigned peer = 0; peer < 2; peer++) {
        apiary_averager_options options = {sizeof options, "typed", 2, .part_size_bytes = 9000,
                                           .device = peer ? "cpu" : "cuda"};
        apiary_typed_tensor tensor = tensor_of(peer);
        averagers[peer] = apiary_averager_create_typed(peers[peer], &options, &tensor, 1, NULL);
        steps[peer] = apiary_step(averagers[peer], 1, NULL);
    }
    finish(steps[0]);
    finish(steps[1]);
    cr_expect_gt(expect_equal_models(), COUNT / 2);
    set_models(3, 4);
    finish(apiary_download(averagers[0]));
    cr_expect_gt(expect_equal_models(), COUNT / 2);
}

static void check_on(struct device *gpu)
{
    open_peers(gpu);
    train_with("none", 0);
    train_with("sparse", 0);
    train_with("blockwise_8bit", 1);
    average_typed();
    close_peers();
}

Test(diloco, an_emulated_gpu_and_the_host_come_to_the_same_bits)
{
    check_on(emulated_gpu_open());
}

Test(diloco, a_gpu_and_the_host_come_to_the_same_bits)
{
    check_on(hardware_gpu_open());
}

Test(diloco, a_waiting_sync_ends_when_it_is_cancelled_or_closed_or_its_peer_stops)
{
    static const char *const ENDS[] = {"cancelled", "closed", "shutting down"};
    for (size_t end = 0; end < COUNT_OF(ENDS); end++) {
        apiary_peer *peer = apiary_peer_start(NULL, NULL);
        models[1] = on_host[1];
        apiary_diloco *diloco = apiary_diloco_create(
            peer, &(apiary_diloco_options){sizeof(apiary_diloco_options), "run", 1, .compression = "float16"},
            &(apiary_model_tensor){tensor_of(1)}, 1, NULL);
        finish(apiary_diloco_start(diloco));
        apiary_task *task = apiary_diloco_step(diloco);
        cr_expect_eq(apiary_wait(task, 0.05), APIARY_PENDING);
        while (end == 0 && apiary_wait(task, 0.01) == APIARY_PENDING)
            apiary_diloco_cancel(diloco);
        if (end == 1)
            apiary_diloco_close(diloco);
        apiary_peer_stop(peer);
        cr_expect_eq(apiary_wait(task, 0), end == 0 ? APIARY_DONE : APIARY_FAILED);
        expect_contains(apiary_message(task), ENDS[end]);
        apiary_release(task);
    }
    expect_no_leaks();
}
