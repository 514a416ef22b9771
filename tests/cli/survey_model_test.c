// Tests a survey's schedule and scenario on made-up networks, and its fit of a rate on made-up readings.
#include "cli/real/survey/rate_fit.h"
#include "cli/real/survey/scenario_text.h"
#include "cli/real/survey/schedule.h"
#include "scenarios/loader/sections.h"
#include "tests/support/shell.h"

TestSuite(survey_model, .init = shell_enter, .fini = shell_leave);

#define MBIT 1e6

// Sites are 100 ms apart, and every machine has 100 Mbit/s each way.
static struct findings *make_sites(size_t site_count, size_t site_size)
{
    struct findings *findings = findings_create(site_count * site_size);
    for (size_t i = 0; i < findings->machine_count; i++) {
        struct surveyed_machine *machine = &findings->machines[i];
        snprintf(machine->name, sizeof machine->name, "m%zu", i);
        fields_unset(PROFILE_FIELDS, &machine->profile);
        machine->is_present = true;
        machine->uplink_bits_per_s = machine->downlink_bits_per_s = 100 * MBIT;
        for (size_t j = 0; j < findings->machine_count; j++)
            machine->round_trips_s[j] = i == j ? NAN : i / site_size == j / site_size ? 1e-4 : 0.1;
    }
    findings_group_sites(findings);
    return findings;
}

static void set_rates(struct findings *findings, size_t a, size_t b, double one_mbit, double many_mbit)
{
    findings->routes[a][b] = (struct route){a, b, 20, one_mbit * MBIT, many_mbit * MBIT, NAN, NAN};
    findings->routes[b][a] = (struct route){b, a, 20, one_mbit * MBIT, many_mbit * MBIT, NAN, NAN};
}

// It frees the findings.
static const char *simulated_scenario(struct findings *findings)
{
    struct buffer text = {0};
    survey_write_scenario(findings, &text);
    write_file("s.toml", buffer_text(&text));
    buffer_free(&text);
    findings_free(findings);
    return shell_output("sim --scenario s.toml --num_parameters 1000 >&2 && cat s.toml");
}

Test(survey_model, every_route_is_measured_and_no_site_serves_two_measurements_at_once)
{
    struct findings *findings = make_sites(12, 3);
    struct survey_step *step = NEW(struct survey_step);
    // Nobody can dial the last machine.
    for (size_t i = 0; i < 36; i++)
        findings->machines[i].round_trips_s[35] = NAN;
    for (size_t index = 0; index < schedule_step_count(findings); index++) {
        const double *users[12] = {0};
        schedule_plan_step(findings, index, step);
        for (struct rate_probe *probe = step->probes; probe < step->probes + step->probe_count; probe++) {
            probe->bits_per_s = MBIT * (double)probe->partner_count;
            for (size_t i = 0; i <= probe->partner_count; i++) {
                size_t machine = i < probe->partner_count ? probe->partners[i] : probe->machine;
                cr_assert(machine == probe->machine || findings_can_dial(findings, probe->machine, machine));
                cr_assert(!users[machine / 3] || users[machine / 3] == probe->total);
                users[machine / 3] = probe->total;
            }
        }
        schedule_record_step(step);
    }
    for (size_t i = 0; i < 36; i++)
        cr_assert(findings->machines[i].uplink_bits_per_s == 8 * MBIT &&
                  findings->machines[i].downlink_bits_per_s == 8 * MBIT);
    for (size_t a = 0; a < 12; a++)
        for (size_t b = 0; b < 12; b++) {
            const struct route *route = &findings->routes[a][b];
            cr_assert(route->one_bits_per_s == MBIT && route->many_bits_per_s == MBIT);
            cr_assert(a == b || route->crowd_bits_per_s == 3 * MBIT);
        }
    free(step);
    findings_free(findings);
}

Test(survey_model, a_slow_single_connection_becomes_the_window_and_a_slower_one_loss)
{
    struct findings *findings = make_sites(3, 1);
    set_rates(findings, 0, 1, 40, 100);
    set_rates(findings, 0, 2, 40, 100);
    set_rates(findings, 1, 2, 14.25, 100);
    const char *text = simulated_scenario(findings);
    expect_contains(text, "tcp_window = \"500 kB\"");
    expect_contains(text, "[\"m1\", \"m2\"]\nrtt = \"100 ms\"\nloss = 0.0001 ");
    cr_expect_str_eq(shell_output("grep -cE '^(loss|bandwidth|throughput)' s.toml"), "1\n");
}

Test(survey_model, a_slow_path_becomes_its_throughput)
{
    struct findings *findings = make_sites(2, 1);
    set_rates(findings, 0, 1, 30, 30);
    findings->routes[1][0].one_bits_per_s = findings->routes[1][0].many_bits_per_s = 90 * MBIT;
    expect_contains(simulated_scenario(findings), "\nthroughput = \"30 Mbit/s\"\nreverse_throughput = \"90 Mbit/s\"");
}

Test(survey_model, a_profile_is_shared_on_one_machine_and_keeps_only_valid_figures)
{
    struct findings *findings = make_sites(1, 3);
    findings->machines[0].boot_id[0] = findings->machines[1].boot_id[0] = 'a';
    json_t *profile = json_loads("{\"io_rate\": 8e8, \"cores\": -1, \"job_time\": 1e300, \"dht_rate\": []}", 0, NULL);
    findings_take_profile(findings, 0, profile);
    json_decref(profile);
    simulated_scenario(findings);
    cr_expect_str_eq(shell_output("grep -E '^(cores|[a-z]*_(rate|time))' s.toml"),
                     "io_rate = \"100 MB/s\"\nio_rate = \"100 MB/s\"\n");
}

Test(survey_model, a_rate_leaves_out_slow_start_and_the_wait_for_a_lost_segment)
{
    struct reading readings[100];
    for (size_t i = 0; i < COUNT_OF(readings); i++) {
        size_t acknowledged = i < 20 ? 20 : i >= 35 && i < 50 ? 35 : MIN(i, 90);
        readings[i] = (struct reading){(double)i / 100, 1e4 * (double)(acknowledged - 20)};
    }
    cr_assert_float_eq(rate_fit(readings, COUNT_OF(readings)), 8 * MBIT, 1);
}
