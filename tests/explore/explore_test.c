// Tests `sim explore` from the command line. tests/checks/plant_bugs.py shows that its checkers catch bugs.
#include "tests/support/shell.h"

TestSuite(explore, .init = shell_enter, .fini = shell_leave);

Test(explore, every_bug_that_it_has_found_stays_fixed)
{
    const json_t *result = shell_json("sim explore --json --scenario " SOURCE_DIR "/tests/explore/regressions/*.toml");
    cr_assert(number_at(result, "runs") > 1 && number_at(result, "violations") == 0);
}

Test(explore, its_seeds_draw_every_workload_and_shards_divide_them)
{
    const json_t *results = shell_json("echo [; sim explore --json --runs 160 --shard 0/2; echo ,\n"
                                       "sim explore --json --runs 160 --shard 1/2; echo ]");
    cr_assert(number_at(results, "0.runs") == 80 && number_at(results, "1.runs") == 80);
    const char *name;
    json_t *runs;
    cr_assert_gt(json_object_size(at(results, "0.workloads")), 1);
    json_object_foreach (at(results, "0.workloads"), name, runs)
        cr_expect_gt(json_number_value(runs) + number_at(results, arena_print(&test_arena, "1.workloads.%s", name)), 0,
                     "%s", name);
    cr_assert_gt(number_at(results, "0.rare_branches.dht: records go to a newcomer"), 0);
}

Test(explore, a_printed_scenario_replays_as_its_seed_ran)
{
    shell_output("sim explore --seed 7 --workload dht_trial --print >7.toml");
    const json_t *seeded = at(shell_json("sim explore --json --seed 7 --runs 1 --workload dht_trial"), "rare_branches");
    double reached = 0;
    const char *name;
    json_t *count;
    json_object_foreach ((json_t *)seeded, name, count)
        reached += json_number_value(count);
    cr_assert_gt(reached, 0);
    cr_assert(json_equal(seeded, at(shell_json("sim explore --json --scenario 7.toml"), "rare_branches")));
    cr_assert_not(json_equal(
        seeded, at(shell_json("sim explore --json --seed 8 --runs 1 --workload dht_trial"), "rare_branches")));
}

Test(explore, a_fault_that_never_heals_is_a_violation_with_its_command)
{
    write_file("cut off.toml", "workload = 'experts_trial'\n[[faults]]\nkind = 'partition'\npeers = '1'\n");
    struct shell_result result = shell("sim explore --scenario 'cut off.toml'");
    cr_assert_eq(result.status, 1);
    expect_contains(result.output, "breaks recovers");
    expect_contains(result.output, "sim explore --scenario 'cut off.toml'");
}

Test(explore, bad_input_is_refused_before_any_run)
{
    write_file("bad.toml", "workload = 'dht_trial'\n[params]\nstrom = 3\n");
    expect_refusal(2, "sim explore --scenario bad.toml", "did you mean \"storm\"");
    expect_refusal(2, "sim explore --workload dth", "did you mean \"dht\"");
    expect_refusal(2, "sim explore --rusn 5", "--runs");
    expect_refusal(2, "sim explore --runs 5 --scenario bad.toml", "do not apply");
    expect_refusal(2, "sim explore --for 3MB", "--for");
}
