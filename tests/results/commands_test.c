// Tests of the subcommands of `results`, and of the Mann-Whitney U test.
#include "results/mann_whitney.h"
#include "tests/support/shell.h"

TestSuite(results, .init = shell_enter, .fini = shell_leave);

#define SMALL "sim --preset dht_32peers --num_peers 12 --num_experts 32"

static double p_of(size_t count, size_t offset, size_t divisor)
{
    struct samples a = {0}, b = {0};
    for (size_t i = 0; i < count; i++) {
        size_t first = i / divisor, second = (i + offset) / divisor;
        samples_add(&a, (double)first);
        samples_add(&b, (double)second);
    }
    double p = mann_whitney_p(&a, &b);
    samples_free(&a);
    samples_free(&b);
    return p;
}

Test(mann_whitney, gives_the_known_probabilities)
{
    cr_expect_float_eq(p_of(4, 4, 1), 2.0 / 70, 1e-12, "two of the ways to draw four of eight are as lopsided");
    cr_expect_float_eq(p_of(5, 5, 5), 2.0 / 252, 1e-12, "ties within each set change nothing");
    cr_expect_eq(p_of(6, 0, 1), 1);
    cr_expect_eq(p_of(100, 0, 1000), 1);
    // From SciPy's mannwhitneyu.
    cr_expect_float_eq(p_of(40, 6, 2), 0.03287665, 1e-6);
}

Test(results, list_filters)
{
    shell_output(SMALL
                 " --sweep network.rtt=10ms,20ms --repeat 2 --label x && real --preset dht_32peers --num_peers 4");
    static const char *const CASES[][2] = {{"", "1 2 3 4 5"},
                                           {"--backend real", "5"},
                                           {"--label x --limit 3", "2 3 4"},
                                           {"--param network.rtt=20ms", "3 4"},
                                           {"--runs 1,4-5 --status ok", "1 4 5"},
                                           {"--since 2999-01-01", ""},
                                           {"--param num_peers=4 --workload dht", "5"}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        cr_expect_str_eq(shell_output("results list %s | tail -n +2 | cut -d' ' -f1 | xargs echo -n", CASES[i][0]),
                         CASES[i][1]);
    expect_refusal(2, "results list --lable x", "did you mean \"--label\"");
    expect_refusal(2, "results lst", "did you mean \"list\"");
    expect_refusal(2, "results show 77", "no run 77");
}

Test(results, query_changes_nothing)
{
    shell_output(SMALL);
    const char *before = shell_output("sha256sum *");
    static const char *const STATEMENTS[] = {
        "delete from runs",       "drop table metrics",       "select 1; update runs set seed = 5",
        "attach 'new.db' as new", "vacuum into 'copy.db'",    "pragma user_version = 5",
        "pragma query_only = 0",  "pragma journal_mode = wal"};
    for (size_t i = 0; i < COUNT_OF(STATEMENTS); i++)
        expect_refusal(2, arena_print(&test_arena, "results query \"%s\"", STATEMENTS[i]), "read-only");
    expect_refusal(2, "results query 'select * from metric'", "no such table");
    cr_assert_str_eq(shell_output("sha256sum *"), before);
}

Test(results, the_queries_of_the_manual_give_rows)
{
    shell_output(
        "sim --preset dht_32peers --sweep num_peers=8,32 --repeat 2 --label before && real --preset dht_32peers "
        "--label after &&"
        "sim --preset example_partition && { sim --preset nop --num_clients 2 --set 'expect.samples=< 1' || true; }");
    const char *manual = shell_output("cat " SOURCE_DIR "/docs/results.md");
    size_t count = 0;
    for (const char *start = manual; (start = strstr(start, "```sql\n")); count++) {
        start += strlen("```sql\n");
        const char *sql = arena_text(&test_arena, span_of(start, (size_t)(strstr(start, "```") - start)));
        write_file("query.sql", sql);
        cr_expect(*shell_output("results query --json \"$(cat query.sql)\""), "no rows for:\n%s", sql);
    }
    cr_assert_eq(count, 10);
}

Test(results, compare_gives_differences_ratios_and_a_gate)
{
    shell_output(SMALL " --repeat 5 --label near --set network.rtt=10ms && " SMALL
                       " --repeat 5 --label far --set network.rtt=20ms &&" SMALL
                       " --repeat 5 --label again --set network.rtt=10ms");
    const json_t *pair = shell_json("results compare near far --json"), *join = at(pair, "metrics.join_time_s");
    cr_assert(json_object_size(at(pair, "differences")) == 1 &&
              number_at(json_object_get(at(pair, "differences"), "network.rtt"), "1") == 0.02);
    cr_assert_float_eq(number_at(join, "ratio"), 2, 0.1);
    cr_assert(number_at(join, "ratio_low") <= number_at(join, "ratio") &&
              number_at(join, "ratio") <= number_at(join, "ratio_high"));
    cr_assert(number_at(join, "p") < 0.01 && strcmp(text_at(join, "verdict"), "worse") == 0);
    expect_refusal(1, "results compare near far --fail-if-worse 5%", "worse than A by more than 5%");
    expect_refusal(1, "results compare 1 6 --fail-if-worse 5%", "worse");
    expect_contains(shell_output("results compare far near --fail-if-worse 5%%"), "better");
    shell_output("results compare near again --fail-if-worse 0%% && results compare near far --fail-if-worse 5%% "
                 "--metric '*_rate'");
    expect_refusal(2, "results compare near nowhere", "nowhere");
    expect_refusal(2, "results compare near far --fail-if-worse 5% --metric speed", "no metric");
    expect_refusal(1, SMALL " --label broken --set 'expect.gets=< 1'; results compare near broken --fail-if-worse 5%",
                   "did not end well");
}

Test(results, compare_pairs_like_with_like_and_warns_of_other_machines)
{
    shell_output("for program in sim real; do $program --preset dht_32peers --sweep num_peers=4,6; done");
    cr_assert_str_eq(shell_output("results compare sim real | grep ^== | grep -o 'num_peers=.'"),
                     "num_peers=4\nnum_peers=6\n");
    write_file("runs.json", "{\"backend\": \"real\", \"workload\": \"w\", \"status\": \"ok\", \"git_commit\": "
                            "\"aaaa11\", \"machine\": \"one\", \"metrics\": {\"x_per_s\": 2}}\n"
                            "{\"backend\": \"real\", \"workload\": \"w\", \"status\": \"ok\", \"git_commit\": "
                            "\"bbbb22\", \"machine\": \"two\", \"metrics\": {\"x_per_s\": 3}}\n");
    struct shell_result result = shell("results import runs.json && results compare aaaa commit:bbbb22");
    expect_contains(result.errors, "the machines differ:\n  A: one\n  B: two");
    expect_contains(result.output, "better");
}

Test(results, merge_and_import_add_each_run_once_and_whole)
{
    shell_output(SMALL " --db a.db --repeat 2 && " SMALL " --db b.db --label b");
    expect_contains(shell("results merge a.db b.db").errors, "added 3 runs");
    expect_contains(shell("results merge b.db a.db results.db").errors, "added 0 runs");
    expect_contains(shell("results export --json | results import --db c.db").errors, "added 3 runs");
    cr_assert_str_eq(shell_output("results export --json --db c.db"), shell_output("results export --json"));
    json_t *copy = shell_json("results show 3 --json"), *original = shell_json("results show 1 --json --db b.db");
    json_object_set_new(copy, "run_id", json_integer(1));
    cr_assert(json_equal(copy, original));
    expect_refusal(2, "results merge a.db missing.db --db d.db", "nothing was added");
    expect_refusal(2, "{ results export --json; echo '{\"backend\": 1}'; } | results import --db d.db", ":4:");
    cr_assert_str_eq(shell_output("results export --json --db d.db"), "");
}

Test(results, a_label_stays_text_in_sql_html_and_csv)
{
    shell_output(SMALL " --label '</script><b>' && " SMALL " --label \"'; drop table runs\" && " SMALL
                       " --label '=1+1' && " SMALL " --label $'a,\"b\"\\n\\e[2J'");
    cr_assert_eq(number_at(shell_json("results list --json --label \"'; drop table runs\""), "run_id"), 2);
    const char *csv = shell_output("results export"), *html = shell_output("results report -");
    expect_contains(csv, ",'=1+1,");
    expect_contains(csv, ",\"a,\"\"b\"\"\n");
    expect_contains(html, "&#60;/script&#62;&#60;b&#62;");
    expect_contains(html, "\\u003c/script>\\u003cb>");
    cr_assert(!strstr(html, "<b>") && !strchr(shell_output("results list; results show 4"), '\033'));
}

Test(results, show_names_the_programs_as_they_were_started)
{
    shell_output(SMALL " && ln -s \"$(dirname \"$(command -v results)\")\" 'my bin'");
    expect_contains(shell_output("results show"), "\n  sim --scenario <(results show 1 ");
    expect_contains(shell_output("(exec -a './run results' results show)"),
                    "\n  ./run sim --scenario <(./run results ");
    expect_contains(shell_output("PATH=/none; eval \"$('my bin/results' show | /usr/bin/tail -1)\""), "run 2: ");
}
