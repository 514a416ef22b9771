// Tests whole runs inside the test process.
#include "base/text.h"
#include "scenarios/loader/presets.h"
#include "scenarios/workloads/reply_check.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

TestSuite(run, .fini = expect_no_leaks);

#define SMALL_THROUGHPUT                                                                                               \
    "workload = 'throughput'\nparams = {backprop = false, num_clients = 4, num_experts = 2, hid_dim = 16, batch_size " \
    "= 512, num_batches_per_client = %d}\n"

static const char *text_of(const json_t *outcome, const char *key)
{
    return arena_print(&test_arena, "%s", text_at(outcome, key));
}

IN_BOTH_WORLDS(run, every_store_and_get_of_32_peers_succeeds)
{
    const json_t *run = run_scenario(backend, "workload = 'dht'");
    cr_assert_str_eq(text_at(run, "status"), "ok");
    cr_assert(number_at(run, "metrics.stores") == 768 && number_at(run, "metrics.store_success_rate") == 1);
    cr_assert(number_at(run, "metrics.gets") == 256 && number_at(run, "metrics.get_success_rate") == 1);
    expect_no_leaks();
}

IN_BOTH_WORLDS(run, crashed_peers_stay_down_and_restarted_ones_come_back)
{
    const json_t *run = run_scenario(backend, "workload = 'dht'\nparams = {num_peers = 20, wait_before_read = '1 s'}\n"
                                              "faults = [{kind = 'crash', phase = 'wait', peers = '3-4'}, {kind = "
                                              "'restart', phase = 'wait', peers = '7, 9', duration = '10 ms'}]");
    cr_assert(number_at(run, "metrics.peers_struck") == 4 && number_at(run, "metrics.node_survival_rate") == 0.9);
    cr_assert(number_at(run, "metrics.get_success_rate") == 1 && number_at(run, "metrics.failures_unreachable") > 0);
    expect_no_leaks();
}

Test(run, real_says_what_it_did_not_apply)
{
    const json_t *run = run_scenario(
        &REAL_BACKEND,
        "workload = 'dht'\nparams.num_peers = 4\nnetwork.rtt = '1 s'\nfaults = [{kind = 'freeze', count = 1}]");
    expect_contains(text_at(run, "notes"), "[network], the freeze at test.toml:4");
    cr_assert_eq(number_at(run, "metrics.node_survival_rate"), 1);
}

Test(run, two_runs_in_one_process_have_one_fingerprint_and_another_seed_has_another)
{
    struct buffer file = {0};
    struct error error;
    cr_assert(buffer_read_file(&file, SOURCE_DIR "/tests/scenarios/every_model.toml", MIB, &error));
    const char *scenarios[] = {buffer_text(&file),
                               "workload = 'dht'\nnetwork.jitter = '1 ms'\nparams.join_concurrency = 8"};
    for (size_t i = 0; i < COUNT_OF(scenarios); i++) {
        const char *first = text_of(run_scenario(&SIM_BACKEND, "%s", scenarios[i]), "fingerprint");
        cr_assert_str_neq(text_of(run_scenario(&SIM_BACKEND, "seed = 2\n%s", scenarios[i]), "fingerprint"), first);
        const json_t *again = run_scenario(&SIM_BACKEND, "%s", scenarios[i]);
        cr_assert_str_eq(text_at(again, "status"), "ok");
        cr_assert_str_eq(text_at(again, "fingerprint"), first);
    }
    buffer_free(&file);
}

Test(run, shadows_give_the_timing_of_real_bytes)
{
    double times_s[2];
    for (int i = 0; i < 2; i++) {
        const json_t *run = run_scenario(&SIM_BACKEND, SMALL_THROUGHPUT "payload = '%s'", 4, i ? "shadow" : "bytes");
        cr_assert_str_eq(text_at(run, "payload"), i ? "shadow" : "bytes");
        cr_assert(number_at(run, "metrics.samples") == 4 * 4 * 512 && number_at(run, "metrics.checked_replies") == 16);
        times_s[i] = number_at(run, "metrics.sim_time_s");
    }
    cr_assert_eq(times_s[0], times_s[1]);
}

Test(run, thousands_of_peers_move_gigabytes_as_shadows)
{
    const json_t *run = run_scenario(
        &SIM_BACKEND,
        "workload = 'throughput'\nparams = {backprop = false, num_clients = 2000, num_batches_per_client = 1}");
    cr_assert(strcmp(text_at(run, "status"), "ok") == 0 && strcmp(text_at(run, "payload"), "shadow") == 0);
    cr_assert(number_at(run, "metrics.bytes_sent") > 30e9 && number_at(run, "metrics.peak_rss_bytes") < 1e9);
}

Test(run, the_check_of_replies_can_fail)
{
    struct reply_check check;
    struct error error;
    uint8_t *bytes;
    struct tensor input = tensor_matrix(1, 16, payload_allocate(16 * sizeof(float), &bytes)), shorter = input;
    random_floats(&(struct random){1}, (float *)(void *)bytes, 16, 1);
    shorter.shape[1]--;
    reply_check_init(&check, &(struct expert_spec){EXPERT_FFN, 16}, PRECISION_FP32, 1);
    struct tensor_list inputs = {{input}, 1};
    cr_assert_not(reply_has_form(0, &inputs, &(struct tensor_list){{shorter}, 1}, FORWARD, &error));
    cr_assert(reply_has_form(0, &inputs, &inputs, FORWARD, &error));
    reply_check_offer(&check, 0, &inputs, &input);
    cr_assert_not(reply_check_verify(&check, &error));
    expect_contains(error.message, "where the reference gives");
    reply_check_free(&check);
    payload_release(input.data);
}

Test(run, the_bottleneck_is_named)
{
    static const char *const CASES[][2] = {
        {"hosts = [{count = 1, downlink = '1 Mbit/s'}]", "the downlink of peer 0"},
        {"hosts = [{count = 2}, {count = 1, uplink = '1 Mbit/s'}]", "the uplink of peer 2"},
        {"hosts = [{count = 1, region = 'a'}, {count = 4, region = 'b'}]\nlinks = [{between = ['a', 'b'], bandwidth = "
         "'1 Mbit/s'}]",
         "the link between a and b"},
        {"network.tcp_window = '1024 B'", "the TCP window from peer"},
        {"hosts = [{count = 1, profile = {io_rate = '1 MB/s'}}]", "the I/O thread of peer 0"},
        {"profile = {devices = 1, device_speed = '10 MFLOP/s'}", "device"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const json_t *run = run_scenario(&SIM_BACKEND, SMALL_THROUGHPUT "%s", 8, CASES[i][0]);
        expect_contains(text_at(run, "bottleneck"), CASES[i][1]);
        cr_expect_gt(number_at(run, "metrics.bottleneck_share"), 0.45, "%s", CASES[i][1]);
    }
}

Test(run, a_stalled_run_ends_and_says_who_waits_for_whom)
{
    const json_t *run =
        run_scenario(&SIM_BACKEND, SMALL_THROUGHPUT "faults = [{kind = 'partition', peers = '2', at = '5 ms'}]", 20);
    cr_assert_str_eq(text_at(run, "status"), "failed");
    expect_contains(text_at(run, "error"), "stalled");
    expect_contains(text_at(run, "error"), "peer 2 waits for peer 0");
    expect_contains(text_at(run, "error"), "rpc_forward");
}

Test(run, clients_go_on_after_the_server_has_restarted)
{
    const json_t *run =
        run_scenario(&SIM_BACKEND, SMALL_THROUGHPUT "faults = [{kind = 'restart', peers = '0', at = '5 ms'}]", 20);
    cr_assert_str_eq(text_at(run, "status"), "ok");
    double failed = number_at(run, "metrics.failed_requests");
    cr_assert(failed >= 1 && failed <= 4 && number_at(run, "metrics.samples") == (80 - failed) * 512);
    run = run_scenario(&SIM_BACKEND, SMALL_THROUGHPUT "faults = [{kind = 'crash', peers = '0', at = '5 ms'}]", 20);
    expect_contains(text_at(run, "error"), "server");
}

Test(run, churn_follows_its_rate_or_its_trace)
{
    const json_t *run =
        run_scenario(&SIM_BACKEND, "workload = 'dht'\nparams = {num_peers = 202, wait_before_read = '100 s'}\n"
                                   "faults = [{kind = 'churn', phase = 'wait', rate = 0.8, downtime = 'never'}]");
    cr_assert_float_eq(number_at(run, "metrics.node_survival_rate"), 0.6, 0.1);
    run = run_scenario(&SIM_BACKEND, "workload = 'dht'\nparams.wait_before_read = '100 s'\n"
                                     "faults = [{kind = 'churn', phase = 'wait', count = 3, trace = "
                                     "\"time_s,event,node\\n0,join,a\\n0,join,b\\n0,join,c\\n"
                                     "5,leave,a\\n6,leave,b\\n50,join,d\\n500,leave,c\\n\"}]");
    cr_assert_eq(number_at(run, "metrics.node_survival_rate"), 31.0 / 32);
}

Test(run, a_missed_expectation_fails_the_run_and_expiry_is_explained)
{
    const json_t *run =
        run_scenario(&SIM_BACKEND, "workload = 'dht'\nparams = {expiration = '10 s', wait_before_read = '20 s'}\n"
                                   "expect = {get_success_rate = '>= 99%%', join_time_s = '< 1 min'}");
    cr_assert_str_eq(text_at(run, "status"), "failed");
    cr_assert_str_eq(text_at(run, "error"), "expected get_success_rate >= 99%, but it is 0%");
    expect_contains(text_at(run, "notes"), "256 records expired before they were read");
}

Test(run, every_throughput_preset_loses_no_request_at_its_full_size)
{
    size_t count = 0;
    for (const struct preset *preset = PRESETS; preset->name; preset++) {
        if (!strstr(preset->text, "workload = \"throughput\"") || strstr(preset->name, "example"))
            continue;
        const json_t *run = run_scenario(&SIM_BACKEND, "%s", preset->text);
        cr_expect(strcmp(text_at(run, "status"), "ok") == 0 && number_at(run, "metrics.checked_replies") > 0, "%s",
                  preset->name);
        count++;
    }
    cr_assert_eq(count, 9);
}

Test(run, every_class_of_expert_trains_as_bytes_and_as_shadows)
{
    for (int i = 0; text_choice_at(EXPERT_KINDS, i / 2).data; i++) {
        struct span name = text_choice_at(EXPERT_KINDS, i / 2);
        const json_t *run = run_scenario(
            &SIM_BACKEND,
            "workload = 'throughput'\npayload = '%s'\nparams = {expert_cls = '%.*s', hid_dim = 16, batch_size = 2, "
            "num_clients = 2, num_batches_per_client = 2}",
            i % 2 ? "shadow" : "bytes", (int)name.size, name.data);
        cr_expect(strcmp(text_at(run, "status"), "ok") == 0 && number_at(run, "metrics.samples") == 8, "%.*s",
                  (int)name.size, name.data);
    }
}
