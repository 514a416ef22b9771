// Tests libapiary through its public header.
#include "api/apiary.h"
#include "base/machine.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

#define COUNT 300000
#define BYTES(text) ((apiary_bytes){text, sizeof(text) - 1})

static apiary_peer *peers[2];
static float values[2][COUNT];

static apiary_task *expect_end(apiary_task *task, apiary_status status, const char *words)
{
    cr_assert_eq(apiary_wait(task, 100), status, "%s", apiary_message(task));
    expect_contains(apiary_message(task), words);
    return task;
}

static void finish(apiary_task *task, apiary_status status, const char *words)
{
    apiary_release(expect_end(task, status, words));
}

static apiary_peer_info info_of(apiary_peer *peer)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(peer, &info);
    return info;
}

static void start_two(void)
{
    peers[0] = apiary_peer_start(NULL, NULL);
    peers[1] =
        apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), info_of(peers[0]).addresses}, NULL);
    finish(apiary_get(peers[1], "key", false), APIARY_INVALID, "has not joined");
    finish(apiary_join(peers[1]), APIARY_DONE, "");
}

static void stop_two(void)
{
    apiary_peer_stop(peers[0]);
    apiary_peer_stop(peers[1]);
    expect_no_leaks();
}

TestSuite(library, .init = start_two, .fini = stop_two);

static apiary_averager *averager_of(unsigned peer, float value)
{
    for (size_t i = 0; i < COUNT; i++)
        values[peer][i] = value;
    apiary_averager_options options = {sizeof options, "test", 2};
    apiary_error error;
    apiary_averager *averager = apiary_averager_create(
        peers[peer], &options, &(apiary_tensor){values[peer], (int64_t[]){3, COUNT / 3}, 2}, 1, &error);
    cr_assert(averager, "%s", error.message);
    return averager;
}

Test(library, io_threads_are_set_checked_and_automatic_for_older_programs)
{
    apiary_error error;
    apiary_peer_options options = {sizeof options, .io_threads = 37};
    apiary_peer *peer = apiary_peer_start(&options, &error);
    cr_expect_eq(info_of(peer).io_threads, 37);
    apiary_peer_stop(peer);

    // An older program's structs end before the field, and what lies behind them must be neither read nor written.
    options.size = offsetof(apiary_peer_options, io_threads);
    peer = apiary_peer_start(&options, &error);
    cr_expect_eq(info_of(peer).io_threads, MIN(machine_cores(), 16));
    apiary_peer_info info = {offsetof(apiary_peer_info, io_threads), .io_threads = 99};
    apiary_peer_describe(peer, &info);
    cr_expect_eq(info.io_threads, 99);
    apiary_peer_stop(peer);

    options = (apiary_peer_options){sizeof options, .io_threads = ((size_t)1 << 32) + 1};
    cr_assert_null(apiary_peer_start(&options, &error));
    expect_contains(error.message, "io_threads must be auto or from 1 to 256, and is 4294967297");
}

Test(library, what_one_peer_stores_the_other_gets)
{
    double later_s = (double)time(NULL) + 100;
    finish(apiary_store(peers[0], "key", BYTES("\x01"), BYTES("a"), later_s), APIARY_DONE, "");
    finish(apiary_store(peers[1], "key", BYTES("\x02"), BYTES("b"), later_s + 1), APIARY_DONE, "");
    finish(apiary_store(peers[1], "key", BYTES("\x02"), BYTES("c"), later_s), APIARY_FAILED, "no earlier");
    finish(apiary_store(peers[1], "key", BYTES("\xc1"), BYTES("c"), later_s), APIARY_INVALID, "msgpack");
    apiary_task *found = expect_end(apiary_get(peers[1], "key", true), APIARY_DONE, "");
    const apiary_entry *second = apiary_entry_at(found, 1);
    cr_assert(second && !apiary_entry_at(found, 2) && second->expiration_s == later_s + 1);
    cr_assert(second->value.size == 1 && *(const char *)second->value.data == 'b');
    apiary_release(found);
    found = expect_end(apiary_get(peers[0], "nothing", true), APIARY_DONE, "");
    cr_assert_null(apiary_entry_at(found, 0));
    apiary_release(found);
}

Test(library, a_step_runs_in_the_background_and_averages_in_place_by_weight)
{
    apiary_averager *first = averager_of(0, 1), *second = averager_of(1, 5);
    apiary_task *step = apiary_step(first, 3, &(apiary_step_options){sizeof(apiary_step_options), BYTES("\x07")});
    cr_assert_eq(apiary_wait(step, 0.01), APIARY_PENDING);
    finish(apiary_step(first, 1, NULL), APIARY_INVALID, "busy");
    apiary_task *other = expect_end(apiary_step(second, 1, NULL), APIARY_DONE, "");
    finish(step, APIARY_DONE, "");
    cr_assert(values[0][0] == 2 && values[1][COUNT - 1] == 2 && apiary_round(first) == 1);
    const apiary_member *member =
        apiary_member_at(other, strcmp(apiary_member_at(other, 0)->id, info_of(peers[0]).id) != 0);
    cr_assert(*(const char *)member->gather.data == 7 && !member->loss && !apiary_member_at(other, 2));
    apiary_release(other);
}

Test(library, a_step_succeeds_where_no_more_threads_can_start)
{
    pthread_attr_t usual, impossible;
    pthread_getattr_default_np(&usual);
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, (size_t)1 << 60);
    cr_assert_eq(pthread_setattr_default_np(&impossible), 0);
    apiary_error error;
    cr_assert_null(apiary_peer_start(NULL, &error));
    expect_contains(error.message, "cannot start a thread");
    apiary_task *step = apiary_step(averager_of(0, 1), 1, NULL);
    finish(apiary_step(averager_of(1, 5), 1, NULL), APIARY_DONE, "");
    finish(step, APIARY_DONE, "");
    cr_expect(values[0][0] == 3 && values[1][COUNT - 1] == 3);
    pthread_setattr_default_np(&usual);
    pthread_attr_destroy(&usual);
    pthread_attr_destroy(&impossible);
}

Test(library, a_download_waits_for_the_lock)
{
    apiary_averager *donor = averager_of(0, 1), *taker = averager_of(1, 0);
    finish(apiary_lock(donor), APIARY_DONE, "");
    finish(apiary_step(donor, 1, NULL), APIARY_INVALID, "locked");
    apiary_task *download;
    // until the donor has declared itself in the DHT
    while (apiary_wait(download = apiary_download(taker), 0.3) == APIARY_FAILED)
        apiary_release(download);
    cr_assert_eq(apiary_wait(download, 0), APIARY_PENDING);
    values[0][7] = 9;
    apiary_unlock(donor);
    finish(download, APIARY_DONE, "");
    cr_assert(values[1][0] == 1 && values[1][7] == 9);
}

Test(library, cancelling_closing_and_stopping_each_end_a_step)
{
    apiary_averager *averager = averager_of(0, 1);
    apiary_task *step = apiary_step(averager, 1, NULL);
    apiary_cancel(averager);
    finish(step, APIARY_FAILED, "cancelled");
    step = apiary_step(averager, 1, NULL);
    apiary_averager_close(averager);
    cr_assert_eq(apiary_wait(step, 0), APIARY_FAILED);
    apiary_release(step);
    finish(apiary_download(averager_of(1, 1)), APIARY_FAILED, "");
    step = apiary_step(averager_of(0, 1), 1, NULL); // the prefix is free again
    apiary_peer_stop(peers[0]);
    peers[0] = NULL;
    finish(step, APIARY_FAILED, "");
}

static void expect_no_averager(apiary_averager_options options, apiary_tensor second, const char *words)
{
    apiary_error error;
    const apiary_tensor tensors[] = {{values[1], (int64_t[]){10}, 1}, second};
    cr_assert_null(apiary_averager_create(peers[0], &options, tensors, 2, &error));
    expect_contains(error.message, words);
}

Test(library, wrong_arguments_are_named)
{
    const size_t size = sizeof(apiary_averager_options);
    apiary_tensor good = {values[1] + 10};
    finish(apiary_step(averager_of(0, 1), -1, NULL), APIARY_INVALID, "weight");
    expect_no_averager((apiary_averager_options){0, "a"}, good, "their own size");
    expect_no_averager((apiary_averager_options){size}, good, "prefix");
    expect_no_averager((apiary_averager_options){size, "test"}, good, "already");
    expect_no_averager((apiary_averager_options){size, "a", 2, 3}, good, "min_group_size");
    expect_no_averager((apiary_averager_options){size, "a", .compression = "float17"}, good, "float16");
    expect_no_averager((apiary_averager_options){size, "a"}, (apiary_tensor){values[1] + 9}, "share memory");
    expect_no_averager((apiary_averager_options){size, "a"}, (apiary_tensor){NULL}, "tensor 1");
    apiary_error error;
    cr_assert_null(
        apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), .host_maddrs = "/ip4/x"}, &error));
    expect_contains(error.message, "host_maddrs");
}

static void average_on(struct device *gpu)
{
    struct error error;
    struct device_queue *queue = device_queue_open(gpu);
    float *on_gpu = device_allocate(gpu, sizeof values[0], &error);
    apiary_averager *on_host = averager_of(1, 5);
    for (size_t i = 0; i < COUNT; i++)
        values[0][i] = (float)i;
    gpu->ops->upload(queue, on_gpu, values[0], sizeof values[0]);
    cr_assert(gpu->ops->finish(queue, &error), "%s", error.message);
    apiary_averager_options options = {sizeof options, "test", 2, .device = "cuda"};
    expect_no_averager(options, (apiary_tensor){on_gpu}, "tensor 0 is not in the memory of cuda:0");
    apiary_averager *averager =
        apiary_averager_create(peers[0], &options, &(apiary_tensor){on_gpu, (int64_t[]){3, COUNT / 3}, 2}, 1, NULL);
    options.device = "cuda:1";
    expect_no_averager(options, (apiary_tensor){on_gpu}, "uses cuda:0 already");
    apiary_task *step = apiary_step(averager, 1, NULL);
    finish(apiary_step(on_host, 1, NULL), APIARY_DONE, "");
    finish(step, APIARY_DONE, "");
    values[1][0] = -1;
    finish(apiary_download(averager), APIARY_DONE, "");
    apiary_averager_close(averager);
    gpu->ops->download(queue, values[0], on_gpu, sizeof values[0]);
    cr_assert(gpu->ops->finish(queue, &error), "%s", error.message);
    cr_assert(values[0][0] == -1 && values[0][COUNT - 1] == (COUNT - 1 + 5) / 2.0F);
    for (size_t i = 0; i < COUNT; i++)
        if (values[0][i] != values[1][i])
            cr_assert_fail("value %zu differs", i);
    device_release(gpu, on_gpu, sizeof values[0]);
    device_queue_close(queue);
    device_close(gpu);
}

Test(library, tensors_on_an_emulated_gpu_are_averaged_and_downloaded_in_place)
{
    average_on(emulated_gpu_open());
}

Test(library, tensors_on_a_gpu_are_averaged_and_downloaded_in_place)
{
    average_on(hardware_gpu_open());
}

Test(library, options_of_an_older_or_a_newer_program_are_read)
{
    struct {
        apiary_peer_options known;
        double later;
    } newer = {{sizeof newer}};
    apiary_peer_options older = {offsetof(apiary_peer_options, host_maddrs), .host_maddrs = "never read"};
    apiary_peer *started[] = {apiary_peer_start(&newer.known, NULL), apiary_peer_start(&older, NULL)};
    cr_assert(started[0] && started[1]);
    apiary_peer_stop(started[0]);
    apiary_peer_stop(started[1]);
    apiary_error error;
    newer.later = 1;
    cr_assert_null(apiary_peer_start(&newer.known, &error));
    expect_contains(error.message, "does not know");
}

Test(library, signal_handlers_are_left_alone)
{
    const int numbers[] = {SIGINT, SIGTERM, SIGPIPE, SIGCHLD};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        signal(numbers[i], SIG_DFL);
    apiary_peer *peer = apiary_peer_start(NULL, NULL);
    finish(apiary_join(peer), APIARY_DONE, "");
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        cr_expect_eq(signal(numbers[i], SIG_DFL), SIG_DFL);
    apiary_peer_stop(peer);
}
