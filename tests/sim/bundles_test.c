// Checks that an all-reduce takes as long with its parts bundled as it does part by part.
#include "tests/support/shell.h"

#include <math.h>

TestSuite(bundles, .init = shell_enter, .fini = shell_leave);

#define ONE_GROUP(params)                                                                                              \
    "workload = 'averaging'\n"                                                                                         \
    "params = {num_peers = 8, target_group_size = 8, num_rounds = 1, spawn_dtime = 0, plan = 'flat', " params "}\n"
#define ONE_SITE ONE_GROUP("num_parameters = 1e8") "network.uplink = '1 Gbit/s'\n"
#define TWO_SITES                                                                                                      \
    ONE_GROUP("num_parameters = 2e8, connections_per_peer = 8")                                                        \
    "hosts = [{count = 4, region = 'eu'}, {count = 5, region = 'us'}]\n"                                               \
    "links = [{between = ['eu', 'us'], rtt = '100 ms', bandwidth = '4 Gbit/s'}]\n"
#define FAULT(keys) "faults = [{peers = '2', at = '2 s', " keys "}]\n"

static double ratio(json_t *bundled, json_t *plain, const char *metric)
{
    return number_at(bundled, metric) / number_at(plain, metric);
}

// Returns the metrics of the bundled run.
static json_t *expect_agreement(const char *scenario)
{
    write_file("scenario.toml", scenario);
    json_t *bundled = at(shell_json("sim --scenario scenario.toml --json"), "metrics");
    json_t *plain = at(shell_json("sim --scenario scenario.toml --json --set part_by_part=true"), "metrics");
    static const char *const CLOSE[] = {"mean_allreduce_time_s", "total_time_s", "bytes_sent", "messages"};
    for (size_t i = 0; i < COUNT_OF(CLOSE); i++)
        cr_expect_leq(fabs(ratio(bundled, plain, CLOSE[i]) - 1), 0.02, "%s is %g times as large in:\n%s", CLOSE[i],
                      ratio(bundled, plain, CLOSE[i]), scenario);
    static const char *const EQUAL[] = {"steps", "partial_steps", "retried_steps", "diverged_steps",
                                        "most_connections"};
    for (size_t i = 0; i < COUNT_OF(EQUAL); i++)
        cr_expect_eq(number_at(bundled, EQUAL[i]), number_at(plain, EQUAL[i]), "%s in:\n%s", EQUAL[i], scenario);
    cr_expect_lt(ratio(bundled, plain, "events"), 0.9, "too little was bundled in:\n%s", scenario);
    return bundled;
}

Test(bundles, take_as_long_as_their_parts_in_a_row_and_side_by_side)
{
    expect_agreement(ONE_SITE);
    expect_agreement(TWO_SITES);
}

Test(bundles, a_crash_in_mid_flow_costs_the_same)
{
    cr_expect_eq(number_at(expect_agreement(ONE_SITE FAULT("kind = 'crash'")), "retried_steps"), 7);
    cr_expect_eq(number_at(expect_agreement(TWO_SITES FAULT("kind = 'crash'")), "retried_steps"), 7);
}

Test(bundles, a_freeze_a_partition_or_a_slow_host_in_mid_flow_costs_the_same)
{
    expect_agreement(ONE_SITE FAULT("kind = 'freeze'"));
    expect_agreement(ONE_SITE FAULT("kind = 'slow', factor = 3"));
    expect_agreement(TWO_SITES FAULT("kind = 'partition', duration = '3 s'"));
}

Test(bundles, are_left_out_where_parts_must_count_singly)
{
    write_file("scenario.toml", ONE_GROUP("num_parameters = 2e7"));
    static const char *const FLAGS[] = {"--atomic false", "--compression uniform_8bit"};
    for (size_t i = 0; i < COUNT_OF(FLAGS); i++)
        cr_expect_str_eq(text_at(shell_json("sim --scenario scenario.toml --json %s", FLAGS[i]), "fingerprint"),
                         text_at(shell_json("sim --scenario scenario.toml --json %s --set part_by_part=true", FLAGS[i]),
                                 "fingerprint"));
}
