// Tests host profiles, colocated peers and calibration.
#include "base/machine.h"
#include "tests/support/shell.h"

#include <math.h>

TestSuite(profiles, .init = shell_enter, .fini = shell_leave);

#define expect_near(value, expected, share)                                                                            \
    cr_expect_leq(fabs((value) / (expected)-1), share, "%g is not %g", (double)(value), (double)(expected))

static double metric(const char *name, const char *arguments)
{
    return number_at(at(shell_json("sim %s --json", arguments), "metrics"), name);
}

static const char *last_effective_scenario(void)
{
    return text_at(
        shell_json("results query --json 'select effective_scenario as text from runs order by id desc limit 1'"),
        "text");
}

#define ECHOES "--preset nop --num_clients 8 --num_batches_per_client 8 --profile host.toml"
#define ECHOED_BYTES (2 * 8 * 8 * 2048 * 1024 * 4.0)

Test(profiles, colocated_peers_share_their_threads_and_those_the_cores)
{
    // The server's thread handles each byte once, and so does that of the clients.
    write_file("host.toml", "cores = 2\nio_rate = '100 MB/s'");
    expect_near(metric("serve_time_s", ECHOES " --colocated"), ECHOED_BYTES / 100e6, 0.03);
    write_file("host.toml", "cores = 1\nio_rate = '100 MB/s'");
    expect_near(metric("serve_time_s", ECHOES " --colocated"), 2 * ECHOED_BYTES / 100e6, 0.03);
    expect_near(metric("serve_time_s", ECHOES), ECHOED_BYTES / 100e6, 0.03);
    // One thread sends and receives the 1.5 times 4 MB of each of four peers.
    expect_near(metric("mean_allreduce_time_s", "--preset averaging_16peers --num_peers 4 --num_parameters 1e6 "
                                                "--compression none --profile host.toml --colocated"),
                2 * 4 * 6e6 / 100e6, 0.1);
}

Test(profiles, a_server_s_rate_grows_with_its_io_threads_up_to_its_cores_and_handlers)
{
    static const struct {
        const char *flags;
        double threads;
    } CASES[] = {{"--num_handlers 8", 6},
                 {"", 4}, // num_handlers defaults to half the clients
                 {"--num_handlers 8 --io_threads 3", 3},
                 {"--num_handlers 8 --io_threads 8", 6},
                 {"--num_handlers 1", 1},
                 {"--num_handlers 8 --colocated", 3},
                 {"--num_handlers 2 --colocated", 2}};
    write_file("host.toml", "cores = 6\nio_threads = 'auto'\nio_rate = '100 MB/s'");
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_near(metric("serve_time_s", arena_print(&test_arena, ECHOES " %s", CASES[i].flags)),
                    ECHOED_BYTES / 100e6 / CASES[i].threads, 0.03);
}

Test(profiles, messages_stay_on_one_thread_and_take_their_time_from_bulk_data)
{
    // The server has two messages for each call.
    write_file("host.toml", "message_time = '1 ms'");
    const json_t *run = shell_json("sim --preset nop --num_clients 32 --num_batches_per_client 64 --batch_size 1 "
                                   "--hid_dim 4 --profile host.toml --json");
    expect_near(number_at(run, "metrics.serve_time_s"), 32 * 64 * 2e-3, 0.05);
    cr_expect_eq(number_at(run, "metrics.server_io_threads"), 8);
    cr_expect_str_eq(text_at(run, "bottleneck"), "the first I/O thread of peer 0");

    write_file("host.toml", "cores = 4\nio_threads = 4\nio_rate = '100 MB/s'\nmessage_time = '2 ms'");
    run = shell_json("sim " ECHOES " --num_batches_per_client 64 --batch_size 256 --num_clients 32 --json");
    double thread_s = 32 * 64 * 2 * (256 * 4096 / 100e6 + 2e-3);
    expect_near(number_at(run, "metrics.serve_time_s"), thread_s / 4, 0.03);
    cr_expect_str_eq(text_at(run, "bottleneck"), "the I/O threads of peer 0");
    // Here both ends share the four cores.
    expect_near(
        metric("serve_time_s", ECHOES " --num_batches_per_client 64 --batch_size 256 --num_clients 32 --colocated"),
        2 * thread_s / 4, 0.03);
}

Test(profiles, io_threads_follow_the_cores_unless_an_io_rate_stands_alone)
{
    static const struct {
        const char *text, *flags;
        double threads;
    } CASES[] = {
        {"", "", 8},
        {"profile = 'h100'", "", 8},
        {"profile = 'hivemind-t4'", "", 1},
        {"profile.cores = 3", "", 3},
        {"profile.cores = 64", "", 16},
        {"hosts = [{count = 1, cores = 12}]", "", 12},
        {"profile = {cores = 4, io_rate = '1 GB/s'}", "", 1},
        {"profile = {cores = 4, io-rate = '1 GB/s', io_threads = 'auto'}", "", 4},
        {"profile.io_rate = '1 GB/s'", "--io_threads auto", 8},
        {"profile.io_rate = '1 GB/s'\nhosts = [{count = 1, io_threads = 5}]", "", 5},
        {"io_threads = 2\nhosts = [{count = 1, profile = {io_threads = 7}}]", "", 2},
        {"io_threads = 2\nhosts = [{count = 1, io_threads = 7}]", "", 7},
        {"hosts = [{count = 1, io_threads = 7}]", "--io_threads 2", 2},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        write_file("s.toml", arena_print(&test_arena, "workload = 'dht'\nparams.num_peers = 4\n%s", CASES[i].text));
        cr_expect_eq(metric("io_threads", arena_print(&test_arena, "--scenario s.toml %s", CASES[i].flags)),
                     CASES[i].threads, "%s", CASES[i].text);
        write_file("again.toml", last_effective_scenario());
        cr_expect_eq(metric("io_threads", "--scenario again.toml"), CASES[i].threads, "again: %s", CASES[i].text);
    }
}

// `real calibrate` of version 0.1.0 wrote this file, and its `sim` gave these times.
Test(profiles, a_profile_of_the_first_release_keeps_its_one_thread_and_its_results)
{
    static const struct {
        const char *flags;
        double serve_s;
    } CASES[] = {{"", 2.031593}, {"--colocated", 2.031833}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const json_t *run = shell_json("sim --preset nop --num_clients 8 --num_batches_per_client 4 --json %s "
                                       "--profile " SOURCE_DIR "/tests/sim/profile_0.1.0.toml",
                                       CASES[i].flags);
        cr_expect_eq(number_at(run, "metrics.io_threads"), 1);
        cr_expect_float_eq(number_at(run, "metrics.serve_time_s"), CASES[i].serve_s, 1e-3);
    }
}

Test(profiles, colocated_jobs_wait_for_the_cores_that_the_bytes_take)
{
    write_file("host.toml",
               "cores = 2\nio_rate = '100 MB/s'\ncore_speed = '100 GFLOP/s'\nmatrix_memory_rate = 'unlimited'");
    double flops = 64 * 2048 * 16.0 * 1024 * 1024, core_s = flops / 100e9 + 2 * ECHOED_BYTES / 100e6;
    expect_near(metric("serve_time_s", ECHOES " --expert_cls ffn --colocated"), core_s / 2, 0.08);
}

Test(profiles, the_flag_sets_the_profile_of_every_host_and_is_recorded)
{
    write_file("s.toml", "workload = 'throughput'\nparams = {num_clients = 16, backprop = false, hid_dim = 8192}\n"
                         "hosts = [{count = 1, profile = 't4'}]");
    expect_near(metric("gflops", "--scenario s.toml"), 8100, 0.05);
    expect_near(metric("gflops", "--scenario s.toml --profile a100"), 19500, 0.1);
    const json_t *run = shell_json("sim --preset dht_32peers --profile h100 --colocated --json");
    write_file("again.toml", last_effective_scenario());
    cr_expect_str_eq(text_at(shell_json("sim --scenario again.toml --json"), "fingerprint"),
                     text_at(run, "fingerprint"));
    expect_refusal(2, "sim --preset nop --profile v100", "hivemind-t4");
    expect_refusal(2, "sim --scenario s.toml --colocated", "share one machine");
}

Test(profiles, a_slow_codec_and_a_slow_device_link_lengthen_a_step)
{
#define PAIR                                                                                                           \
    "--preset averaging_16peers --num_peers 2 --target_group_size 2 --spawn_dtime 0 --num_parameters 1e8 --profile "   \
    "host.toml"
    // Each peer decodes and encodes its own half of the values, and encodes and decodes the other peer's half.
    write_file("host.toml", "cores = 1\nquantile_8bit_rate = '100 MB/s'");
    expect_near(metric("mean_allreduce_time_s", PAIR " --compression quantile_8bit --atomic false"), 2 * 4e8 / 100e6,
                0.05);
    // An atomic step decodes the other's answers twice: to check them, and to apply them.
    expect_near(metric("mean_allreduce_time_s", PAIR " --compression quantile_8bit"), 2.5 * 4e8 / 100e6, 0.05);
    double quick_s = metric("mean_step_time_s", PAIR);
    write_file("host.toml", "cores = 1\nstaging_rate = '100 MB/s'");
    expect_near(metric("mean_step_time_s", PAIR) - quick_s, 2 * 4e8 / 100e6, 0.02);
}

Test(profiles, very_many_flows_fill_a_link_and_no_more)
{
    expect_near(metric("serve_time_s", "--preset nop --num_clients 400 --batch_size 32 --num_batches_per_client 4 "
                                       "--set network.downlink=1Gbit/s"),
                400 * 4 * 32 * 4096 * 8 / 1e9, 0.02);
}

Test(profiles, calibration_writes_a_profile_that_sim_takes)
{
    expect_refusal(2, "real calibrate --output no/such/host.toml", "cannot write");
    expect_refusal(2, "real calibrate --outptu host.toml", "--output");
    const char *profile =
        shell_output("real calibrate --device cpu --duration 0.5s --output host.toml && cat host.toml");
    static const char *const KEYS[] = {"\nmessage_time = ",       "\nio_rate = ",      "\ncore_speed = ",
                                       "\nquantile_8bit_rate = ", "\nloopback_rtt = ", "by batch size",
                                       "\nsocket_rate = ",        "\nio_threads = "};
    for (size_t i = 0; i < COUNT_OF(KEYS); i++)
        expect_contains(profile, KEYS[i]);
    double threads = metric("io_threads", "--preset dht_32peers --profile host.toml");
    cr_expect(threads >= MIN(machine_cores(), 2) && threads <= machine_cores(), "%g threads", threads);
    cr_assert_neq(metric("join_time_s", "--preset dht_32peers --colocated --profile host.toml"),
                  metric("join_time_s", "--preset dht_32peers --colocated"));
}
