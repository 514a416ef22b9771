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

static apiary_averager *averager_with(unsigned peer, float value, apiary_averager_options options)
{
    for (size_t i = 0; i < COUNT; i++)
        values[peer][i] = value;
    options.size = options.size ? options.size : sizeof options;
    options.prefix = "test";
    options.target_group_size = 2;
    apiary_error error;
    apiary_averager *averager = apiary_averager_create(
        peers[peer], &options, &(apiary_tensor){values[peer], (int64_t[]){3, COUNT / 3}, 2}, 1, &error);
    cr_assert(averager, "%s", error.message);
    return averager;
}

static apiary_averager *averager_of(unsigned peer, float value)
{
    return averager_with(peer, value, (apiary_averager_options){0});
}

// Averages 1 with 5 under the same options on both peers, and describes the step.
static apiary_step_info step_with(apiary_averager_options options, apiary_status status, const char *words)
{
    apiary_averager *first = averager_with(0, 1, options), *second = averager_with(1, 5, options);
    apiary_task *step = apiary_step(first, 1, NULL);
    finish(apiary_step(second, 1, NULL), status, words);
    apiary_step_info info = {sizeof info};
    apiary_step_describe(expect_end(step, status, words), &info);
    apiary_release(step);
    apiary_averager_close(first);
    apiary_averager_close(second);
    return info;
}

Test(library, a_step_says_which_guarantee_it_got)
{
    static const apiary_guarantee EXPECTED[] = {[APIARY_ATOMIC_AUTO] = APIARY_GUARANTEE_ATOMIC,
                                                [APIARY_ATOMIC_TRUE] = APIARY_GUARANTEE_SAME_BITS,
                                                [APIARY_ATOMIC_FALSE] = APIARY_GUARANTEE_NONE};
    for (size_t i = 0; i < COUNT_OF(EXPECTED); i++) {
        apiary_averager_options options = {.compression = "float16", .atomic = (apiary_atomic)i};
        apiary_step_info info = step_with(options, APIARY_DONE, "");
        cr_expect(info.guarantee == EXPECTED[i] && info.retries == 0 && !info.must_download, "atomic = %zu", i);
        cr_expect(values[0][0] == 3 && values[1][COUNT - 1] == 3);
    }
}

Test(library, a_running_step_is_described_by_zeros_and_only_as_far_as_the_struct_goes)
{
    apiary_task *step = apiary_step(averager_of(0, 1), 1, NULL);
    apiary_step_info info = {offsetof(apiary_step_info, retries), APIARY_GUARANTEE_ATOMIC, true, 99};
    apiary_step_describe(step, &info);
    cr_expect(info.guarantee == APIARY_GUARANTEE_NONE && !info.must_download && info.retries == 99);
    apiary_release(step);
}

Test(library, averager_options_behind_the_end_of_an_older_struct_are_not_read)
{
    apiary_averager_options options = {offsetof(apiary_averager_options, atomic)};
    memset((char *)&options + options.size, 0xff, sizeof options - options.size);
    cr_expect_eq(step_with(options, APIARY_DONE, "").guarantee, APIARY_GUARANTEE_SAME_BITS);
}

// Only an uncompressed step gives the same bits unasked, so the guarantee shows which codec was chosen.
Test(library, codecs_are_chosen_by_size_and_by_tensor)
{
    const struct {
        apiary_averager_options options;
        bool is_compressed;
    } cases[] = {
        {{.compression = "float16", .compression_threshold = COUNT}, true},
        {{.compression = "float16", .compression_threshold = COUNT + 1}, false},
        {{.small_compression = "float16", .compression_threshold = COUNT + 1}, true},
        {{.tensor_compressions = (const char *[]){"float16"}}, true},
        {{.tensor_compressions = (const char *[]){"none"}}, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_eq(step_with(cases[i].options, APIARY_DONE, "").guarantee,
                     cases[i].is_compressed ? APIARY_GUARANTEE_ATOMIC : APIARY_GUARANTEE_SAME_BITS, "case %zu", i);
}

Test(library, a_peer_can_own_no_parts_or_keep_its_values)
{
    step_with((apiary_averager_options){.owns_no_parts = true}, APIARY_FAILED, "no member can reduce");
    step_with((apiary_averager_options){.keeps_values = true}, APIARY_DONE, "");
    cr_expect(values[0][0] == 1 && values[1][COUNT - 1] == 5);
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
    expect_no_averager((apiary_averager_options){size, "a", .atomic = 3}, good, "atomic");
    expect_no_averager((apiary_averager_options){size, "a", .allreduce_timeout_s = -1}, good, "allreduce_timeout");
    expect_no_averager((apiary_averager_options){size, "a", .bandwidth = 1, .owns_no_parts = true}, good, "no other");
    expect_no_averager((apiary_averager_options){size, "a", .auxiliary = true, .owns_no_parts = true}, good,
                       "auxiliary");
    expect_no_averager((apiary_averager_options){size, "a", .averaging_alpha = 1, .keeps_values = true}, good,
                       "no other");
    expect_no_averager((apiary_averager_options){size, "a", .small_compression = "none"}, good, "threshold");
    const char *codecs[] = {"none", NULL};
    expect_no_averager((apiary_averager_options){size, "a", .tensor_compressions = codecs}, good, "tensor 1");
    expect_no_averager((apiary_averager_options){size, "a", .compression = "none", .tensor_compressions = codecs}, good,
                       "takes the place");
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
