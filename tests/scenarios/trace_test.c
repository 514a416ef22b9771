// Tests of what a trace has, and of its size.
#include "tests/support/shell.h"

TestSuite(trace, .init = shell_enter, .fini = shell_leave);

#define AVERAGING "sim --preset averaging_16peers --num_peers 4 --num_rounds 3 --compute_time 2s --trace t.json"

static const json_t *read_events(void)
{
    return at(shell_json("cat t.json"), "traceEvents");
}

static bool has(const json_t *event, const char *key, const char *text)
{
    return json_object_get(event, key) && strcmp(text_at(event, key), text) == 0;
}

static size_t count_with(const json_t *events, const char *key, const char *text)
{
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(events); i++)
        count += has(json_array_get(events, i), key, text);
    return count;
}

static double size_of_trace(void)
{
    return strtod(shell_output("stat -c %%s t.json"), NULL);
}

Test(trace, has_each_peers_steps_and_their_phases)
{
    const json_t *run = shell_json(AVERAGING " --json"), *events = read_events(), *event;
    cr_assert_eq(count_with(events, "cat", "step"), number_at(run, "metrics.steps"));
    cr_assert(count_with(events, "name", "step 3") == 4 && count_with(events, "cat", "left out") == 0);
    double steps_us = 0, phases_us = 0, allreduce_us = 0;
    for (size_t i = 0; (event = json_array_get(events, i)); i++) {
        steps_us += has(event, "cat", "step") ? number_at(event, "dur") : 0;
        phases_us += has(event, "cat", "phase") && number_at(event, "pid") <= 4 ? number_at(event, "dur") : 0;
        allreduce_us += has(event, "name", "all-reduce") ? number_at(event, "dur") : 0;
    }
    cr_expect_float_eq(steps_us, phases_us, 1);
    cr_expect_float_eq(allreduce_us / 12e6, number_at(run, "metrics.mean_allreduce_time_s"), 1e-6);

    shell_output("sim --preset dht_32peers --trace t.json");
    events = read_events();
    cr_expect(count_with(events, "name", "store") == 1 && count_with(events, "name", "get") == 1, "the run's phases");
}

Test(trace, stays_within_its_size_and_says_what_it_leaves_out)
{
    shell_output(AVERAGING " --num_parameters 5e7 --trace_size unlimited");
    const json_t *whole = read_events();
    cr_assert(size_of_trace() > 400e3 && count_with(whole, "cat", "left out") == 0);

    expect_refusal(0, AVERAGING " --num_parameters 5e7 --trace_size 200kB", "--trace_size unlimited keeps them");
    const json_t *cut = read_events();
    cr_assert(size_of_trace() <= 200e3 && size_of_trace() > 150e3);
    cr_expect(count_with(cut, "cat", "left out") > 0 && count_with(cut, "cat", "job") > 0);
    cr_expect(count_with(cut, "cat", "step") == 12 &&
              count_with(cut, "cat", "phase") == count_with(whole, "cat", "phase"));
    expect_refusal(2, AVERAGING " --trace_size 1kB", "--trace_size");
}

Test(trace, of_two_processes_stays_within_one_size)
{
    expect_refusal(0,
                   "real --preset nop --num_clients 4 --num_batches_per_client 150 --batch_size 1 --hid_dim 8 "
                   "--trace t.json --trace_size 100kB",
                   "of peer 0");
    cr_assert(size_of_trace() <= 100e3 && count_with(read_events(), "cat", "serve") > 0);
}

Test(trace, stays_under_10_mb_by_default)
{
    expect_refusal(
        0, "sim --preset nop --num_clients 8 --num_batches_per_client 3500 --batch_size 1 --hid_dim 8 --trace t.json",
        "to stay under 10 MB");
    cr_assert(size_of_trace() <= 10e6 && size_of_trace() > 9e6);
}
