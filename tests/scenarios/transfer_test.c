// Tests the transfer workload, in both worlds and from the command line.
#include "tests/support/emulated_gpu.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <stdlib.h>
#include <unistd.h>

TestSuite(transfer_run, .init = shell_enter, .fini = shell_leave);

#define FEW "--preset transfer --num_transfers 4 --enable_torch_bench"
#define ONE_GIGABYTE "workload = 'transfer'\nparams = {sizes = '1GB', timeout = '5 s', tests = 'latency_test'}\n"

static const char *const TESTS[] = {"throughput_new_send_per_recv", "throughput_same_send_per_recv", "latency_test",
                                    "raw_latency", "raw_throughput"};

static double time_of(const json_t *run, const char *transport_and_label, const char *test)
{
    return number_at(run, arena_print(&test_arena, "metrics.%s-%s", transport_and_label, test));
}

Test(transfer_run, the_simulated_times_follow_from_the_network_at_every_size)
{
    const json_t *run = run_scenario(&SIM_BACKEND, "workload = 'transfer'\nnetwork.rtt = '2 ms'\n"
                                                   "params = {enable_10gb = true, enable_torch_bench = true}");
    cr_assert_str_eq(text_at(run, "status"), "ok");
    expect_contains(text_at(run, "notes"), "shm is left out: the simulator");
    static const struct {
        const char *name;
        double bytes, transfers;
    } SIZES[] = {{"tcp-100MB", 100 * MIB, 50}, {"tcp-1GB", GIB, 10}, {"tcp-10GB", 10 * GIB, 1}};
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        for (size_t test = 0; test < COUNT_OF(TESTS); test++) {
            double wire_s = (strstr(TESTS[test], "latency") ? 1 : SIZES[i].transfers) * SIZES[i].bytes / 1.25e9;
            double time_s = time_of(run, SIZES[i].name, TESTS[test]);
            cr_expect(time_s > wire_s && time_s < 1.15 * wire_s, "%s-%s: %g", SIZES[i].name, TESTS[test], time_s);
        }
    }
    // One round trip if the tensor travels with its offer, and two if it must be fetched.
    cr_assert_float_eq(time_of(run, "tcp-4B", "latency_test"), 2e-3, 0.2e-3);
    cr_assert_float_eq(time_of(run, "tcp-150KB", "latency_test"), 4.2e-3, 0.3e-3);
    cr_assert_float_eq(time_of(run, "tcp-150KB", "raw_latency"), 2.2e-3, 0.3e-3);
    cr_assert_gt(number_at(run, "metrics.verified_bytes"), 12.0 * GIB);
    expect_no_leaks();
}

Test(transfer_run, shadows_take_as_long_as_bytes_in_either_memory)
{
    for (int on_device = 0; on_device < 2; on_device++) {
        double times_s[2];
        for (int shadow = 0; shadow < 2; shadow++) {
            const json_t *run = run_scenario(&SIM_BACKEND,
                                             "workload = 'transfer'\npayload = '%s'\n[params]\nmemory = '%s'\n"
                                             "sizes = '4B, 9MiB'\nnum_transfers = 2\nenable_torch_bench = true",
                                             shadow ? "shadow" : "bytes", on_device ? "device" : "host");
            cr_assert_str_eq(text_at(run, "status"), "ok");
            times_s[shadow] = number_at(run, "metrics.sim_time_s");
        }
        cr_assert_eq(times_s[0], times_s[1]);
    }
    expect_no_leaks();
}

Test(transfer_run, a_peer_that_is_lost_fails_the_other_by_the_deadline)
{
    static const char *const KINDS[] = {"crash", "freeze", "partition", "restart"};
    for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++) {
        for (int peer = 0; peer < 2; peer++) {
            const json_t *run =
                run_scenario(&SIM_BACKEND, ONE_GIGABYTE "faults = [{kind = '%s', at = '3 s', peers = '%d'%s}]",
                             KINDS[kind], peer, kind == 3 ? ", duration = '1 s'" : "");
            cr_assert_str_eq(text_at(run, "status"), "failed", "%s of %d", KINDS[kind], peer);
            expect_contains(text_at(run, "error"), kind == 2 ? "failed to"
                                                   : peer    ? "the receiver failed"
                                                             : "the sender failed");
            cr_expect_leq(number_at(run, "metrics.sim_time_s"), 8.1, "%s of %d", KINDS[kind], peer);
        }
    }
    expect_no_leaks();
}

Test(transfer_run, real_writes_the_table_the_metrics_and_the_file_of_the_original)
{
    struct shell_result result =
        shell("CUDA_VISIBLE_DEVICES= TEST_OUTPUT_JSON=out.json real " FEW " --sizes 4B,150kb,'3 MiB' --security none "
              "--transports auto,shm_handover");
    cr_assert_eq(result.status, 0, "%s", result.errors);
    expect_contains(result.errors, "nccl is left out: it needs a GPU");
    write_file("table", result.output);
    cr_assert_str_eq(shell_output("grep -c 'GB/s$' table; grep -c 'shm_handover.*hand-over$' table"), "30\n15\n");
    const json_t *run = shell_json("results show --json"), *entries = at(shell_json("cat out.json"), "perf_metrics");
    cr_assert_eq(json_array_size(entries), 3 * 3 * COUNT_OF(TESTS));
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        cr_assert_str_eq(text_at(entry, "perf_metric_type"), "LATENCY");
        cr_assert_eq(number_at(entry, "perf_metric_value"),
                     number_at(at(run, "metrics"), text_at(entry, "perf_metric_name")));
    }
    cr_assert(time_of(run, "shm-150KB", TESTS[0]) > 0 && time_of(run, "tcp-3MiB", TESTS[4]) > 0);
}

Test(transfer_run, memory_stays_bounded_however_many_transfers_are_issued)
{
    // 800 MiB are issued at once, and each peer holds two tensors.
    const json_t *run = shell_json("real --preset transfer --sizes 4MiB --num_transfers 200 --security none --json "
                                   "--transports tcp --tests throughput_new_send_per_recv");
    const json_t *least = shell_json("real --preset transfer --sizes 4B --transports tcp --json");
    cr_assert_lt(number_at(run, "metrics.peak_rss_bytes") - number_at(least, "metrics.peak_rss_bytes"), 100.0 * MIB);
}

Test(transfer_run, tensors_on_a_device_go_through_the_host_in_pieces)
{
    const json_t *run = shell_json("real " FEW " --sizes 4B,9MiB --transports tcp --memory device --device cpu --json");
    cr_assert(number_at(run, "metrics.device_memory_bytes") >= 18.0 * MIB && time_of(run, "tcp-9MiB", TESTS[2]) > 0);
}

#define ON_GPUS "real --preset transfer --memory device --num_transfers 2 --json "

static void expect_both_ways_on_one_gpu(const char *flags)
{
    const json_t *run = shell_json(ON_GPUS "--tests %s %s", TESTS[1], flags);
    cr_assert(time_of(run, "tcp-4B", TESTS[1]) > 0 && time_of(run, "cuda_ipc-4B", TESTS[1]) > 0);
    expect_contains(text_at(run, "notes"), "nccl is left out: it needs a GPU for each peer");
}

Test(transfer_run, between_emulated_gpus)
{
    emulated_gpu_install();
    expect_refusal(2, "real --preset transfer --sizes 4B --transports nccl", "a GPU for each peer");
    expect_refusal(1, "APIARY_EMULATION=memory_bytes=150e6 real --preset transfer --sizes 40MiB --transports cuda_ipc",
                   "no room");
    setenv(EMULATION_VARIABLE, "gpus=2", 1);
    expect_both_ways_on_one_gpu("--sizes 4B --device cuda:1");
    const json_t *run = shell_json(ON_GPUS "--sizes 4B,4097KiB --tests %s,%s", TESTS[0], TESTS[4]);
    static const char *const WAYS[] = {"tcp-4097KiB", "cuda_ipc-4B", "cuda_ipc-4097KiB", "nccl-4B", "nccl-4097KiB"};
    for (size_t i = 0; i < COUNT_OF(WAYS); i++)
        cr_assert(time_of(run, WAYS[i], TESTS[0]) > 0 && time_of(run, WAYS[i], TESTS[4]) > 0);
}

Test(transfer_run, on_a_gpu)
{
    device_close(hardware_gpu_open());
    expect_both_ways_on_one_gpu("--sizes 4B,1MB,100MB --enable_torch_bench --device cuda:0");
}

Test(transfer_run, lists_are_read_as_people_write_them)
{
    static const char *const SPELLINGS[] = {"['4B', '1MB', '2 MiB']", "' 4b , 1mb,2MiB,'", "[4, '1 MB', '2MiB', '4B']"};
    for (size_t i = 0; i < COUNT_OF(SPELLINGS); i++) {
        const json_t *run =
            run_scenario(&SIM_BACKEND,
                         "workload = 'transfer'\n[params]\nsizes = %s\ntransports = ['TCP']\ntests = ['torch_latency']",
                         SPELLINGS[i]);
        cr_assert_eq(number_at(run, "metrics.transfer_time_s"), time_of(run, "tcp-4B", "raw_latency") +
                                                                    time_of(run, "tcp-1MB", "raw_latency") +
                                                                    time_of(run, "tcp-2MiB", "raw_latency"));
    }
}

Test(transfer_run, what_cannot_run_is_refused_before_it_starts)
{
    static const char *const CASES[][2] = {
        {"real --preset transfer --sizes 4B,900GiB", "1.76 TiB of memory"},
        {"real --preset transfer --sizes 2MB", "write KiB, MiB or GiB"},
        {"real --preset transfer --sizes 0", "from 1 B"},
        {"real --preset transfer --sizes ,", "empty"},
        {"real --preset transfer --transports tpc", "did you mean \"tcp\""},
        {"real --preset transfer --tests latency", "latency_test"},
        {"real --preset transfer --sizes 4B --transports nccl --device cpu", "nccl cannot run here: it needs a GPU"},
        {"real --preset transfer --sizes 4B --transports cuda_ipc --device cpu", "cuda_ipc cannot run here"},
        {"sim --preset transfer --enable_nixl", "ucx cannot run here"},
        {"TEST_OUTPUT_JSON=no/folder.json sim --preset transfer", "no/folder.json"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_refusal(2, CASES[i][0], CASES[i][1]);
    cr_assert_neq(access("results.db", F_OK), 0);
}
