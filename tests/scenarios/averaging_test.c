// Tests the averaging workload, which itself fails a run if a step leaves a wrong value.
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <math.h>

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
            cr_assert_eq(number_at(metrics, "diverged_steps"), 0);
            partial_steps += number_at(metrics, "partial_steps");
        }
    }
    cr_assert_gt(partial_steps, 500);
}

#define CRASH_IN_ALLREDUCE                                                                                             \
    "network = {rtt = '20 ms', uplink = '100 Mbit/s'}\nfaults = [{kind = 'crash', peers = '2', at = '600 ms'}]\n"      \
    "params = {num_peers = 4, num_rounds = 1, num_parameters = 4e6, spawn_dtime = 0, %s}\npayload = 'shadow'"

Test(averaging_run, after_a_crash_atomic_steps_are_retried_and_others_diverge)
{
    const json_t *metrics = SIMULATE(CRASH_IN_ALLREDUCE, "atomic = true");
    cr_assert(number_at(metrics, "retried_steps") == 3 && number_at(metrics, "diverged_steps") == 0);
    metrics = SIMULATE(CRASH_IN_ALLREDUCE, "atomic = false");
    cr_assert(number_at(metrics, "retried_steps") == 0 && number_at(metrics, "diverged_steps") == 1);
}

Test(averaging_run, a_group_goes_on_without_its_slowest_member_after_the_time_limit)
{
#define ONE_SLOW_LINK                                                                                                  \
    "hosts = [{count = 1, uplink = '1 Mbit/s'}]\n"                                                                     \
    "params = {num_peers = 4, num_rounds = 1, num_parameters = 1e6, %s}"
    cr_assert_eq(number_at(SIMULATE(ONE_SLOW_LINK, "atomic = 'auto'"), "step_success_rate"), 1);
    const json_t *metrics = SIMULATE(ONE_SLOW_LINK, "allreduce_timeout = '3 s'");
    cr_assert(number_at(metrics, "partial_steps") == 3 && number_at(metrics, "allreduce_p50_s") < 6);
    cr_assert_eq(number_at(metrics, "state_downloads") + number_at(metrics, "failed_downloads"), 1);
}

Test(averaging_run, shadows_tell_the_error_of_bytes_or_none)
{
    const struct {
        const char *params;
        bool is_told;
    } cases[] = {{"num_parameters = 2e4, num_rounds = 2, compression = 'uniform_8bit'", false},
                 {"num_parameters = 2e4, num_rounds = 1, compression = 'float16'", true},
                 {"hid_size = 32, num_rounds = 2, compression = 'none'", true},
                 {"hid_size = 32, num_rounds = 2, compression = 'float16'", true},
                 {"hid_size = 32, num_rounds = 2, compression = 'meanstd_16bit'", false}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        double of_bytes = number_at(SIMULATE("payload = 'bytes'\nparams = {%s}", cases[i].params), "max_error");
        const json_t *told =
            json_object_get(SIMULATE("payload = 'shadow'\nparams = {%s}", cases[i].params), "max_error");
        cr_expect(cases[i].is_told ? fabs(log2(json_number_value(told) / of_bytes)) < 1 : !told, "%s: %g for %g",
                  cases[i].params, json_number_value(told), of_bytes);
    }
}

Test(averaging_run, a_peer_far_ahead_costs_nobody_a_step)
{
    const json_t *metrics = SIMULATE("params = {num_peers = 4, num_rounds = 3, hid_size = 8, compute_time = '5 min'}\n"
                                     "hosts = [{count = 1, compute_time = '1 s'}]");
    cr_assert(number_at(metrics, "steps") == 12 && number_at(metrics, "step_success_rate") == 1);
}

Test(averaging_run, a_peer_that_has_searched_in_vain_stays_for_the_others)
{
    const json_t *metrics = SIMULATE("params = {num_peers = 2, num_rounds = 2, hid_size = 8}\n"
                                     "faults = [{kind = 'freeze', peers = '1', at = '0 s', duration = '200 s'}]");
    cr_assert_gt(number_at(metrics, "failed_steps_no_group"), 2);
    cr_assert_eq(number_at(metrics, "steps") - number_at(metrics, "failed_steps_no_group"), 4);
}

Test(averaging_run, a_run_without_any_partner_ends_and_meets_no_bound_on_its_allreduces)
{
#define ALONE AVERAGING "params = {num_peers = 2, hid_size = 8}\nfaults = [{kind = 'crash', peers = '1', at = '0 s'}]\n"
    const json_t *metrics = metrics_of(run_scenario(&SIM_BACKEND, ALONE "expect.step_p50_s = '< 1 min'"));
    cr_assert(number_at(metrics, "steps") == 5 && number_at(metrics, "failed_steps_no_group") == 5);
    const char *error = text_at(
        run_scenario(&SIM_BACKEND, ALONE "expect = {allreduce_p50_s = '< 1 min', mean_allreduce_time_s = '< 1 min'}"),
        "error");
    expect_contains(error, "allreduce_p50_s < 1 min, but the run has no such figure");
    expect_contains(error, "mean_allreduce_time_s < 1 min, but the run has no such figure");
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
    // Within b, only the root's DHT messages travel.
    cr_assert_lt(number_at(metrics, "bytes_from_b_to_b"), number_at(metrics, "bytes_from_b_to_a") / 20);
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
    cr_assert(number_at(metrics, "steps") < 310 && number_at(metrics, "rounds_to_1e-4") > 2);
    // A stale member has the weight 0, so the consensus need not be the first mean. Without averaging, the error is 4.
    cr_assert_lt(number_at(metrics, "max_error"), 0.1);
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
    double time_s = number_at(shell_json("%s auto", run), "metrics.steady_allreduce_s");
    cr_assert_leq(time_s, 3.5);
    cr_assert_gt(number_at(shell_json("%s 1 --plan flat", run), "metrics.steady_allreduce_s"), 8 * time_s);
}

Test(averaging_at_scale, no_codec_sets_off_the_check_of_a_step)
{
    shell_output("sim --preset averaging_16peers --num_peers 6 --target_group_size 3 --initial_group_bits 0 "
                 "--num_parameters 20000 --num_rounds 3 --sweep payload=bytes,shadow --sweep atomic=auto,true "
                 "--sweep compression=meanstd_16bit,float16,quantile_8bit,uniform_8bit,blockwise_8bit");
}

// Each file has its own expectations.
#define CASE "sim --scenario " SOURCE_DIR "/tests/scenarios/cases/"

Test(averaging_at_scale, slow_links_lose_nobody)
{
    shell_output(CASE "very_slow_links.toml");
}

Test(averaging_at_scale, a_long_round_trip_loses_nobody)
{
    shell_output(CASE "long_round_trip.toml");
}

Test(averaging_at_scale, one_fast_peer_makes_nobody_skip_a_round)
{
    shell_output(CASE "one_fast_peer.toml");
}

Test(averaging_at_scale, a_grid_skips_no_round_however_far_apart_its_peers_are)
{
    static const char *const TABLES[] = {
        "hosts = [{count = 5, compute_time = '1 s'}]\nparams = {compute_time = '30 s', ",
        "hosts = [{count = 12, compute_time = '1 s'}]\nparams = {compute_time = '3 min', ",
        "params = {compute_time = '30 s', compute_jitter = '14 s', ",
        "params = {spawn_dtime = '5 s', ",
    };
    for (size_t i = 0; i < COUNT_OF(TABLES); i++) {
        const json_t *metrics = SIMULATE("%snum_rounds = 6, num_parameters = 1000}", TABLES[i]);
        cr_expect(number_at(metrics, "steps") == 96 && number_at(metrics, "mean_group_size") == 4, "case %zu", i);
    }
}

Test(averaging_at_scale, staggered_starts_make_nobody_skip_a_round)
{
    shell_output(CASE "staggered_starts.toml");
}

Test(averaging_at_scale, two_sites_fill_their_link_with_one_copy_and_lose_nobody)
{
    shell_output(CASE "two_sites.toml");
}

Test(averaging_at_scale, volunteers_upload_one_copy_each_and_lose_nobody)
{
    shell_output(CASE "home_volunteers.toml");
}

Test(averaging_at_scale, fast_links_do_the_reducing_for_slow_ones)
{
    shell_output(CASE "uneven_links.toml");
}

Test(averaging_at_scale, a_far_joiner_fills_its_link)
{
    shell_output(CASE "far_joiner.toml");
}

Test(averaging_at_scale, a_slow_joiner_takes_part_again)
{
    shell_output(CASE "slow_joiner.toml");
}

Test(averaging_at_scale, a_joiner_that_cannot_keep_up_is_told_the_two_rates)
{
    const char *output = shell_output(
        CASE "slow_joiner.toml --compute_time 2min --num_rounds 30 --set 'expect.step_success_rate=> 0.9' 2>&1");
    expect_contains(output, "peer 3 cannot keep up: it downloads 45");
    expect_contains(output, "kbit/s, and training changes the state at 5.");
}

Test(averaging_at_scale, no_download_fails_after_a_mass_restart)
{
    shell_output(CASE "mass_restart.toml");
}

// With these seeds, the restart takes all replicas of the survivor's record.
Test(averaging_at_scale, one_survivor_is_enough)
{
    for (int seed = 2; seed <= 3; seed++)
        shell_output(CASE "mass_restart.toml --seed %d --num_parameters 1e4 --num_rounds 2 --set faults.0.at=80 "
                          "--set faults.0.peers=1-23 --set 'expect.stale_downloads=== 0'",
                     seed);
}

Test(averaging_at_scale, a_download_that_ends_after_the_last_round_is_no_stall)
{
    shell_output(CASE "joiner_after_the_end.toml");
    shell_output(CASE "joiner_after_the_end.toml --set faults.0.at=1200 --set hosts.1.downlink=300kbit/s");
}

// The two peers that have stepped are too slow to answer, so the joiner gets the state of one that has not.
Test(averaging_run, a_download_that_misses_a_live_donors_revision_counts_as_stale)
{
    static const char *const FACTORS[] = {"1e6", "2"};
    for (size_t i = 0; i < COUNT_OF(FACTORS); i++) {
        const json_t *metrics =
            SIMULATE("params = {num_peers = 4, num_rounds = 2, num_parameters = 1000, compute_time = '100 s'}\n"
                     "faults = [{kind = 'restart', peers = '2-3', at = 99, duration = 51},\n"
                     "          {kind = 'slow', peers = '0-1', at = 149, duration = 30, factor = %s}]",
                     FACTORS[i]);
        cr_expect_eq(number_at(metrics, "stale_downloads"), i ? 0 : 2);
    }
}

Test(averaging_at_scale, shadows_do_not_understate_the_error_of_8_bits)
{
    cr_assert_gt(number_at(shell_json(CASE "codec_error.toml --json --set payload=bytes"), "metrics.max_error"), 0.4);
    cr_assert_null(
        json_object_get(at(shell_json(CASE "codec_error.toml --json --set payload=shadow"), "metrics"), "max_error"));
}
