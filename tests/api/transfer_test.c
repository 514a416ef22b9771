// Tests the library's tensor transfer, in the host's memory and on the emulated GPU.
#include "api/apiary_transfer.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#define LARGE_COUNT 3000001

static apiary_peer *sender, *receiver;
static float values[LARGE_COUNT], fetched[LARGE_COUNT];

static apiary_task *ended(apiary_task *task, apiary_status status)
{
    cr_assert_eq(apiary_wait(task, 100), status, "%s", apiary_message(task));
    return task;
}

static void begin(void)
{
    sender = apiary_peer_start(NULL, NULL);
    receiver = apiary_peer_start(NULL, NULL);
    random_floats(&(struct random){1}, values, LARGE_COUNT, 1);
}

static apiary_task *offer(void *data, int64_t count, const char *device, bool borrows)
{
    apiary_offer_options options = {sizeof options, device, .borrows = borrows, .tag = "weights"};
    return ended(apiary_offer(sender, &(apiary_state_tensor){data, &count, 1, "float32"}, &options), APIARY_DONE);
}

static void fetch(apiary_peer *peer, const apiary_task *offered, void *data, const char *device, const char *transport)
{
    apiary_reference_info info = {sizeof info};
    cr_assert(apiary_reference_describe(apiary_result(offered), &info, NULL) && strcmp(info.tag, "weights") == 0);
    apiary_task *task = apiary_fetch(peer, apiary_result(offered), data, info.byte_count,
                                     &(apiary_fetch_options){sizeof(apiary_fetch_options), device});
    apiary_bytes name = apiary_result(ended(task, APIARY_DONE));
    cr_assert(!transport || span_equal(span_of(name.data, name.size), span_of_text(transport)), "%.*s", (int)name.size,
              (const char *)name.data);
    apiary_release(task);
}

static void expect_values(size_t count)
{
    cr_assert_arr_eq(fetched, values, count * sizeof(float));
    memset(fetched, 0, sizeof fetched);
}

static void withdraw(apiary_task *offered)
{
    apiary_release(ended(apiary_withdraw(sender, apiary_result(offered)), APIARY_DONE));
    apiary_release(offered);
}

Test(library_transfer, each_size_takes_its_way_and_a_stop_ends_what_is_under_way)
{
    const struct {
        int64_t count;
        bool borrows;
        const char *transport;
    } cases[] = {
        {16384, true, "inline"}, {16385, false, "tcp"}, {LARGE_COUNT, false, "shm"}, {LARGE_COUNT, true, "tcp"}};
    begin();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        apiary_task *offered = offer(values, cases[i].count, NULL, cases[i].borrows);
        fetch(receiver, offered, fetched, NULL, cases[i].transport);
        expect_values((size_t)cases[i].count);
        withdraw(offered);
    }
    apiary_task *offered = offer(values, LARGE_COUNT, NULL, true);
    apiary_bytes reference = apiary_result(offered);
    apiary_release(ended(apiary_fetch(receiver, reference, fetched, 4, NULL), APIARY_INVALID));
    apiary_task *tasks[] = {
        apiary_fetch(receiver, reference, fetched, sizeof fetched, NULL), apiary_withdraw(sender, reference),
        apiary_offer(sender, &(apiary_state_tensor){values, (int64_t[]){LARGE_COUNT}, 1, "float32"}, NULL)};
    apiary_peer_stop(sender);
    apiary_peer_stop(receiver);
    for (size_t i = 0; i < COUNT_OF(tasks); i++) {
        cr_assert_neq(apiary_wait(tasks[i], 0), APIARY_PENDING);
        apiary_release(tasks[i]);
    }
    apiary_release(offered);
    expect_no_leaks();
}

static void between_the_host_and_a_gpu(struct device *gpu)
{
    struct error error;
    struct device_queue *queue = device_queue_open(gpu);
    float *source = device_allocate(gpu, sizeof values, &error), *target = device_allocate(gpu, sizeof values, &error);
    begin();
    gpu->ops->upload(queue, source, values, sizeof values);
    cr_assert(gpu->ops->finish(queue, &error));
    for (unsigned variant = 0; variant < 32; variant++) {
        bool from_gpu = variant & 1, to_gpu = variant & 2;
        size_t count = variant & 4 ? 100000 : 5;
        apiary_task *offered = offer(from_gpu ? source : values, (int64_t)count, from_gpu ? "cuda" : NULL, variant & 8);
        gpu->ops->upload(queue, target, fetched, count * sizeof(float));
        cr_assert(gpu->ops->finish(queue, &error));
        fetch(variant & 16 ? sender : receiver, offered, to_gpu ? target : fetched, to_gpu ? "cuda" : NULL, NULL);
        if (to_gpu)
            gpu->ops->download(queue, fetched, target, count * sizeof(float));
        cr_assert(gpu->ops->finish(queue, &error));
        expect_values(count);
        withdraw(offered);
    }
    apiary_task *task = apiary_offer(sender, &(apiary_state_tensor){values, (int64_t[]){4}, 1, "float32"},
                                     &(apiary_offer_options){sizeof(apiary_offer_options), "cuda"});
    expect_contains(apiary_message(ended(task, APIARY_INVALID)), "not in the memory of cuda:0");
    apiary_release(task);
    apiary_peer_stop(sender);
    apiary_peer_stop(receiver);
    device_release(gpu, source, sizeof values);
    device_release(gpu, target, sizeof values);
    device_queue_close(queue);
    device_close(gpu);
    expect_no_leaks();
}

Test(library_transfer, tensors_move_between_the_host_and_an_emulated_gpu)
{
    between_the_host_and_a_gpu(emulated_gpu_open());
}

Test(library_transfer, tensors_move_between_the_host_and_a_gpu)
{
    between_the_host_and_a_gpu(hardware_gpu_open());
}
