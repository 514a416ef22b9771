// Tests the library's expert server, with a function of the test's own, and its client.
#include "api/apiary_experts.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <pthread.h>

#define WIDTH 3
#define ROWS 6

static const int64_t ROW_SHAPE[] = {WIDTH}, MATRIX_SHAPE[] = {ROWS, WIDTH}, VECTOR_SHAPE[] = {ROWS};
static const apiary_schema_tensor INPUTS[] = {{ROW_SHAPE, 1, "float32"}, {NULL, 0, "int64"}};
static const apiary_served_expert EXPERTS[] = {{"scale.0.1", INPUTS, INPUTS, 2, 1},
                                               {"scale.1.0", INPUTS, INPUTS, 2, 1}};

static apiary_peer *host, *client;
static apiary_server *server;
static apiary_task *kept;
static const float *kept_values;
static pthread_t thread;
static char host_id[64];

static apiary_task *ended(apiary_task *task, apiary_status status)
{
    cr_assert_eq(apiary_wait(task, 100), status, "%s", apiary_message(task));
    return task;
}

// Expert N multiplies each row by N + 1 times its factor. A factor of 0 fails, and a negative one gives no answer.
static void scale(void *context, apiary_batch *batch)
{
    (void)context;
    const int64_t *factors = batch->tensors[1].data;
    apiary_state_tensor results[] = {batch->tensors[batch->is_backward ? 2 : 0], batch->tensors[1]};
    float *values = results[0].data;
    for (int64_t i = 0; i < results[0].shape[0] * WIDTH; i++) {
        int64_t factor = factors[i / WIDTH] * (int64_t)(batch->expert + 1);
        values[i] *= (float)factor;
    }
    if (!kept) {
        kept = apiary_batch_keep(batch);
        kept_values = values;
    }
    if (factors[0] == 0)
        apiary_batch_fail(batch, "the factor is 0");
    else if (factors[0] > 0)
        apiary_batch_answer(batch, results, 1 + batch->is_backward);
}

static void *serve(void *context)
{
    while (apiary_serve(server, scale, context, 0.01))
        continue;
    return NULL;
}

static void start_serving(void)
{
    apiary_error error;
    cr_assert(server = apiary_server_create(host, NULL, EXPERTS, 2, &error), "%s", error.message);
    pthread_create(&thread, NULL, serve, NULL);
    apiary_release(ended(apiary_server_declare(server), APIARY_DONE));
}

static void stop_serving(void)
{
    apiary_server_stop(server, 10);
    pthread_join(thread, NULL);
    apiary_server_close(server);
}

static void begin(void)
{
    apiary_peer_info info = {sizeof info};
    apiary_peer_describe(host = apiary_peer_start(NULL, NULL), &info);
    snprintf(host_id, sizeof host_id, "%s", info.id);
    client = apiary_peer_start(&(apiary_peer_options){sizeof(apiary_peer_options), info.addresses}, NULL);
    apiary_release(ended(apiary_join(client), APIARY_DONE));
}

static void end(void)
{
    apiary_peer_stop(host);
    apiary_peer_stop(client);
    apiary_release(kept);
    kept = NULL;
    expect_no_leaks();
}

// The first expert gets two rows, and the second the other four. The gradients are the inputs again.
static apiary_task *call(const int64_t factors[ROWS], bool is_backward)
{
    float values[ROWS * WIDTH];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        values[i] = (float)i;
    apiary_state_tensor matrix = {values, MATRIX_SHAPE, 2, "float32"};
    apiary_state_tensor tensors[] = {matrix, {(void *)factors, VECTOR_SHAPE, 1, "int64"}, matrix};
    apiary_share shares[] = {{{EXPERTS[0].uid, host_id}, 0, 2}, {{EXPERTS[1].uid, host_id}, 2, 4}};
    return apiary_call_experts(
        client, &(apiary_call){sizeof(apiary_call), shares, 2, tensors, 2U + is_backward, .is_backward = is_backward});
}

Test(library_experts, a_function_serves_two_experts_and_a_failed_batch_stops_nothing)
{
    begin();
    start_serving();
    for (int is_backward = 0; is_backward < 2; is_backward++) {
        apiary_task *task = ended(call((int64_t[]){1, 2, 3, 4, 5, 6}, is_backward), APIARY_DONE);
        const apiary_reply *first = apiary_reply_at(task, 0), *second = apiary_reply_at(task, 1);
        cr_assert(first->tensor_count == 1U + is_backward && second->tensors[0].shape[0] == 4);
        cr_assert_eq(((const float *)first->tensors[0].data)[5], 5 * 2);
        cr_assert_eq(((const float *)second->tensors[0].data)[11], 17 * 6 * 2);
        apiary_release(task);
        task = ended(call((int64_t[]){0, 1, 1, 1, 1, 1}, is_backward), APIARY_PARTIAL);
        expect_contains(apiary_reply_at(task, 0)->error, "the factor is 0");
        cr_assert(!apiary_reply_at(task, 1)->error && !apiary_reply_at(task, 2));
        apiary_release(task);
        task = ended(call((int64_t[]){-1, 1, -1, 1, 1, 1}, is_backward), APIARY_FAILED);
        expect_contains(apiary_message(task), "has given no answer");
        apiary_release(task);
    }
    apiary_server_info info = {sizeof info};
    apiary_server_describe(server, &info);
    cr_assert(info.forward_samples == 10 && info.backward_batches == 3 && info.refusals == 6);
    stop_serving();
    cr_assert(kept_values[1] == 1 || kept_values[1] == 7 * 3 * 2);

    apiary_task *task = ended(call((int64_t[]){1, 1, 1, 1, 1, 1}, false), APIARY_FAILED);
    expect_contains(apiary_message(task), "shutting down");
    apiary_release(task);
    start_serving();
    apiary_release(ended(call((int64_t[]){1, 1, 1, 1, 1, 1}, false), APIARY_DONE));
    stop_serving();
    end();
}

Test(library_experts, a_search_groups_the_samples_by_their_experts_and_passes_over_an_excluded_one)
{
    begin();
    start_serving();
    apiary_task *task = ended(apiary_find_experts(client, (const char *[]){"scale.1.0", "scale.1.1"}, 2), APIARY_DONE);
    cr_assert(strcmp(apiary_expert_at(task, 0)->server, host_id) == 0 && !apiary_expert_at(task, 1)->server);
    apiary_release(task);
    task = ended(apiary_choose_uids(client, "scale.[0:2].[0:1]", 1, NULL, 0), APIARY_DONE);
    cr_assert_str_eq(apiary_expert_at(task, 0)->uid, "scale.0.0");
    apiary_release(task);

    apiary_grid *grid = apiary_grid_open(client, "scale", (int64_t[]){2, 2}, 2, NULL);
    const float scores[] = {1, 0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0};
    task = ended(apiary_grid_search(grid, scores, 3, 1, 1, 0), APIARY_DONE);
    const apiary_routes *routes = apiary_routes_of(task);
    cr_assert(routes->share_count == 2 && routes->shares[1].first_row == 2 && routes->shares[1].row_count == 1);
    cr_assert_arr_eq(routes->samples, ((int64_t[]){0, 2, 1}), sizeof(int64_t[3]));
    cr_assert_arr_eq(routes->coordinates, ((int64_t[]){0, 1, 0, 1, 1, 0}), sizeof(int64_t[6]));
    apiary_grid_exclude(grid, routes->coordinates);
    apiary_release(task);
    for (size_t k_min = 1; k_min <= 2; k_min++) {
        task = ended(apiary_grid_search(grid, scores, 3, 2, k_min, 0), APIARY_DONE);
        cr_assert_eq(apiary_routes_of(task)->share_count, k_min);
        apiary_release(task);
    }
    stop_serving();
    end();
}

Test(library_experts, a_peer_stops_with_batches_that_nobody_has_taken)
{
    begin();
    server = apiary_server_create(host, NULL, EXPERTS, 2, NULL);
    apiary_task *task = call((int64_t[]){1, 1, 1, 1, 1, 1}, false);
    for (apiary_server_info info = {sizeof info}; info.requests < 2;)
        apiary_server_describe(server, &info);
    end();
    apiary_release(ended(task, APIARY_FAILED));
}

Test(library_experts, wrong_descriptions_are_refused_with_the_cause)
{
    const apiary_schema_tensor odd[] = {{ROW_SHAPE, 1, "float"}, {ROW_SHAPE, 1, "float32", "zip"}};
    const struct {
        apiary_served_expert second;
        const char *words;
    } cases[] = {{EXPERTS[0], "scale.0.1 is there twice"},
                 {{"scale", INPUTS, INPUTS, 1, 1}, "is no uid"},
                 {{"a.0", INPUTS, INPUTS, 1, 0}, "a.0: it has 1 inputs and 0 outputs"},
                 {{"a.0", odd, INPUTS, 1, 1}, "dtype \"float\""},
                 {{"a.0", INPUTS, odd + 1, 1, 1}, "compression"},
                 {{"a.0", INPUTS, INPUTS, 1, 1, .min_batch_size = 9, 8}, "max_batch_size"}};
    apiary_error error;
    begin();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        cr_assert_null(
            apiary_server_create(host, NULL, (apiary_served_expert[]){EXPERTS[0], cases[i].second}, 2, &error));
        expect_contains(error.message, cases[i].words);
    }
    cr_assert(apiary_server_create(host, NULL, EXPERTS, 2, NULL) &&
              !apiary_server_create(host, NULL, EXPERTS, 2, &error));
    expect_contains(error.message, "has a server already");
    host_id[3] = 0;
    apiary_release(ended(call((int64_t[]){1, 1, 1, 1, 1, 1}, false), APIARY_INVALID));
    end();
}
