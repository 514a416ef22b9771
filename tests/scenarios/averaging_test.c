// Tests the averaging workload, which itself fails a run if a step leaves a wrong value.
#include "net/wire/pack.h"
#include "scenarios/workloads/averaging_values.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

TestSuite(averaging_run, .fini = expect_no_leaks);
TestSuite(averaging_at_scale, .init = shell_enter, .fini = shell_leave);

#define AVERAGING "workload = 'averaging'\n"

static const json_t *metrics_of(const json_t *run)
{
    cr_assert_str_eq(text_at(run, "status"), "ok", "%s", json_text_at(run, "error"));
    return at(run, "metrics");
}

#define SIMULATE(...) metrics_of(run_scenario(&SIM_BACKEND, AVERAGING __VA_ARGS__))

IN_BOTH_WORLDS(averaging_run, sixteen_peers_in_fours_reach_the_exact_mean_in_two_rounds)
{
    const json_t *metrics = metrics_of(run_scenario(
        backend, AVERAGING "params = {num_rounds = 2, hid_size = 64, compression = 'none', spawn_dtime = '20 ms'}"));
    cr_assert(number_at(metrics, "steps") == 32 && number_at(metrics, "step_success_rate") == 1);
    cr_assert(number_at(metrics, "max_error") < 1e-5 && number_at(metrics, "rounds_to_1e-9") == 2);
    cr_assert_eq(number_at(metrics, "most_connections"), 1);
    expect_no_leaks();
}

Test(averaging_run, the_preset_succeeds_in_all_steps_and_sends_what_a_butterfly_must)
{
    const json_t *metrics = SIMULATE("");
    cr_assert(number_at(metrics, "steps") == 80 && number_at(metrics, "step_success_rate") == 1);
    cr_assert_float_eq(number_at(metrics, "bytes_per_peer_per_step") / (2 * 0.75 * 2 * 2373888), 1, 0.02);
    cr_assert_gt(number_at(SIMULATE("params.num_rounds = 1"), "max_error"), 0.5);
}

Test(averaging_run, shadows_take_the_same_time_as_bytes)
{
    double bytes_s = number_at(SIMULATE("payload = 'bytes'\nparams.hid_size = 32"), "total_time_s");
    cr_assert_eq(number_at(SIMULATE("payload = 'shadow'\nparams.hid_size = 32"), "total_time_s"), bytes_s);
}

Test(averaging_run, the_check_of_a_step_tells_right_values_from_wrong)
{
    struct value_sample members[3] = {{0, {1}}, {1, {2}}, {2, {6}}}, after = {0};
    struct group_member group[3];
    struct buffer data[3] = {0};
    for (size_t i = 0; i < 3; i++) {
        pack_binary(&data[i], span_of(&members[i], sizeof *members));
        group[i] = (struct group_member){.user_data = buffer_span(&data[i])};
    }
    const struct {
        enum step_status status;
        float value;
        bool is_right;
    } cases[] = {{STEP_FULL, 3, true},       {STEP_FULL, 1.5F, false}, {STEP_FULL, 1, false},
                 {STEP_PARTIAL, 1.5F, true}, {STEP_PARTIAL, 1, true},  {STEP_PARTIAL, 2.5F, false},
                 {STEP_FAILED, 1, true},     {STEP_FAILED, 3, false},  {STEP_PARTIAL, NAN, false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct error error;
        after.values[0] = cases[i].value;
        cr_expect_eq(model_check_step(&(struct model){0}, members, &after,
                                      &(struct step_report){cases[i].status, "", group, 3}, &error),
                     cases[i].is_right, "case %zu", i);
    }
    for (size_t i = 0; i < 3; i++)
        buffer_free(&data[i]);
}

// Peer 0 starts first, so it is the group's leader.
Test(averaging_run, a_member_killed_or_frozen_at_any_point_hangs_nobody)
{
    double partial_steps = 0;
    for (int moment = 0; moment < 120; moment++) {
        for (int variant = 0; variant < 4; variant++) {
            const json_t *metrics = SIMULATE("payload = 'shadow'\nnetwork = {rtt = '20 ms', uplink = '100 Mbit/s'}\n"
                                             "params = {num_peers = 4, num_rounds = 1, num_parameters = 1e6, "
                                             "compression = 'none', spawn_dtime = '10 ms'}\n"
                                             "faults = [{kind = '%s', peers = '%d', at = '%d ms'}]",
                                             variant % 2 ? "crash" : "freeze", variant / 2 * 3, 8 * moment);
            cr_assert_geq(number_at(metrics, "steps"), 3);
            cr_assert_lt(number_at(metrics, "total_time_s"), 60);
            partial_steps += number_at(metrics, "partial_steps");
        }
    }
    cr_assert_gt(partial_steps, 500);
}

IN_BOTH_WORLDS(averaging_run, a_restarted_peer_downloads_the_state_and_falls_into_step)
{
    const json_t *metrics = metrics_of(
        run_scenario(backend, AVERAGING
                     "params = {num_peers = 4, num_rounds = 12, hid_size = 16, compression = 'none', spawn_dtime = 0, "
                     "compute_time = '50 ms', averaging_expiration = '2 s', silence_timeout = '2 s'}\n"
                     "faults = [{kind = 'restart', peers = '2', at = '20 ms', duration = '20 ms'}]"));
    cr_assert(number_at(metrics, "state_downloads") + number_at(metrics, "failed_downloads") == 1);
    cr_assert(number_at(metrics, "mean_group_size") > 3.5 && number_at(metrics, "rounds_to_1e-9") < 12);
    expect_no_leaks();
}

Test(averaging_run, under_churn_the_peers_that_compute_stay_one_swarm)
{
    const json_t *metrics =
        SIMULATE("params = {num_peers = 8, target_group_size = 8, duration = '2 h', compute_time = '5 min', "
                 "compute_jitter = '2 s'}\n"
                 "network.rtt = '50 ms'\nfaults = [{kind = 'churn', rate = '6/h', downtime = '3 min'}]");
    cr_assert(number_at(metrics, "state_downloads") > 4 && number_at(metrics, "mean_group_size") > 7);
    cr_assert(number_at(metrics, "utilization") > 0.85 && number_at(metrics, "step_success_rate") > 0.9);
}

Test(averaging_run, overlap_hides_the_averaging_and_a_slow_group_holds_the_rest_up)
{
#define TRAINING                                                                                                       \
    "network.uplink = '10 Mbit/s'\nparams = {num_peers = 4, num_rounds = 20, compute_time = 10, overlap = %s}\n%s"
    cr_assert_float_eq(number_at(SIMULATE(TRAINING, "false", ""), "utilization"), 0.6, 0.05);
    cr_assert_gt(number_at(SIMULATE(TRAINING, "true", ""), "utilization"), 0.95);
    cr_assert_gt(number_at(SIMULATE(TRAINING, "true", "hosts = [{count = 1, compute_time = 20}]"), "total_time_s"),
                 400);
}

Test(averaging_run, peers_behind_nat_average_as_clients)
{
    const json_t *metrics =
        SIMULATE("params = {num_peers = 4, hid_size = 64, compression = 'none'}\n"
                 "hosts = [{count = 2, region = 'a'}, {count = 3, region = 'b', reachable = false}]");
    cr_assert(number_at(metrics, "step_success_rate") == 1 && number_at(metrics, "max_error") < 1e-5);
    cr_assert(number_at(metrics, "bytes_from_b_to_a") > 0 && !json_object_get(metrics, "bytes_from_b_to_b"));
}

Test(averaging_run, too_many_bits_strand_peers_and_the_run_says_so)
{
    const json_t *run = run_scenario(&SIM_BACKEND, AVERAGING "params.initial_group_bits = '0110'");
    expect_contains(text_at(run, "notes"), "scatter over 16 keys");
    cr_assert_gt(number_at(run, "metrics.failed_steps_no_group"), 0);
}

Test(averaging_run, sitting_out_only_delays_the_consensus)
{
    const json_t *metrics =
        SIMULATE("params = {num_rounds = 20, hid_size = 8, compression = 'none', sit_out_probability = 0.1}");
    cr_assert(number_at(metrics, "steps") < 310 && number_at(metrics, "rounds_to_1e-4") > 2 &&
              number_at(metrics, "max_error") < 0.01);
}

Test(averaging_at_scale, a_thousand_peers_in_groups_of_32_reach_the_exact_mean_in_two_rounds)
{
    const json_t *metrics =
        at(shell_json("sim --preset averaging_1024peers --num_parameters 1000 --compression none --json"), "metrics");
    cr_assert(number_at(metrics, "steps") == 2048 && number_at(metrics, "step_success_rate") == 1);
    cr_assert(number_at(metrics, "mean_group_size") == 32 && number_at(metrics, "max_error") < 1e-5);
}

Test(averaging_at_scale, several_connections_are_eight_times_as_fast_between_continents)
{
    const char *run = "sim --preset averaging_4continents --json --connections_per_peer";
    cr_assert_gt(number_at(shell_json("%s 1", run), "metrics.mean_allreduce_time_s"),
                 8 * number_at(shell_json("%s auto", run), "metrics.mean_allreduce_time_s"));
}
