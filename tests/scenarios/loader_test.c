// Tests the scenario loader: its error messages, the spellings that it accepts, and the docs' lists of keys.
#include "base/text.h"
#include "scenarios/loader/presets.h"
#include "scenarios/loader/sections.h"
#include "scenarios/workloads/workload.h"
#include "tests/support/shell.h"

TestSuite(loader, .init = shell_enter, .fini = shell_leave);

// Returns the effective scenario, or the error message.
static const char *effective(const char *text)
{
    struct scenario scenario;
    struct error error;
    struct buffer written = {0};
    write_file("s.toml", text);
    if (scenario_load(&scenario, &(struct scenario_source){.path = "s.toml"}, &error))
        scenario_write(&scenario, &written);
    else
        buffer_print(&written, "error: %s", error.message);
    const char *result = arena_text(&test_arena, buffer_span(&written));
    scenario_free(&scenario);
    buffer_free(&written);
    return result;
}

Test(loader, a_mistake_gives_file_line_cause_and_the_nearest_name)
{
    static const char *const CASES[][3] = {
        {"[params]\nnum_pears = 3", "s.toml:3", "did you mean \"num_peers\""},
        {"[netwrok]\nrtt = 1", "s.toml:2", "did you mean \"network\""},
        {"num_peers = 3", "s.toml:2", "belongs under [params]"},
        {"[params]\nnum_peers = 'many'", "s.toml:3", "many"},
        {"[params]\nnum_peers = [3]", "s.toml:3", "list"},
        {"[params]\nnum_peers = 1", "s.toml:3", "out of range"},
        {"[network]\n\nrtt = '40 Mbit/s'", "s.toml:4", "Mbit/s"},
        {"[network]\nrtt = 40 ms", "s.toml:3", "quot"},
        {"[network]\nloss = 5", "s.toml:3", "range"},
        {"[[faults]]\nkind = 'crahs'\ncount = 1", "s.toml:3", "did you mean \"crash\""},
        {"[[faults]]\nkind = 'crash'\nhosts = 'hme'\n[[hosts]]\nname = 'home'\ncount = 1", "s.toml:4",
         "did you mean \"home\""},
        {"[[faults]]\nkind = 'crash'\nphase = 'serve'\ncount = 1", "s.toml:4", "store"},
        {"[[hosts]]\ncount = 33", "s.toml:2", "the run has 32"},
        {"[[links]]\nbetween = ['eu', 'us']", "s.toml:3", "eu"},
        {"[expect]\nget_sucess_rate = '>= 1'", "s.toml:3", "did you mean \"get_success_rate\""},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        const char *result = effective(arena_print(&test_arena, "workload = 'dht'\n%s\n", CASES[i][0]));
        expect_contains(result, CASES[i][1]);
        expect_contains(result, CASES[i][2]);
    }
}

Test(loader, a_scenario_as_people_save_it_is_the_same_scenario)
{
    const char *clean = effective(
        "workload = \"dht\"\n[network]\nuplink = \"100 Mbit/s\"\n[[faults]]\nkind = \"crash\"\nshare = 0.25\n");
    expect_contains(clean, "uplink = 100000000");
    cr_assert_str_eq(effective("\xef\xbb\xbfworkload = 'DHT'\r\n\r\n[network] # home\r\nuplink = "
                               "'100Mbps'\r\n[[faults]]\r\nkind = 'Crash'\r\nshare = '25%'"),
                     clean);
    cr_assert_str_eq(
        effective("workload = 'dht'\nnetwork.uplink = '12.5 MB/s'\nfaults = [{kind = 'CRASH', share = 0.25}]"), clean);
}

static const char *with_matrix(const char *csv)
{
    write_file("rtt.csv", csv);
    return effective("workload = 'dht'\nnetwork.rtt_matrix = 'rtt.csv'\nhosts = [{count = 1, region = 'eu'}, {count = "
                     "1, region = 'us'}]");
}

Test(loader, a_round_trip_matrix_as_people_save_it_is_the_same_matrix)
{
    const char *clean = with_matrix("from,eu,us,asia\neu,0.5,103.5,253\nus,103.5,,157\nasia,253,157,\n");
    expect_contains(clean, "rtt = 0.1035");
    cr_expect_str_eq(with_matrix("\xef\xbb\xbf"
                                 "Round trips;;\r\n\r\nfrom;EU;US\r\nEU;0,5;103,5\r\n;;\r\nUS;103,5;\r\n"),
                     clean);
    cr_expect_str_eq(with_matrix("\"from\"\t\"eu\"\t\"us\"\neu\t0.5\t103.5 ms\nus\t\t"), clean);
    cr_expect_str_eq(with_matrix("from,to,rtt_ms\nus,eu,103.5\neu,eu,0.5\n"), clean);
    expect_contains(with_matrix("from,eu,us\neu,0,5,103,5\n"), "decimal comma");
    expect_contains(with_matrix("from,eu,usa\neu,1,100\nusa,100,1\n"), "no region \"us\"");
    expect_contains(with_matrix("from,eu,us\neu,1,slow\n"), "rtt.csv:2");
}

static const char *with_trace(const char *csv)
{
    write_file("churn.csv", csv);
    return effective("workload = 'dht'\nfaults = [{kind = 'churn', trace = 'churn.csv'}]");
}

Test(loader, a_churn_trace_as_people_save_it_is_the_same_trace)
{
    const char *clean = with_trace("time_s,event,node\n0,join,a\n1.5,leave,a\n9,join,b\n");
    expect_contains(clean, "1.5,leave,0\n9,join,0");
    cr_expect_str_eq(with_trace("\xef\xbb\xbf"
                                "Preemptions\r\nNode;Event;Time_s\r\nb;JOIN;9\r\n\r\na;Join;0\r\na;Leave;1,5"),
                     clean);
    expect_contains(with_trace("time_s,event,node\n0,leave,a\n"), "churn.csv:2");
    expect_contains(with_trace("time_s,event,node\n# a remark\n0,join,a\n#REF!,join,b\n"), "churn.csv:4");
    write_file("empty.toml", "\n");
    expect_contains(effective("workload = 'dht'\nprofile = 'empty.toml'"), "is empty");
    cr_assert_str_eq(effective(clean), clean);
}

Test(loader, every_preset_loads_and_its_effective_scenario_reads_back_the_same)
{
    size_t count = 0;
    for (const struct preset *preset = PRESETS; preset->name; preset++, count++) {
        const char *written = effective(preset->text);
        cr_expect(strncmp(written, "workload", strlen("workload")) == 0, "%s: %s", preset->name, written);
        cr_expect_str_eq(effective(written), written);
    }
    cr_assert_geq(count, 17);
}

static void expect_documented(const char *manual, const char *name)
{
    cr_expect(strstr(manual, arena_print(&test_arena, "`%s`", name)) ||
                  strstr(manual, arena_print(&test_arena, "[%s]", name)),
              "%s is missing", name);
}

Test(loader, the_manual_lists_every_key_and_metric)
{
    const char *manual = shell_output("cat " SOURCE_DIR "/docs/{scenarios,workloads}.md");
    const struct field *lists[] = {SCENARIO_FIELDS, NETWORK_FIELDS, HOST_FIELDS,
                                   LINK_FIELDS,     PROFILE_FIELDS, FAULT_FIELDS};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (const struct field *field = lists[i]; field->name; field++)
            expect_documented(manual, field->name);
    for (const struct metric_spec *metric = COMMON_METRICS; metric->name; metric++)
        expect_documented(manual, metric->name);
    for (int i = 0; text_choice_at(WORKLOAD_NAMES, i).data; i++) {
        for (const struct field *field = WORKLOADS[i]->params; field->name; field++)
            expect_documented(manual, field->name);
        for (const struct metric_spec *metric = WORKLOADS[i]->metrics; metric->name; metric++)
            expect_documented(manual, metric->name);
    }
}
