// Tests what a plan depends on: costs, each host group's accounts, and what a scenario leaves unsaid.
#include "base/text.h"
#include "scenarios/workloads/workload.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <math.h>

TestSuite(planning, .fini = expect_no_leaks);
TestSuite(planning_commands, .init = shell_enter, .fini = shell_leave);

#define AVERAGING "workload = 'averaging'\n"
#define TRAINING "workload = 'training'\n"
#define CASES SOURCE_DIR "/tests/scenarios/cases/"
#define RATES "uplink = '1 Gbit/s', downlink = '1 Gbit/s', rtt = '1 ms'"

static const json_t *succeeded(const json_t *run)
{
    cr_assert_str_eq(text_at(run, "status"), "ok", "%s", json_text_at(run, "error"));
    return run;
}

#define SIMULATE(...) succeeded(run_scenario(&SIM_BACKEND, __VA_ARGS__))

static double metric(const json_t *run, const char *name)
{
    return number_at(at(run, "metrics"), name);
}

static const char *notes(const json_t *run)
{
    return json_text_at(run, "notes") ? json_text_at(run, "notes") : "";
}

#define expect_near(value, expected, share)                                                                            \
    cr_expect(fabs((value) - (expected)) <= (share) * (expected), "%s is %g, not %g", #value, (double)(value),         \
              (double)(expected))

// Two peers compute for an hour, twice, and each time average 10^9 bytes: each sends half, and answers the other half.
#define PRICED_PAIR                                                                                                    \
    AVERAGING "network = {" RATES "}\n"                                                                                \
              "params = {num_peers = 2, target_group_size = 2, num_rounds = 2, num_parameters = '250M', "              \
              "compression = 'none', compute_time = '1 h', spawn_dtime = 0}\n"                                         \
              "hosts = [{name = 'a', region = 'a', count = 1, price_per_hour = 2},"                                    \
              "         {name = 'b', region = 'b', count = 1, price_per_hour = '$3'}]\n"                               \
              "links = [{between = ['a', 'b'], rtt = '2 ms', price_per_gb = 0.25}]\n"

Test(planning, costs_match_a_calculation_by_hand)
{
    const json_t *run = SIMULATE(PRICED_PAIR);
    double hours = 2 + 2 * 8.0 / 3600; // 10^9 bytes take 8 s at 1 Gbit/s
    expect_near(metric(run, "compute_cost"), (2 + 3) * hours, 1e-3);
    expect_near(metric(run, "traffic_cost"), 4 * 0.25, 1e-2);
    expect_near(metric(run, "cost"), 5 * hours + 1, 2e-3);
    expect_near(metric(run, "useful_compute_s"), 4 * 3600, 1e-9);
    expect_near(metric(run, "cost_per_useful_hour"), (5 * hours + 1) / 4, 2e-3);
    expect_near(metric(run, "group_a_bytes_sent"), 2e9, 1e-2);
    expect_near(metric(run, "group_b_bytes_received"), 2e9, 1e-2);
    expect_near(metric(run, "group_b_waiting_s"), 16, 0.15);
    // The links are full whenever the peers exchange, however long they compute in between.
    cr_expect_gt(metric(run, "bottleneck_share"), 0.8);
    cr_expect_null(json_object_get(at(SIMULATE(AVERAGING "params.hid_size = 8"), "metrics"), "cost"));
}

#define THREE_AND_ONE                                                                                                  \
    "network = {" RATES "}\n"                                                                                          \
    "hosts = [{name = 'stay', region = 'a', count = 3, price_per_hour = 0},"                                           \
    "         {name = 'spot', region = 'b', count = 1, price_per_hour = 3600}]\n"                                      \
    "faults = [{kind = '%s', hosts = 'spot', at = '50 s', duration = '100 s'}]\n"

Test(planning, a_machine_that_is_gone_is_not_paid_for_and_its_download_is_traffic)
{
    static const char *const WORKLOADS_WITH_PARAMS[] = {
        AVERAGING "params = {num_peers = 4, num_rounds = 10, num_parameters = '1M', compute_time = '20 s'}\n", TRAINING
        "params = {num_peers = 4, num_rounds = 10, sync_every = 2, num_parameters = '1M', compute_time = 10}\n"};
    for (size_t i = 0; i < COUNT_OF(WORKLOADS_WITH_PARAMS); i++) {
        const json_t *run = SIMULATE("%s" THREE_AND_ONE, WORKLOADS_WITH_PARAMS[i], "crash");
        expect_near(metric(run, "compute_cost"), metric(run, "sim_time_s") - 100, 1e-6);
        cr_expect(metric(run, "group_spot_steps_lost") == 1 && metric(run, "group_stay_steps_lost") == 0);
        cr_expect_gt(metric(run, "bytes_from_a_to_b") - metric(run, "bytes_from_b_to_a"), 3e6);
        run = SIMULATE("%s" THREE_AND_ONE, WORKLOADS_WITH_PARAMS[i], "restart");
        expect_near(metric(run, "compute_cost"), metric(run, "sim_time_s"), 1e-6);
    }
}

Test(planning, those_who_wait_for_a_slow_group_are_told_apart_from_it)
{
    const json_t *run = SIMULATE(AVERAGING "params = {num_peers = 4, num_rounds = 3, hid_size = 8, compute_time = 10}\n"
                                           "hosts = [{name = 'slow', count = 1, compute_time = 20}]");
    expect_near(metric(run, "group_slow_utilization"), 1, 0.02);
    expect_near(metric(run, "group_rest_utilization"), 0.5, 0.03);
    expect_near(metric(run, "group_rest_waiting_s"), 30, 0.03);
    expect_near(metric(run, "useful_compute_s"), 4 * 3 * 10, 1e-9);
    expect_near(metric(run, "utilization") + metric(run, "matchmaking_share") + metric(run, "allreduce_share"), 1,
                1e-3);
}

// At a tenth of the speed, 100 s do the work of 10.
Test(planning, a_slow_fault_stretches_the_computing_that_it_overlaps)
{
    static const char *const WORKLOADS_WITH_PARAMS[] = {
        AVERAGING "params = {num_peers = 2, num_rounds = 1, hid_size = 8, compute_time = 60, round_timeout = 600, "
                  "target_group_size = 2}\n",
        TRAINING "params = {num_peers = 2, num_rounds = 1, sync_every = 2, compute_time = 30}\n"};
    for (size_t i = 0; i < COUNT_OF(WORKLOADS_WITH_PARAMS); i++)
        expect_near(metric(SIMULATE("%sfaults = [{kind = 'slow', peers = '1', at = 25, duration = 100}]",
                                    WORKLOADS_WITH_PARAMS[i]),
                           "total_time_s"),
                    150, 0.03);
}

Test(planning, the_smaller_part_of_a_split_swarm_has_no_success)
{
#define HALVES "hosts = [{name = 'few', count = 4}]\nfaults = [{kind = 'partition', hosts = 'few', at = 0.5}]\n"
    const json_t *run =
        SIMULATE(AVERAGING HALVES "params = {num_peers = 8, target_group_size = 8, num_rounds = 6, "
                                  "hid_size = 8, compute_time = 1, spawn_dtime = 0, round_timeout = 99}");
    cr_expect_gt(metric(run, "split_steps"), 0);
    cr_expect_lt(metric(run, "step_success_rate"), 0.7);
    expect_contains(notes(run), "the swarm has split");
    cr_expect_float_eq(metric(run, "useful_compute_s"), 8 * 6 - metric(run, "split_steps"), 1e-6);
    run = SIMULATE(TRAINING HALVES "params = {num_peers = 8, num_rounds = 6, sync_every = 2, compute_time = 1, "
                                   "spawn_dtime = 0}");
    cr_expect_lt(metric(run, "sync_success_rate"), 0.7);
    cr_expect_float_eq(metric(run, "useful_compute_s"), 4 * 6 * 2, 1e-6);
    expect_contains(notes(run), "the swarm has split");
}

Test(planning, a_grid_mixes_all_its_peers_whatever_the_size_of_its_groups)
{
    static const int GRIDS[][2] = {{16, 2}, {27, 3}, {29, 4}, {25, 5}, {36, 5}, {50, 6}};
    for (size_t i = 0; i < COUNT_OF(GRIDS); i++) {
        const json_t *run = SIMULATE(AVERAGING "params = {num_peers = %d, target_group_size = %d, num_rounds = 8, "
                                               "num_parameters = 100}",
                                     GRIDS[i][0], GRIDS[i][1]);
        cr_expect_eq(metric(run, "split_steps"), 0, "%d peers", GRIDS[i][0]);
        cr_expect_leq(metric(run, "rounds_to_1e-4"), 8);
    }
}

Test(planning, peer_0_is_as_unreachable_as_its_group_says_or_the_run_warns)
{
    const json_t *run = SIMULATE(AVERAGING "params = {num_peers = 4, num_rounds = 1, num_parameters = '1M'}\n"
                                           "hosts = [{name = 'x', count = 1, reachable = false}, "
                                           "         {name = 'y', count = 1, reachable = false}]");
    expect_near(metric(run, "group_x_bytes_sent"), metric(run, "group_y_bytes_sent"), 0.05);
    expect_contains(notes(SIMULATE("workload = 'dht'\nhosts = [{count = 2, reachable = false}]")), "needs peer 0");
}

Test(planning, each_default_that_a_described_network_falls_back_on_is_named)
{
#define SIX AVERAGING "params = {num_peers = 6, num_rounds = 1, hid_size = 8, target_group_size = 6}\n"
#define REGIONS "hosts = [{count = 2, region = 'a'}, {count = 2, region = 'b'}, {count = 2, region = 'c'}]\n"
    static const char *const SCENARIOS[][2] = {
        {"hosts = [{count = 2, uplink = 1e8, downlink = 1e8}]", "no uplink is given for the 4 peers in no host group"},
        {"hosts = [{name = 'x', count = 6, uplink = 1e8}]",
         "no downlink is given for group x, so the default of 10 Gbit/s"},
        {REGIONS, "no round trip is given between a and b, a and c, b and c, so the default of 1 ms"},
        {REGIONS, "no round trip is given within a, b, c"},
        {REGIONS "network = {" RATES
                 "}\nlinks = [{between = ['a', 'b'], rtt = 0.1}, {between = ['c', 'a'], rtt = 0.1}]",
         "no round trip is given between b and c, so"},
        {"hosts = [{count = 3, price_per_hour = 1}]", "no price_per_hour is given for host group rest"},
    };
    for (size_t i = 0; i < COUNT_OF(SCENARIOS); i++)
        expect_contains(notes(SIMULATE(SIX "%s", SCENARIOS[i][0])), SCENARIOS[i][1]);
    cr_expect_null(strstr(notes(SIMULATE(SIX REGIONS "network = {" RATES "}")), "is given"));
    cr_expect_null(strstr(notes(SIMULATE(SIX "hosts = [{name = 'for_faults', count = 2}]")), "is given"));
}

Test(planning, a_throughput_limits_each_pair_of_hosts_in_its_own_direction)
{
#define TWO_REGIONS                                                                                                    \
    "workload = 'transfer'\nparams = {sizes = '100MB', tests = 'latency_test'}\n"                                      \
    "hosts = [{count = 1, region = 'to'}, {count = 1, region = 'from'}]\n"
    static const char *const LINKS[] = {"between = ['from', 'to'], throughput = 1e8, reverse_throughput = 1e9",
                                        "between = ['to', 'from'], throughput = 1e9, reverse_throughput = 1e8",
                                        "between = ['to', 'from'], throughput = 1e8"};
    for (size_t i = 0; i < COUNT_OF(LINKS); i++)
        expect_near(metric(SIMULATE(TWO_REGIONS "links = [{%s}]", LINKS[i]), "tcp-100MB-latency_test"),
                    8.0 * 100 * MIB / 1e8, 0.03);
    // Each of four peers sends half of its 40 MB to each of the two across the link, however many connections it opens.
    const json_t *run =
        SIMULATE(AVERAGING "params = {num_peers = 4, num_rounds = 2, num_parameters = '10M', plan = 'flat', "
                           "compression = 'none', connections_per_peer = 4}\n"
                           "hosts = [{count = 2, region = 'a'}, {count = 2, region = 'b'}]\n"
                           "links = [{between = ['a', 'b'], throughput = '20 Mbit/s'}]");
    expect_near(metric(run, "mean_allreduce_time_s"), 8, 0.1);
    cr_expect(metric(run, "allreduce_bound_s") > 3 && metric(run, "allreduce_bound_s") < 8);
    expect_contains(text_at(run, "bottleneck"), "the path from peer");
}

Test(planning, stock_peers_take_one_connection_and_one_donor_and_pay_for_python)
{
#define FAR                                                                                                            \
    "stock = %s\nnetwork.rtt = '100 ms'\nfaults = [{kind = 'restart', peers = '1', at = 25}]\n"                        \
    "params = {num_peers = 4, num_rounds = 4, num_parameters = '50M', compute_time = 10, connections_per_peer = 8}"
    const json_t *run = SIMULATE(AVERAGING FAR, "false");
    double allreduce_s = metric(run, "allreduce_p50_s"), download_s = metric(run, "state_download_s");
    run = SIMULATE(AVERAGING FAR, "true");
    cr_expect_eq(metric(run, "most_connections"), 1);
    cr_expect_gt(metric(run, "allreduce_p50_s"), allreduce_s + 1.8);
    cr_expect(metric(run, "state_download_s") > 2e8 / 2.7e7 && download_s < 2e8 / 2.7e7 / 2);
    run = SIMULATE(TRAINING "stock = true\nparams = {num_peers = 3, num_rounds = 6, sync_every = 5, compute_time = 2, "
                            "num_parameters = '20M'}\n"
                            "faults = [{kind = 'restart', peers = '1', at = 25}]");
    cr_expect(metric(run, "state_downloads") >= 1 && metric(run, "final_loss") < metric(run, "initial_loss"));
}

Test(planning, a_mixture_with_shadows_costs_what_its_bytes_would)
{
#define MIXTURE                                                                                                        \
    "workload = 'mixture'\npayload = '%s'\nnetwork = {rtt = '20 ms', uplink = '20 Mbit/s'}\n"                          \
    "params = {num_servers = 4, grid_size = '4', k_best = 4, num_trainers = 1, num_steps = 2, batch_size = 512, "      \
    "hid_dim = 32, compression = '%s', join_concurrency = 3}"
    static const char *const CODECS[] = {"none", "float16"};
    for (size_t i = 0; i < COUNT_OF(CODECS); i++) {
        const json_t *run = SIMULATE(MIXTURE, "bytes", CODECS[i]);
        double step_s = metric(run, "step_p50_s"), bytes = metric(run, "bytes_sent");
        run = SIMULATE(MIXTURE, "shadow", CODECS[i]);
        expect_near(metric(run, "step_p50_s"), step_s, 0.01);
        expect_near(metric(run, "bytes_sent"), bytes, 0.001);
    }
}

Test(planning, a_large_mixture_takes_shadows_and_its_stand_in_learns)
{
#define LARGE                                                                                                          \
    "workload = 'mixture'\nprofile = 'h100'\nparams = {hid_dim = 8192, num_steps = 60, num_trainers = 1, "             \
    "join_concurrency = %d}"
    const json_t *run = SIMULATE(LARGE, 1);
    double join_s = metric(run, "sim_time_s") - metric(run, "train_time_s");
    cr_expect_str_eq(text_at(run, "payload"), "shadow");
    cr_expect_lt(metric(run, "final_loss"), 0.8 * metric(run, "initial_loss"));
    run = SIMULATE(LARGE, 16);
    cr_expect_lt(metric(run, "sim_time_s") - metric(run, "train_time_s"), 0.7 * join_s);
}

Test(planning, a_warning_names_peers_by_number_and_stays_short)
{
    const char *text = notes(SIMULATE(AVERAGING "params = {num_peers = 32, target_group_size = 32, num_rounds = 1, "
                                                "num_parameters = '100M', spawn_dtime = 0}\nnetwork.uplink = 1e8\n"
                                                "faults = [{kind = 'freeze', peers = '20-31', at = 8}]"));
    expect_contains(text, " more");
    cr_expect_null(strstr(text, "12D3"), "%s", text);
    for (; *text; text += strcspn(text, "\n"), text += *text != 0)
        cr_expect_lt(strcspn(text, "\n"), 300, "%s", text);
}

Test(planning, counts_may_be_written_as_model_sizes_are)
{
    static const struct {
        const char *text;
        double count;
    } COUNTS[] = {{"200M", 2e8}, {"10B", 1e10}, {"1.1b", 1.1e9},  {"7 billion", 7e9},
                  {"100k", 1e5}, {"1T", 1e12},  {"1.2345k", NAN}, {"200MB", NAN}};
    for (size_t i = 0; i < COUNT_OF(COUNTS); i++) {
        struct error error;
        double count;
        cr_expect(unit_parse(UNIT_COUNT, COUNTS[i].text, &count, &error) ? count == COUNTS[i].count
                                                                         : isnan(COUNTS[i].count),
                  "%s", COUNTS[i].text);
    }
}

Test(planning_commands, the_cases_of_a_half_filled_matrix_and_a_slow_host_pass)
{
    shell_output("sim --scenario " CASES "half_a_matrix.toml && sim --scenario " CASES "slow_host.toml");
}

Test(planning_commands, explain_shows_matrices_as_they_were_read_and_runs_nothing)
{
    static const char *const MATRICES[][2] = {
        {"from,a,b\na,,100\nb,700,\n", "100 Mbit/s 700 Mbit/s"},
        {"from;b;a\r\nb;0;0\r\na;2,5;0\r\n", "2.5 Mbit/s 2.5 Mbit/s"},
        {"region_a,region_b,delay_ms,bandwidth_gbit_s\nb,a,67,0.79\n", "790 Mbit/s 790 Mbit/s"},
        {"from,to,throughput (MB/s)\na,b,10\nb,a,1 Gbit/s\n", "80 Mbit/s 1 Gbit/s"},
        {"Gbit/s,a,b\na,,1.5\nb,,\n", "1.5 Gbit/s 1.5 Gbit/s"},
        {"Throughput in Gbit/s\n,a,b\na,,1.5\nb,,\n", "1.5 Gbit/s 1.5 Gbit/s"},
        {"Measured in MB/s:\nfrom,to,rate\na,b,10\n", "80 Mbit/s 80 Mbit/s"},
        {"from,to,throughput in Gbit/s\na,b,3\n", "3 Gbit/s 3 Gbit/s"},
        {"from,a,b\na,0,0\nb,0,0\n", "rates.csv has no throughput between a and b"},
    };
    write_file("plan.toml",
               AVERAGING "params = {num_peers = 2, num_parameters = '1M'}\nnetwork.throughput_matrix = 'rates.csv'\n"
                         "hosts = [{count = 1, region = 'a'}, {count = 1, region = 'b'}]");
    for (size_t i = 0; i < COUNT_OF(MATRICES); i++) {
        write_file("rates.csv", MATRICES[i][0]);
        expect_contains(shell_output("sim --scenario plan.toml --explain | tr -s ' '"), MATRICES[i][1]);
    }
    write_file("rates.csv", "from,a,b\na,,16\nb,16,\n");
    expect_contains(shell_output("sim --scenario plan.toml --explain"), "can take less than 1 s");
    cr_expect_str_eq(shell_output("ls"), "plan.toml\nrates.csv\n");
}

Test(planning_commands, a_heading_gives_its_unit_of_time_but_no_ordinary_word_does)
{
    static const char *const HEADINGS[][2] = {
        {"RTT (s)", " 2 s"}, {"rtt_us", " 2 µs"}, {"Round trips in s\n", " 2 s"}, {"min RTT to us", " 2 ms"}};
    write_file("plan.toml", AVERAGING "params = {num_peers = 2}\nnetwork.rtt_matrix = 'rtt.csv'\n"
                                      "hosts = [{count = 1, region = 'us'}, {count = 1, region = 'eu'}]");
    for (size_t i = 0; i < COUNT_OF(HEADINGS); i++) {
        write_file("rtt.csv", arena_print(&test_arena, "%s,us,eu\nus,,2\neu,,\n", HEADINGS[i][0]));
        expect_contains(shell_output("sim --scenario plan.toml --explain"), HEADINGS[i][1]);
    }
}

Test(planning_commands, results_show_gives_each_note_a_line)
{
    write_file("plan.toml", AVERAGING "params = {num_peers = 4, num_parameters = '1M'}\nhosts = [{count = 1, region = "
                                      "'a'}, {count = 1, region = 'b'}]");
    const char *notes = shell_output("sim --scenario plan.toml >/dev/null; results show | sed -n '/^notes/,/^$/p'");
    cr_expect(strstr(notes, "\n  ") && !strchr(notes, '?'), "%s", notes);
}

Test(planning_commands, a_sweep_chooses_by_cost_or_by_a_group_and_a_run_ends_with_advice)
{
    write_file("plan.toml", PRICED_PAIR);
    expect_contains(
        shell_output("sim --scenario plan.toml --sweep compression=none,float16 --best cost_per_useful_hour"),
        "*  float16");
    expect_contains(shell_output("sim --scenario plan.toml --sweep compute_time=9,90 --best group_b_utilization"),
                    "*  90");
    const char *summary = shell_output("sim --scenario plan.toml --compute_time 8s");
    expect_contains(summary, "% in all-reduces");
    expect_contains(summary, "What would help most: sending less");
    expect_contains(summary, "Traffic is 9");
    // The recorded scenario gives the same run.
    const char *fingerprint =
        text_at(shell_json("sim --scenario plan.toml --stock --set links.0.reverse_throughput=1e8 --db one.db --json"),
                "fingerprint");
    write_file("again.toml", text_at(shell_json("results show 1 --db one.db --json"), "effective_scenario"));
    cr_expect_str_eq(text_at(shell_json("sim --scenario again.toml --json"), "fingerprint"), fingerprint);
}

Test(planning_commands, help_gives_meanings_and_no_far_fetched_name_is_suggested)
{
    for (int i = 0; text_choice_at(WORKLOAD_NAMES, i).data; i++)
        for (const struct field *field = WORKLOADS[i]->params; field->name; field++)
            cr_expect(field->help || field->type == FIELD_OTHER, "%s has no help", field->name);
    expect_contains(shell_output("sim --preset averaging_16peers --help"), "local work before each step");
    expect_refusal(2, "sim --preset averaging_16peers --set network.trt=1", "did you mean \"rtt\"");
    cr_expect_null(strstr(shell("sim --preset averaging_16peers --budget 100").errors, "did you mean"));
    cr_expect_null(strstr(shell("sim --preset averaging_16peers --price 3").errors, "--trace"));
    expect_refusal(2, "sim --preset dht_32peers --db ''", "--db: the value is empty");
    expect_refusal(2, "sim --preset dht_32peers --profile ''", "the value is empty");
    expect_refusal(2, "sim --preset dht_32peers --stock", "averaging and training workloads only");
}
