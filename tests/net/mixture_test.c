// Tests beam search and the mixture layers against vectors recorded from hivemind, in a simulated swarm.
#include "net/moe/directory.h"
#include "net/moe/messages.h"
#include "net/moe/mixture.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

static struct dht *nodes[2]; // the server's and the client's
static bool is_done;
static unsigned calls;
static bool refuses_all;
static const char *silent_uid = "";
static const float *result;
static char failure[640];

static void wake(void)
{
    is_done = true;
    testbed_wake();
}

static void await_done(void)
{
    AWAIT(is_done);
    is_done = false;
}

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    cr_assert_null(joined.error);
    wake();
}

static void on_declared(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)context;
    (void)count;
    cr_assert_eq(verdicts[0], DHT_STORED);
    wake();
}

static void declare(const char *uid)
{
    experts_declare(nodes[0], &uid, 1, &testbed.peers[0]->self, world_unix_time_s(testbed.peers[0]) + 1e4, on_declared,
                    NULL);
    await_done();
}

// The vectors' experts multiply by a constant, so the gradient is the same multiple of the last tensor.
static void multiply(void *context, const struct request *request)
{
    (void)context;
    const json_t *setup = at(vectors_load("gating"), "setup");
    struct tensor_reader reader = {.limit_bytes = MIB};
    struct error error;
    char uid[EXPERT_UID_MAX_BYTES];
    cr_assert(moe_read(request->message, uid, &reader, &error));
    calls++;
    struct tensor tensor = reader.list.items[reader.list.count - 1];
    float *values = (float *)floats_of(&tensor);
    for (size_t i = 0; i < tensor_count(&tensor); i++)
        values[i] *= (float)json_number_value(json_object_get(at(setup, "expert_multiplies_input_by"), uid));
    tensor.data = payload_copy_of(span_of(values, tensor_bytes(&tensor)));
    if (refuses_all)
        world_refuse(testbed.peers[0], request->id, "not ready");
    else if (strcmp(uid, text_at(setup, "failing_expert")) == 0)
        world_refuse(testbed.peers[0], request->id, "this one always fails");
    else if (strcmp(uid, silent_uid) != 0)
        world_reply(testbed.peers[0], request->id, moe_write(NULL, &(struct tensor_list){{tensor}, 1}));
    payload_release(tensor.data);
    tensor_reader_clear(&reader);
}

static void begin(void)
{
    struct dht_options options = dht_default_options();
    testbed_open(&SIM_BACKEND, 2, "", NULL);
    nodes[0] = dht_create(testbed_start(0), &options);
    options.client = true;
    nodes[1] = dht_create(testbed_start(1), &options);
    dht_join(nodes[1], testbed_introduce(1, 0), 1, on_joined, NULL);
    await_done();
    world_serve(testbed.peers[0], MOE_FORWARD, HANDLER_CALL, multiply, NULL);
    world_serve(testbed.peers[0], MOE_BACKWARD, HANDLER_CALL, multiply, NULL);
}

static void end(void)
{
    testbed_close();
    dht_free(nodes[0]);
    dht_free(nodes[1]);
}

static struct beam_searcher *searcher;

static void check_beam(void *vector, const struct found_expert *experts, const size_t *counts)
{
    cr_assert_eq(counts[0], json_array_size(at(vector, "found")));
    for (size_t i = 0; i < counts[0]; i++) {
        struct buffer uid = {0};
        beam_searcher_name(searcher, &experts[i].cell, json_array_size(at(vector, "grid")), &uid);
        cr_expect_str_eq(buffer_text(&uid), json_string_value(json_array_get(at(vector, "found"), i)));
        cr_expect_eq(experts[i].score, json_number_value(json_array_get(at(vector, "found_scores"), i)));
        cr_expect(peer_id_equal(&experts[i].server, &testbed.peers[0]->self));
        buffer_free(&uid);
    }
    wake();
}

Test(mixture, beam_search_finds_what_hivemind_finds)
{
    size_t i, j, k;
    json_t *vector, *item, *score;
    json_array_foreach (at(vectors_load("gating"), "beam_search"), i, vector) {
        struct expert_grid grid = {0};
        float scores[64], *next = scores;
        begin();
        json_array_foreach (at(vector, "declared"), j, item)
            declare(json_string_value(item));
        json_array_foreach (at(vector, "scores"), j, item) {
            grid.sizes[grid.axes++] = (uint32_t)json_array_size(item);
            json_array_foreach (item, k, score)
                *next++ = (float)json_number_value(score);
        }
        searcher = beam_searcher_create(nodes[1], "expert", &grid);
        beam_search(searcher, scores, 1, (size_t)number_at(vector, "beam_size"), 0, NS_PER_S, check_beam, vector);
        await_done();
        beam_searcher_free(searcher);
        end();
    }
    cr_assert_eq(i, 5);
}

static void on_pass(void *context, const float *rows, const char *error)
{
    (void)context;
    result = rows;
    snprintf(failure, sizeof failure, "%s", error ? error : "");
    wake();
}

static struct mixture *create(const json_t *vector, struct mixture_options options)
{
    const char *uid;
    json_t *factor;
    begin();
    json_object_foreach (at(vectors_load("gating"), "setup.expert_multiplies_input_by"), uid, factor)
        declare(uid);
    options.prefix = "expert";
    options.gate = (struct gate_spec){{2, {3, 3}}, 4, options.gate.is_switch, 0, 1, 0.9};
    options.k_best = (size_t)number_at(vector, "k_best");
    struct mixture *mixture = mixture_create(nodes[1], &options);
    memcpy(mixture_gate(mixture)->weights, floats_at(vector, "proj_weight"), 24 * sizeof(float));
    memcpy(mixture_gate(mixture)->weights + 24, floats_at(vector, "proj_bias"), 6 * sizeof(float));
    return mixture;
}

static void expect_floats(const float *got, const json_t *vector, const char *name)
{
    cr_assert_not_null(got, "%s", failure);
    for (size_t i = 0; i < hex_at(at(vector, name), "hex").size / sizeof(float); i++)
        cr_expect_float_eq(got[i], floats_at(vector, name)[i], 1e-5, "%s, value %zu", name, i);
}

static void forward(struct mixture *mixture, const json_t *vector)
{
    mixture_forward(mixture, floats_at(vector, "input"), 4, true, on_pass, NULL);
    await_done();
}

Test(mixture, both_layers_give_hiveminds_outputs_and_gradients_with_one_call_for_each_expert)
{
    for (int is_switch = 0; is_switch < 2; is_switch++) {
        const json_t *vector = at(vectors_load("gating"), is_switch ? "switch" : "mixture");
        struct mixture *mixture = create(vector, (struct mixture_options){.gate.is_switch = is_switch,
                                                                          .k_min = !is_switch,
                                                                          .timeout_ns = NS_PER_S,
                                                                          .timeout_after_k_min_ns = NEVER_NS});
        calls = 0;
        forward(mixture, vector);
        expect_floats(result, vector, "output");
        cr_expect_eq(calls, is_switch ? 4 : 5);
        mixture_backward(mixture, floats_at(vector, "grad_output"), 0, on_pass, NULL);
        await_done();
        expect_floats(result, vector, "grad_input");
        expect_floats(mixture_gate(mixture)->gradients, vector, "grad_proj_weight");
        expect_floats(mixture_gate(mixture)->gradients + 24, vector, "grad_proj_bias");
        if (is_switch)
            expect_floats(mixture_gate(mixture)->utilization, vector, "utilization_after");
        testbed_stop(1);
        mixture_free(mixture);
        end();
    }
}

Test(mixture, a_silent_expert_costs_the_deadline_or_the_grace_and_too_few_answers_are_an_error)
{
    static const struct {
        size_t k_min;
        double grace_s, expected_s;
    } CASES[] = {{1, INFINITY, 5}, {1, 0.5, 0.5}, {2, 0.5, 5}};
    const json_t *vector = at(vectors_load("gating"), "mixture");
    silent_uid = "expert.0.0";
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        struct mixture *mixture =
            create(vector, (struct mixture_options){.k_min = CASES[i].k_min,
                                                    .timeout_ns = 5 * NS_PER_S,
                                                    .timeout_after_k_min_ns = to_ns(CASES[i].grace_s)});
        double start_s = testbed_now_s();
        forward(mixture, vector);
        cr_expect_float_eq(testbed_now_s() - start_s, CASES[i].expected_s, 0.01);
        cr_expect_str_eq(failure, CASES[i].k_min == 2 ? "2 of 4 rows had fewer than 2 answers: the time was up" : "");
        start_s = testbed_now_s();
        forward(mixture, vector);
        cr_expect(result && testbed_now_s() - start_s < 0.01, "the next pass goes round both");
        testbed_stop(1);
        mixture_free(mixture);
        end();
    }
}

// A stock server declares its experts before it can answer for them.
Test(mixture, experts_that_failed_are_asked_again_when_there_are_no_others)
{
    const json_t *vector = at(vectors_load("gating"), "mixture");
    struct mixture *mixture = create(
        vector, (struct mixture_options){.k_min = 1, .timeout_ns = NS_PER_S, .timeout_after_k_min_ns = NEVER_NS});
    refuses_all = true;
    for (int pass = 0; pass < 10; pass++) {
        forward(mixture, vector);
        cr_assert(strstr(failure, "not ready"), "pass %d: %s", pass, failure);
    }
    refuses_all = false;
    forward(mixture, vector);
    cr_expect_not_null(result, "%s", failure);
    testbed_stop(1);
    mixture_free(mixture);
    end();
}

Test(mixture, the_first_expert_is_found_as_soon_as_it_is_declared)
{
    const json_t *vector = at(vectors_load("gating"), "mixture");
    begin();
    struct mixture *mixture =
        mixture_create(nodes[1], &(struct mixture_options){"expert", {{2, {3, 3}}, 4}, 2, 1, 1, NS_PER_S, NEVER_NS});
    forward(mixture, vector);
    cr_expect_str_eq(failure, "4 of 4 rows had fewer than 1 answers: too few experts were found");
    declare("expert.0.0");
    forward(mixture, vector);
    cr_expect_not_null(result, "%s", failure);
    testbed_stop(1);
    mixture_free(mixture);
    end();
}

static double balancing_loss(struct gate *gate, const float *inputs, bool adds_gradient)
{
    struct gate_pass pass;
    float zeros[16] = {0}, input_gradient[16];
    gate_score(gate, &pass, inputs, 4, false);
    gate_combine(gate, &pass, false);
    if (adds_gradient)
        gate_backward(gate, &pass, zeros, 1, input_gradient);
    double loss = pass.balancing_loss;
    gate_pass_free(&pass);
    return loss;
}

Test(mixture, the_balancing_loss_has_its_gradient)
{
    const float *inputs = floats_at(at(vectors_load("gating"), "switch"), "input");
    struct gate gate;
    double largest = 0;
    gate_init(&gate, &(struct gate_spec){{2, {3, 3}}, 4, true});
    cr_assert_float_eq(balancing_loss(&gate, inputs, false), 2, 1e-6, "even use gives 1 for each axis");
    memcpy(gate.utilization, (float[]){0.8F, 0.1F, 0.1F, 0.2F, 0.2F, 0.6F}, 6 * sizeof(float));
    balancing_loss(&gate, inputs, true);
    for (size_t i = 0; i < 30; i++) {
        gate.weights[i] += 0.01F;
        double above = balancing_loss(&gate, inputs, false);
        gate.weights[i] -= 0.02F;
        cr_expect_float_eq((above - balancing_loss(&gate, inputs, false)) / 0.02, gate.gradients[i], 1e-3);
        gate.weights[i] += 0.01F;
        largest = fmax(largest, fabsf(gate.gradients[i]));
    }
    cr_assert_gt(largest, 0.1);
    gate_free(&gate);
}

static double final_loss(const char *more)
{
    const json_t *run = run_scenario(&SIM_BACKEND, "workload = 'mixture'\n%s", more);
    cr_assert_str_eq(text_at(run, "status"), "ok");
    cr_assert_float_eq(number_at(run, "metrics.initial_loss"), 2, 1);
    return number_at(run, "metrics.final_loss") / number_at(run, "metrics.initial_loss");
}

Test(mixture_at_scale, the_preset_learns_and_needs_both_its_experts_and_its_gate)
{
    double trained = final_loss("");
    cr_expect_lt(trained, 0.1);
    cr_expect_gt(final_loss("params.train_experts = false"), 3 * trained);
    cr_expect_gt(final_loss("params.train_gate = false"), trained);
}

Test(mixture_at_scale, it_still_learns_when_servers_crash_midway_and_as_a_switch)
{
    cr_expect_lt(final_loss("faults = [{kind = 'crash', share = 0.1, at = '800 ms'}]"), 0.1);
    cr_expect_lt(final_loss("params = {layer = 'switch', compression = 'float16'}"), 0.5);
}

IN_BOTH_WORLDS(mixture, trainers_go_on_through_restarts)
{
    const json_t *run =
        run_scenario(backend, "workload = 'mixture'\nparams = {num_servers = 4, num_steps = 60, batch_size = 16}\n"
                              "faults = [{kind = 'restart', peers = '1, 5', at = '5 ms', duration = '5 ms'}]");
    cr_assert(strcmp(text_at(run, "status"), "ok") == 0 && number_at(run, "metrics.steps") == 120 &&
              number_at(run, "metrics.expert_failure_rate") > 0);
    cr_assert_lt(number_at(run, "metrics.final_loss"), number_at(run, "metrics.initial_loss"));
    expect_no_leaks();
}
