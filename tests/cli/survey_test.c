// Tests `real survey` as a user runs it, on loopback. tests/validate/survey.py checks its figures on shaped links.
#include "tests/support/shell.h"

TestSuite(survey, .init = shell_enter, .fini = shell_leave);

// `first N ARGUMENTS` starts the first of N machines, and `other ARGUMENTS` is one more. `finish` waits for all.
#define QUICK "--calibration 0 --duration 50ms --max_bytes 1MB --output s.toml"
#define BY_HAND                                                                                                        \
    "await() { until grep -q \"$1\" said; do kill -0 $lead || exit 9; sleep 0.02; done; }\n"                           \
    "first() { : >said; timeout 100 real survey " QUICK " --host_maddrs /ip4/127.0.0.1/tcp/0 --machines \"$@\" "       \
    "2>said & lead=$!; await waiting; address=$(grep -o '/ip4/[^`]*' said); }\n"                                       \
    "other() { exec real survey --initial_peers $address \"$@\"; }\n"                                                  \
    "finish() { wait $lead; s=$?; wait; cat said >&2; exit $s; }\n"
#define LAUNCHER "export MASTER_ADDR=127.$(($$ / 65536 + 1)).$(($$ / 256 & 255)).$(($$ & 255)) MASTER_PORT=29500\n"

static void expect_simulated_peers(double count)
{
    const json_t *run = shell_json("sim --scenario s.toml --num_parameters 1000 --json");
    cr_expect(number_at(run, "params.num_peers") == count && number_at(run, "metrics.step_success_rate") == 1);
}

Test(survey, by_hand_it_writes_a_scenario_that_runs_with_any_names)
{
    expect_refusal(0,
                   BY_HAND "first 4 --name 007; other --name $'Z\\xc3\\xbc \"a\\\\b\"\\n#' & other --name ROOT &\n"
                           "await '3 of 4'; (other --name 007 --client_mode) || exit 8; finish",
                   "the others cannot dial 007-2");
    const char *text = shell_output("cat s.toml");
    expect_contains(text, "name = \"007\"\n");
    expect_contains(text, "name = \"Z\xc3\xbc \\u0022a\\u005cb\\u0022?#\"\n");
    expect_contains(text, "name = \"ROOT-2\"\n");
    expect_contains(strstr(text, "name = \"007-2\"\n"), "reachable = false");
    cr_expect_str_eq(shell_output("grep -c 'reachable' s.toml; grep -cE '^(up|down)link' s.toml"), "1\n10\n");
    expect_simulated_peers(4);
}

Test(survey, under_a_launcher_a_rank_that_never_arrives_is_left_out)
{
    expect_refusal(1,
                   LAUNCHER "export WORLD_SIZE=3; RANK=2 real survey --name third --rank_timeout 30s &\n"
                            "RANK=0 real survey " QUICK " --rank_timeout 4s; s=$?; wait $! || exit 8; exit $s",
                   "machine 2 of 3 (rank 1) did not arrive");
    expect_contains(shell_output("cat s.toml"), "name = \"third\"");
    expect_simulated_peers(2);
}

Test(survey, a_machine_that_dies_is_named_and_left_out)
{
    expect_refusal(1,
                   BY_HAND "first 3; other --name victim & victim=$!; await '2 of 3'; kill -STOP $victim\n"
                           "other & await '3 of 3'; kill -KILL $victim; finish",
                   "victim was lost");
    expect_contains(shell_output("cat s.toml"), "# Left out: victim was lost");
    expect_simulated_peers(2);
}

Test(survey, the_others_exit_when_the_first_is_stopped)
{
    expect_refusal(1, BY_HAND "first 3; other & second=$!; await '2 of 3'; kill $lead; wait $lead; wait $second",
                   "lost the first machine");
}

Test(survey, other_peers_take_no_part)
{
    expect_refusal(1,
                   BY_HAND ": >said; timeout 100 real dht --host_maddrs /ip4/127.0.0.1/tcp/0 >said & lead=$!\n"
                           "await ready; address=$(cut -d' ' -f2 said); (other); s=$?; kill $lead; wait; exit $s",
                   "that peer leads none");
}

Test(survey, bad_commands_are_refused)
{
    static const char *const CASES[][2] = {
        {"real survey", "give --machines N"},
        {"real survey --machines 1", "--machines"},
        {"real survey --machine 2", "did you mean \"--machines\""},
        {"real survey --machines 2 --output missing/s.toml", "cannot write"},
        {"real survey --machines 2 --no_listen", "must listen"},
        {"RANK=0 WORLD_SIZE=2 real survey", "--rendezvous HOST:PORT"},
        {"RANK=0 WORLD_SIZE=2 real survey --rendezvous localhost:1 --machines 3", "a launcher has started 2 ranks"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        expect_refusal(2, CASES[i][0], CASES[i][1]);
}
