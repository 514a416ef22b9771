// Tests how close the averaging workload's all-reduces come to their bound, and that bound against closed forms.
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

TestSuite(planned_run, .fini = expect_no_leaks);

// Each peer has 1 MB to average, unless the parameters say otherwise.
static const json_t *simulate(unsigned peers, const char *params, const char *tables)
{
    const json_t *run = run_scenario(&SIM_BACKEND,
                                     "workload = 'averaging'\npayload = 'shadow'\n%s\n[params]\nnum_peers = %u\n"
                                     "target_group_size = %u\nspawn_dtime = 0\n%s\n%s\n%s",
                                     tables, peers, peers, strstr(params, "num_rounds") ? "" : "num_rounds = 2",
                                     strstr(params, "num_parameters") ? "" : "num_parameters = 5e5", params);
    cr_assert_str_eq(text_at(run, "status"), "ok", "%s", json_text_at(run, "error"));
    cr_expect_eq(number_at(run, "metrics.step_success_rate"), 1);
    return run;
}

#define LINK(a, b, rate) "{between = ['" a "', '" b "'], rtt = '20 ms', bandwidth = '" rate "'}"

static const struct {
    unsigned peers;
    double bound_s;
    const char *tables;
} NETWORKS[] = {
    // Each member's own copy.
    {4, 4, "hosts = [{count = 1, downlink = '2 Mbit/s'}]"},
    // 2 (n - 1) copies over all uplinks.
    {5, 3.2, "network.uplink = '4 Mbit/s'"},
    // Two reducers take in the four others' copies, and two of each other's.
    {6, 6,
     "network = {uplink = '4 Mbit/s', downlink = '4 Mbit/s'}\nhosts = [{count = 2}, {count = 4, reachable = false}]"},
    // A helper takes the sums off the others.
    {6, 2, "hosts = [{count = 5, uplink = '4 Mbit/s'}, {count = 1, auxiliary = true}]"},
    // One copy each way between two sites.
    {6, 4, "hosts = [{count = 3, region = 'a'}, {count = 4, region = 'b'}]\nlinks = [" LINK("a", "b", "4 Mbit/s") "]"},
    // The same where only the bottleneck tells the sites apart.
    {6, 4,
     "network.rtt = '20 ms'\nhosts = [{count = 3, region = 'a'}, {count = 4, region = 'b'}]\nlinks = [" LINK(
         "a", "b", "4 Mbit/s") "]"},
    // A site where nobody can be dialed sends every copy.
    {6, 12,
     "hosts = [{count = 3, region = 'a'}, {count = 3, region = 'b', reachable = false}, {count = 1, region = 'a'}]\n"
     "links = [" LINK("a", "b", "4 Mbit/s") "]"},
    // Two copies each way over the three links of three sites.
    {6, 4,
     "hosts = [{count = 2, region = 'a'}, {count = 2, region = 'b'}, {count = 3, region = 'c'}]\n"
     "links = [" LINK("a", "b", "2 Mbit/s") "," LINK("a", "c", "2 Mbit/s") "," LINK("b", "c", "4 Mbit/s") "]"},
    // A member that cannot be dialed is no bridge between the other two.
    {3, 8,
     "hosts = [{count = 1, region = 'a'}, {count = 1, region = 'b'}, {count = 1, region = 'c', reachable = false},"
     " {count = 1, region = 'a'}]\n"
     "links = [" LINK("a", "b", "2 Mbit/s") "," LINK("a", "c", "1 Gbit/s") "," LINK("b", "c", "1 Gbit/s") "]"},
};

Test(planned_run, the_bound_has_its_closed_form_and_a_second_step_comes_close_to_it)
{
    for (size_t i = 0; i < COUNT_OF(NETWORKS); i++) {
        const json_t *run = simulate(NETWORKS[i].peers, "", NETWORKS[i].tables);
        double bound_s = number_at(run, "metrics.allreduce_bound_s"),
               time_s = number_at(run, "metrics.steady_allreduce_s");
        cr_expect_float_eq(bound_s, NETWORKS[i].bound_s, 1e-3, "network %zu: %g s", i, bound_s);
        cr_expect(time_s >= bound_s && time_s < 1.25 * bound_s, "network %zu: %g s; %s", i, time_s,
                  text_at(run, "notes"));
        cr_expect_eq(number_at(run, "metrics.failures_cancelled"), 0);
    }
}

Test(planned_run, a_host_with_a_slow_processor_gets_less_to_reduce)
{
    const char *tables = "hosts = [{count = 1, profile = {cores = 1, quantile_8bit_rate = '20 MB/s'}}]";
    const char *params = "num_parameters = 2e7\ncompression = 'quantile_8bit'\n";
    double flat_s = number_at(simulate(6, arena_print(&test_arena, "%splan = 'flat'", params), tables),
                              "metrics.steady_allreduce_s");
    const json_t *run = simulate(6, params, tables);
    expect_contains(text_at(run, "notes"), "limited by the processor of peer 0");
    cr_expect_lt(number_at(run, "metrics.steady_allreduce_s"), 0.7 * flat_s);
}

Test(planned_run, a_stated_bandwidth_counts_until_the_group_has_measured)
{
    const char *honest = "hosts = [{count = 1, uplink = '1 Gbit/s', bandwidth = '1 Gbit/s'}, "
                         "{count = 5, uplink = '4 Mbit/s', bandwidth = '4 Mbit/s'}]";
    const char *wrong = "hosts = [{count = 1, uplink = '1 Gbit/s', bandwidth = '4 Mbit/s'}, "
                        "{count = 5, uplink = '4 Mbit/s', bandwidth = '1 Gbit/s'}]";
    cr_expect_lt(number_at(simulate(6, "plan = 'flat'", honest), "metrics.steady_allreduce_s"), 2.5);
    cr_expect_gt(number_at(simulate(6, "plan = 'flat'", wrong), "metrics.steady_allreduce_s"), 3.2);
    cr_expect_lt(number_at(simulate(6, "", wrong), "metrics.steady_allreduce_s"), 2.5);
}

// The steps begin every 100 s or so, and the fault comes between the second and the third.
static double step_after_slowdown_s(unsigned peers, unsigned victim, const char *tables, unsigned rounds)
{
    const char *faults =
        arena_print(&test_arena, "%s\nfaults = [{kind = 'slow', peers = '%u', at = 250, duration = 1e6, factor = 10}]",
                    tables, victim);
    double sums_s[2];
    for (unsigned i = 0; i < 2; i++) {
        const char *params = arena_print(&test_arena, "compute_time = 100\nnum_rounds = %u", rounds - i);
        sums_s[i] = (rounds - i) * number_at(simulate(peers, params, faults), "metrics.mean_allreduce_time_s");
    }
    return sums_s[0] - sums_s[1];
}

Test(planned_run, the_second_step_after_a_link_falls_to_a_tenth_is_near_the_new_bound)
{
    const struct {
        unsigned peers, victim;
        double bound_s;
        const char *tables;
    } cases[] = {
        {8, 3, 10, "network = {uplink = '8 Mbit/s', downlink = '8 Mbit/s'}"},
        {8, 0, 14 / 8.25,
         "network = {uplink = '8 Mbit/s', downlink = '8 Mbit/s'}\nhosts = [{count = 1, uplink = '100 Mbit/s', downlink "
         "= '100 Mbit/s'}]"},
        {6, 4, 4,
         "network = {uplink = '20 Mbit/s', downlink = '20 Mbit/s'}\nhosts = [{count = 3, region = 'a'}, {count = 4, "
         "region = 'b'}]\nlinks = [" LINK("a", "b", "10 Mbit/s") "]"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        double time_s = step_after_slowdown_s(cases[i].peers, cases[i].victim, cases[i].tables, 4);
        cr_expect(time_s > cases[i].bound_s && time_s < 1.5 * cases[i].bound_s, "case %zu: %g s", i, time_s);
    }
}

Test(planned_run, an_auxiliary_host_that_cannot_reduce_is_refused)
{
    shell_enter();
    write_file("a.toml", "workload = 'averaging'\nhosts = [{count = 1, auxiliary = true, reachable = false}]");
    expect_refusal(2, "sim --scenario a.toml", "must be reachable");
    write_file("a.toml", "workload = 'averaging'\nparams.num_peers = 3\nhosts = [{count = 2, auxiliary = true}]");
    expect_refusal(2, "sim --scenario a.toml", "two peers that are not auxiliary");
    expect_refusal(2, "sim --preset averaging_16peers --plan ring", "auto, flat");
    shell_leave();
}
