// Tests `sim` and `real` from the command line.
#include "tests/support/shell.h"

#include <unistd.h>

TestSuite(command, .init = shell_enter, .fini = shell_leave);

#define SMALL "--num_clients 3 --num_experts 2 --hid_dim 64 --num_batches_per_client 2"

static double count_runs(const char *condition)
{
    return number_at(shell_json("results query --json \"select count(*) as n from runs where %s\"", condition), "n");
}

Test(command, a_run_prints_a_table_and_lands_in_the_database_with_all_that_repeats_it)
{
    expect_contains(shell_output("sim --scenario dht_32peers.toml --num-peers=40 --seed 7 --set network.rtt=50ms"),
                    "get_success_rate    100%");
    const json_t *run = shell_json("results show 1 --json");
    cr_assert(number_at(run, "seed") == 7 && number_at(run, "params.num_peers") == 40);
    cr_assert_eq(json_number_value(json_object_get(at(run, "params"), "network.rtt")), 0.05);
    cr_assert_str_eq(text_at(run, "command"),
                     "sim --scenario dht_32peers.toml --num-peers=40 --seed 7 --set network.rtt=50ms");
    cr_assert(*text_at(run, "git_commit") && strstr(text_at(run, "machine"), "core") &&
              json_array_size(at(run, "samples.get_s")) == 8);
    const json_t *again = shell_json("eval \"$(results show 1 | tail -1 | sed 's|\\./run ||g') --json\"");
    cr_assert_str_eq(text_at(again, "fingerprint"), text_at(run, "fingerprint"));
    cr_assert_eq(number_at(again, "run_id"), 2);
}

Test(command, bad_input_exits_with_2_and_records_nothing)
{
    write_file("bad.toml", "workload = 'dht'\n[params]\nnum_pears = 3\n");
    static const char *const CASES[][2] = {
        {"sim", "--preset"},
        {"sim --scenario bad.toml", "bad.toml:3"},
        {"sim --scenario missing.toml", "no such file"},
        {"sim --preset dht_32peer", "did you mean \"dht_32peers\""},
        {"sim --preset dht_32peers --num_pears 3", "did you mean \"--num_peers\""},
        {"sim --preset dht_32peers --jsno", "did you mean \"--json\""},
        {"sim --preset dht_32peers --num_peers", "needs a value"},
        {"sim --preset dht_32peers --set network.rt=5ms", "did you mean \"rtt\""},
        {"sim --preset dht_32peers --sweep num_peers=8,1", "out of range"},
        {"sim --preset dht_32peers --repeat 0", "--repeat"},
        {"sim --preset dht_32peers --device cpu", "belongs to `real`"},
        {"sim --preset dht_32peers --trace no/such/folder.json", "no/such/folder.json"},
        {"sim --preset dht_32peers --num_peers 900000000", "TiB of memory"},
        {"real --preset nop --batch_size 1000000", "of memory"},
        {"real --preset nop --max_batch_size 5", "would refuse"},
        {"real --preset nop --security tls", "noise"},
        {"CUDA_VISIBLE_DEVICES= real --preset nop " SMALL " --device cuda", "cuda"},
        {"ulimit -n 256; real --preset dht_1024peers", "open files"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_refusal(2, CASES[i][0], CASES[i][1]);
    cr_assert_neq(access("results.db", F_OK), 0);
}

Test(command, a_missed_expectation_exits_with_1_and_is_recorded)
{
    expect_refusal(1, "APIARY_DB=other.db sim --preset dht_32peers --set 'expect.join_time_s=< 1 ms'",
                   "expected join_time_s < 1 ms");
    cr_assert_str_eq(text_at(shell_json("results show --db other.db --json"), "status"), "failed");
}

Test(command, the_real_server_answers_rightly_in_a_process_of_its_own)
{
    static const char *const CASES[] = {"ffn_forward --batch_size 20000", "ffn_small_batch --security none",
                                        "nop --batch_size 300", "default --batch_size 9000",
                                        "ffn_small_batch_512clients --expert_cls det_dropout"};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const json_t *run = shell_json("real --preset %s " SMALL " --device cpu --json", CASES[i]);
        cr_expect_eq(number_at(run, "metrics.samples"), 6 * number_at(run, "params.batch_size"));
        cr_expect(number_at(run, "metrics.checked_replies") >= (i < 3 ? 6 : 1) &&
                  number_at(run, "metrics.failed_requests") == 0);
        cr_expect(number_at(run, "metrics.server_startup_s") > 0 && strstr(text_at(run, "device"), "cpu"));
        cr_expect_str_eq(text_at(run, "security"), i == 1 ? "none" : "noise");
    }
}

Test(command, real_restarts_its_server)
{
    write_file("s.toml", "workload = 'throughput'\nparams = {backprop = false, num_clients = 2, hid_dim = 16, "
                         "batch_size = 4, num_batches_per_client = 1e9, duration = '3 s'}\n"
                         "faults = [{kind = 'restart', peers = '0', at = '200 ms', duration = '100 ms'}]");
    const json_t *run = shell_json("real --scenario s.toml --json");
    cr_assert(number_at(run, "metrics.peers_struck") == 1 && number_at(run, "metrics.failed_requests") >= 1);
    cr_assert_gt(number_at(run, "metrics.serve_time_s"), 0.4, "replies came after the restart");
}

Test(command, many_peers_make_do_with_few_descriptors)
{
    const json_t *run = shell_json("ulimit -n 1024; real --preset dht_32peers --num_peers 128 --json");
    cr_assert(number_at(run, "metrics.store_success_rate") == 1 && number_at(run, "metrics.get_success_rate") == 1);
    cr_assert_eq(number_at(run, "metrics.client_peers"), 0);
}

// Starts the command in a process group of its own, as a terminal would, and waits until it has that many processes.
#define START(command, processes)                                                                                      \
    "set -m\n" command " & group=$!\nuntil (($(pgrep -c -g $group) >= " processes ")); do sleep 0.02; done\n"

Test(command, ctrl_c_records_what_was_measured_and_leaves_no_process)
{
    struct shell_result result =
        shell(START("real --preset nop " SMALL " --batch_size 8 --num_batches_per_client 1e9 >table",
                    "3") "sleep 2; kill -INT -- -$group; wait $group; echo $? $(pgrep -c -g $group)");
    cr_assert_str_eq(result.output, "130 0\n");
    const json_t *run = shell_json("results show --json");
    cr_assert(strcmp(text_at(run, "status"), "interrupted") == 0 && number_at(run, "metrics.samples") > 0);
    result = shell(
        START("sim --preset dht_100k >table", "2") "kill -TERM $group; wait $group; echo $? $(pgrep -c -g $group)");
    cr_assert_str_eq(result.output, "143 0\n");
    cr_assert_eq(count_runs("status = 'interrupted'"), 2);
}

Test(command, a_server_that_dies_fails_the_run)
{
    struct shell_result result =
        shell(START("real --preset nop " SMALL " --batch_size 8 --num_batches_per_client 1e9 >table",
                    "3") "kill -KILL $(pgrep -P $(pgrep -P $group)); wait $group; echo $? $(pgrep -c -g $group)");
    cr_assert_str_eq(result.output, "1 0\n");
    cr_assert_eq(count_runs("status = 'failed'"), 1);
}

Test(command, a_terminal_gets_a_progress_bar_and_a_long_run_says_how_to_shorten_it)
{
    const char *screen = shell_output("script --quiet --command 'real --preset nop " SMALL
                                      " --batch_size 8 --num_batches_per_client 1e9 --duration 2s' /dev/null");
    expect_contains(screen, "serve [");
    expect_contains(screen, "samples/s");
    expect_contains(screen, " left");
    expect_contains(
        shell(START("real --preset ffn_forward --num_batches_per_client 1e5 --num_clients 2 --device cpu 2>said",
                    "3") "until grep -q shortens said; do sleep 0.02; done; kill -INT $group; wait; cat said")
            .output,
        "--num_batches_per_client 1");
}

#define GRID "sim --preset dht_32peers --sweep num_peers=8,60 --sweep network.rtt=30ms,10ms --repeat 2"

Test(command, a_sweep_gives_the_same_results_at_any_number_of_jobs_and_marks_the_best)
{
    const char *table = shell_output(GRID " --jobs 1 --db one.db");
    cr_assert_str_eq(shell_output(GRID " --jobs 5 --db five.db"), table);
    expect_contains(table, "\n*  8          10ms         2/2");
    const char *rows = shell_output("results query --csv --db one.db 'select id, seed, fingerprint from runs'");
    cr_assert_str_eq(shell_output("results query --csv --db five.db 'select id, seed, fingerprint from runs'"), rows);
    expect_contains(rows, "\n8,2,");
    cr_assert_str_eq(shell_output(GRID " --json | cut -c1-10 | uniq -c | xargs"), "8 {run_id:\n");
}

Test(command, a_sweep_that_was_cut_off_resumes_and_one_that_was_finished_starts_anew)
{
    // The small runs end long before the large ones.
#define UNEVEN "sim --preset dht_32peers --sweep num_peers=8,9,1500,1501,1502 --jobs 1"
    shell(START(UNEVEN " --json >first",
                "2") "until (($(wc -l <first) >= 2)); do sleep 0.01; done; kill -KILL $group; wait");
    double before = count_runs("true");
    cr_assert(before >= 2 && before < 5);
    expect_contains(shell(UNEVEN).errors, "come from an earlier start");
    cr_assert(count_runs("true") == 5 && count_runs("status = 'ok'") == 5);
    shell_output("for round in 1 2; do sim --preset dht_32peers --repeat 2; done");
    cr_assert_eq(count_runs("true"), 9);
}

static size_t count_events(const json_t *events, const char *phase)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(events); i++)
        count += strcmp(text_at(json_array_get(events, i), "ph"), phase) == 0;
    return count;
}

Test(command, a_trace_has_a_track_for_each_peer_and_an_arrow_for_each_call)
{
    for (int i = 0; i < 2; i++) {
        const char *program = i ? "real" : "sim";
        const json_t *trace =
            shell_json("%s --preset nop " SMALL " --batch_size 8 --trace t.json >table && cat t.json", program);
        const json_t *events = json_is_array(trace) ? trace : at(trace, "traceEvents");
        cr_expect(count_events(events, "s") == 9 && count_events(events, "f") == 9,
                  "%s: a greeting and two requests for each client", program);
        expect_contains(shell_output("cat t.json"), "peer 3");
        cr_expect_not(strstr(
            shell_output("%s --preset dht_32peers --trace t.json --trace_peers 1-2 >table && grep '\"M\"' t.json",
                         program),
            "peer 3"));
    }
}

Test(command, help_and_the_list_of_presets)
{
    expect_contains(shell_output("sim --list"), "dht_100k");
    expect_contains(shell_output("sim --preset dht_10k --help"), "--num_peers 32");
    expect_contains(shell_output("real dht put --help"), "--lifetime");
    expect_contains(shell_output("results compare --help"), "--fail-if-worse");
}
