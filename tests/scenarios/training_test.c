// Tests the training workload: its algorithms, what they cost, and how they come through faults.
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

TestSuite(training_run, .fini = expect_no_leaks);

#define NETWORK "network = {rtt = '40 ms', uplink = '100 Mbit/s', downlink = '100 Mbit/s'}\n"

static const json_t *train(const struct run_backend *backend, const char *tables, const char *algorithm,
                           const char *params)
{
    const json_t *run =
        run_scenario(backend, "workload = 'training'\n%s\n[params]\nalgorithm = '%s'\n%s\n", tables, algorithm, params);
    cr_assert_str_eq(text_at(run, "status"), "ok", "%s: %s", algorithm, json_text_at(run, "error"));
    return run;
}

static double metric(const json_t *run, const char *name)
{
    return json_number_value(json_object_get(json_object_get(run, "metrics"), name));
}

Test(training_run, each_algorithm_learns_and_the_two_worlds_agree)
{
    static const char *const CASES[][2] = {{"data_parallel", "sync_every = 10\nnum_rounds = 5"},
                                           {"local_sgd", "num_rounds = 3"},
                                           {"diloco", "sync_every = 10\nnum_rounds = 12\ncompression = 'uniform_8bit'"},
                                           {"streaming_diloco", "num_rounds = 4\nfragments = 3"},
                                           {"sparse_loco", "num_rounds = 4\ntop_k = 1024"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *params = arena_print(&test_arena, "num_peers = 3\nspawn_dtime = 0\n%s", CASES[i][1]);
        const json_t *run = train(&SIM_BACKEND, "", CASES[i][0], params);
        double loss = metric(run, "final_loss");
        cr_expect_lt(3 * loss, metric(run, "initial_loss"), "%s: %g", CASES[i][0], loss);
        cr_expect(metric(run, "sync_success_rate") == 1 && metric(run, "mean_group_size") == 3);
        cr_expect_float_eq(metric(train(&REAL_BACKEND, "", CASES[i][0], params), "final_loss"), loss, 0.05 * loss);
    }
}

Test(training_run, a_large_model_costs_what_its_algorithm_sends)
{
    static const char PARAMS[] =
        "num_peers = 4\nnum_parameters = 1e8\ncompute_time = 2\nsync_every = 16\nnum_rounds = 5";
    const json_t *run = train(&SIM_BACKEND, NETWORK, "diloco", PARAMS);
    cr_expect_float_eq(metric(run, "bytes_per_peer_per_round"), 2 * 0.75 * 2e8, 3e6);
    cr_expect_lt(metric(run, "utilization"), 0.6);
    run = train(&SIM_BACKEND, NETWORK, "streaming_diloco", PARAMS);
    cr_expect_gt(metric(run, "utilization"), 0.95);
    run = train(&SIM_BACKEND, NETWORK, "sparse_loco", PARAMS);
    cr_expect_float_eq(metric(run, "message_bytes"), 4e8 / 146, 1e4);
    cr_expect_float_eq(metric(run, "bytes_per_peer_per_round"), 3.75 * 4e8 / 146, 2e5);
}

#define SLOW_STEPS "num_peers = 5\ncompute_time = 1\nsync_every = 10\nnum_rounds = 12\nfragments = 2\ntop_k = 1024\n"

Test(training_run, slow_and_hidden_peers_are_waited_for)
{
    static const char HOSTS[] =
        NETWORK "hosts = [{count = 2}, {count = 1, compute_time = 4}, {count = 2, reachable = false}]";
    const json_t *run = train(&SIM_BACKEND, HOSTS, "sparse_loco", SLOW_STEPS);
    cr_expect(metric(run, "sync_success_rate") == 1 && metric(run, "mean_group_size") == 5);
    cr_expect_lt(metric(run, "total_time_s"), 1.03 * 4 * 120);
}

Test(training_run, a_peer_that_is_too_slow_holds_nobody_up_and_still_takes_part)
{
    const json_t *run = train(&SIM_BACKEND, NETWORK "hosts = [{count = 4}, {count = 1, compute_time = 7}]", "diloco",
                              SLOW_STEPS "round_timeout = 10");
    cr_expect(metric(run, "state_downloads") > 0 && metric(run, "mean_group_size") > 4.2);
    cr_expect_lt(metric(run, "total_time_s"), 12 * (10 + 10));
}

Test(training_run, restarts_a_freeze_and_a_partition_cost_little)
{
    static const char *const ALGORITHMS[] = {"diloco", "streaming_diloco", "sparse_loco"};
    static const char FAULTS[] = NETWORK "faults = [{kind = 'restart', at = 14, duration = 13, peers = '0-1'},"
                                         "{kind = 'freeze', at = 40, duration = 20, peers = '2'},"
                                         "{kind = 'partition', at = 68, duration = 25, peers = '3-4'}]";
    for (size_t i = 0; i < COUNT_OF(ALGORITHMS); i++) {
        const json_t *run = train(&SIM_BACKEND, NETWORK, ALGORITHMS[i], SLOW_STEPS "num_parameters = 1e6");
        double loss = metric(run, "final_loss"), time_s = metric(run, "total_time_s");
        run = train(&SIM_BACKEND, FAULTS, ALGORITHMS[i], SLOW_STEPS "num_parameters = 1e6");
        cr_expect(metric(run, "state_downloads") >= 5 && metric(run, "forked_syncs") >= 1, "%s", ALGORITHMS[i]);
        cr_expect_lt(metric(run, "final_loss"), 1.4 * loss, "%s: %g, %g", ALGORITHMS[i], metric(run, "final_loss"),
                     loss);
        cr_expect_lt(metric(run, "total_time_s"), time_s + 45, "%s: %g, %g", ALGORITHMS[i], metric(run, "total_time_s"),
                     time_s);
    }
}

Test(training_run, a_timed_run_ends_on_time_and_the_report_draws_its_loss, .init = shell_enter, .fini = shell_leave)
{
    json_t *run = shell_json("sim --preset training_diloco --num_peers 2 --duration 2s --json");
    cr_expect(fabs(metric(run, "total_time_s") - 2) < 0.01 &&
              3 * metric(run, "final_loss") < metric(run, "initial_loss"));
    expect_contains(shell_output("results report --output report.html >/dev/null; cat report.html"), "held-out loss");
    expect_refusal(2, "sim --preset training_diloco --algorithm streaming_diloco --delay_steps 2",
                   "delay_steps can be 1 at most");
}
