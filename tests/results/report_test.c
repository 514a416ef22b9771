// Tests of what `results report` puts into its page. tests/interop/test_5_report.py looks at the page in a browser.
#include "tests/support/shell.h"

TestSuite(report, .init = shell_enter, .fini = shell_leave);

#define AVERAGING "sim --preset averaging_16peers --num_peers 2 --num_rounds 1 --hid_size 4"

// Returns the data of the first chart with that caption.
static const json_t *chart_of(const char *html, const char *caption)
{
    const char *opening = arena_print(&test_arena, "%s</figcaption><script type=application/json>", caption);
    const char *start = strstr(html, opening);
    cr_assert(start, "there is no chart \"%s\"", caption);
    start += strlen(opening);
    write_file("chart.json", arena_text(&test_arena, span_of(start, (size_t)(strstr(start, "</script>") - start))));
    return shell_json("cat chart.json");
}

Test(report, has_its_charts_with_units_and_needs_nothing_else)
{
    shell_output(
        "sim --preset dht_32peers --sweep network.rtt=1ms,20ms --sweep num_peers=8,16 --best join_time_s && for "
        "program in sim real; do $program --preset dht_32peers; done && " AVERAGING);
    const char *html = shell_output("results report && cat report.html");
    cr_expect_eq(number_at(chart_of(html, "join_time_s by network.rtt"), "runs.3.settings.num_peers"), 16);
    cr_expect(json_array_size(at(chart_of(html, "on the line they agree"), "scenarios.dht_32peers")) > 3);
    cr_expect_str_eq(text_at(chart_of(html, "get_s"), "x.unit"), "s");
    cr_expect_str_eq(text_at(chart_of(html, "store_experts_per_s"), "y.unit"), "1/s");
    cr_expect_eq(json_array_size(at(chart_of(html, "7: sim averaging_16peers"), "bars")), 4);
    static const char *const EXPECTED[] = {"\"network.rtt\": \"s\"", "network.rtt=20 ms num_peers=16",
                                           "data-module=vega-view>", "UW Interactive Data Lab",
                                           "Mike Bostock",           "default-src 'none'"};
    for (size_t i = 0; i < COUNT_OF(EXPECTED); i++)
        cr_expect(strstr(html, EXPECTED[i]), "%s", EXPECTED[i]);
    cr_assert(!strstr(html, " src=") && !strstr(html, "sourceMappingURL"));
    expect_refusal(2, "results report results.db", "the database itself");
}

Test(report, a_sweep_has_its_values_under_any_spelling_of_its_key)
{
    static const char *const CASES[][3] = {
        {"--sweep min_matchmaking_time=2s,500ms", "averaging_expiration", "[2, 0.5]"},
        {"--sweep params.min-matchmaking-time=2,3", "averaging_expiration", "[2, 3]"},
        {"--min_matchmaking_time 9s --sweep averaging_expiration=2,3", "averaging_expiration", "[2, 3]"},
        {"--sweep random_seed=5,7", "seed", "[5, 7]"},
        {"--sweep params.num-layers=1,2", "num_layers", "[1, 2]"},
        {"--sweep network.tcp-window=1MB,2MiB", "network.tcp_window", "[1000000, 2097152]"},
        {"--sweep stall_timeout=1min,1h", "stall_timeout", "[60, 3600]"},
        {"--sweep profile=t4,a100", "profile", "[\"t4\", \"a100\"]"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *html = shell_output("rm -f results.db; " AVERAGING " %s >table; results report -", CASES[i][0]);
        const json_t *chart = chart_of(html, arena_print(&test_arena, " by %s", CASES[i][1]));
        const json_t *expected = shell_json("echo '%s'", CASES[i][2]);
        for (size_t run = 0; run < 2; run++)
            cr_expect(json_equal(json_object_get(at(json_array_get(at(chart, "runs"), run), "settings"), CASES[i][1]),
                                 json_array_get(expected, run)),
                      "%s", CASES[i][0]);
    }
    shell_output(AVERAGING
                 " --min_matchmaking_time 2s && results list --json --param min_matchmaking_time=2s | grep -c .");
    expect_refusal(2, AVERAGING " --sweep min_matchmaking_time=1,2 --sweep params.averaging_expiration=3,4", "twice");
}

Test(report, reads_the_second_names_that_earlier_versions_recorded)
{
    write_file("run.json", "{\"backend\": \"sim\", \"workload\": \"w\", \"status\": \"ok\", \"metrics\": {\"m\": 1}, "
                           "\"swept\": \"min_matchmaking_time\", \"params\": {\"averaging_expiration\": 5}}\n");
    const char *html = shell_output("results import run.json && results report -");
    cr_assert_eq(number_at(chart_of(html, "m by averaging_expiration"), "runs.0.settings.averaging_expiration"), 5);
}
