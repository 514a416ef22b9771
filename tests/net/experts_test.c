// Tests of the expert server and its client. They run in the simulator, which has a device and exact timing.
#include "net/moe/client.h"
#include "net/moe/server.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#define HIDDEN 64

static struct expert_server *server;
static size_t pending;
static enum direction direction;
static unsigned queues = 1;
static struct expert_server_options options; // what a test wants beyond the defaults

struct answer {
    enum failure failure;
    char detail[512];
    struct tensor_list inputs, outputs;
    double time_s;
};

static void on_ready(void *context, const char *error)
{
    (void)context;
    cr_assert_null(error);
    pending--;
    testbed_wake();
}

static void begin(enum expert_kind kind, size_t max_batch_rows)
{
    static const char *const UIDS[] = {"expert.0", "expert.1"};
    testbed_open(&SIM_BACKEND, 2, arena_print(&test_arena, "profile = {job_time = '1 s', devices = %u}", queues), NULL);
    testbed_start(1);
    pending = 1;
    server = expert_server_start(testbed_start(0),
                                 &(struct expert_server_options){UIDS,
                                                                 2,
                                                                 {kind, HIDDEN, 5, .optimizer.kind = OPTIMIZER_ADAM},
                                                                 max_batch_rows,
                                                                 options.min_batch_rows,
                                                                 options.held_bytes_limit},
                                 on_ready, NULL);
    AWAIT(pending == 0);
}

static void end(struct answer *answers, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        tensor_list_clear(&answers[i].inputs);
        tensor_list_clear(&answers[i].outputs);
    }
    testbed_stop(0);
    expert_server_free(server);
    testbed_close();
}

static void on_answer(void *context, struct outcome outcome, const struct tensor_list *outputs)
{
    struct answer *answer = context;
    answer->failure = outcome.failure;
    answer->time_s = testbed_now_s();
    snprintf(answer->detail, sizeof answer->detail, "%s", outcome.detail);
    if (outputs) {
        answer->outputs = *outputs;
        payload_retain(outputs->items[0].data);
    }
    pending--;
    testbed_wake();
}

static handle ask(const char *uid, size_t rows, size_t width, struct answer *answer)
{
    uint8_t *bytes;
    *answer = (struct answer){
        .inputs = {{tensor_matrix(rows, width, payload_allocate(rows * width * sizeof(float), &bytes))}, 1}};
    random_floats(&(struct random){rows}, (float *)(void *)bytes, rows * width, 1);
    if (direction == BACKWARD)
        answer->inputs.items[answer->inputs.count++] =
            tensor_matrix(rows, width, payload_retain(answer->inputs.items[0].data));
    pending++;
    return expert_call(testbed.peers[1], &(struct expert_call){testbed_introduce(1, 0), uid, direction, &answer->inputs,
                                                               GIB, 100 * NS_PER_S, on_answer, answer});
}

static bool are_equal(const struct tensor_list *a, const struct tensor_list *b)
{
    return span_equal(payload_flatten(a->items[0].data, &test_arena), payload_flatten(b->items[0].data, &test_arena));
}

Test(experts, requests_that_wait_are_merged_and_get_the_answers_that_they_would_get_alone)
{
    struct answer answers[10];
    begin(EXPERT_FFN, 100);
    for (size_t i = 0; i < 9; i++)
        ask("expert.0", i + 1, HIDDEN, &answers[i]);
    AWAIT(pending == 0);
    cr_assert(expert_server_status(server).counts.batches[FORWARD] == 2 &&
              expert_server_status(server).counts.rows[FORWARD] == 45);
    ask("expert.0", 5, HIDDEN, &answers[9]);
    AWAIT(pending == 0);
    cr_assert(!answers[4].failure && are_equal(&answers[4].outputs, &answers[9].outputs));
    end(answers, COUNT_OF(answers));
}

Test(experts, a_wrong_request_fails_alone_with_its_reason)
{
    struct answer answers[5];
    begin(EXPERT_NOP, 50000);
    ask("expert.7", 1, HIDDEN, &answers[0]);
    ask("expert.0", 1, HIDDEN + 1, &answers[1]);
    ask("expert.0", 50001, HIDDEN, &answers[2]);
    ask("expert.0", 0, HIDDEN, &answers[3]);
    ask("expert.0", 50000, HIDDEN, &answers[4]); // streamed, in four chunks
    AWAIT(pending == 0);
    static const char *const REASONS[] = {"expert.7", "takes float32 [1, 64]", "50000", "empty"};
    for (size_t i = 0; i < COUNT_OF(REASONS); i++) {
        cr_expect_eq(answers[i].failure, FAILURE_REFUSED);
        expect_contains(answers[i].detail, REASONS[i]);
    }
    cr_assert(!answers[4].failure && are_equal(&answers[4].inputs, &answers[4].outputs));
    end(answers, COUNT_OF(answers));
}

Test(experts, the_longest_waiting_goes_next_and_work_without_a_caller_is_dropped)
{
    struct answer answers[5];
    handle calls[5];
    begin(EXPERT_FFN, 1);
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        calls[i] = ask(i == 2 ? "expert.1" : "expert.0", 1, HIDDEN, &answers[i]);
        testbed_run_for(0.01);
    }
    world_cancel(testbed.peers[1], calls[3]);
    AWAIT(pending == 0);
    cr_assert(answers[1].time_s < answers[2].time_s && answers[2].time_s < answers[4].time_s);
    cr_assert_eq(expert_server_status(server).counts.batches[FORWARD], 4);
    end(answers, COUNT_OF(answers));
}

Test(experts, a_backward_batch_has_its_expert_alone_and_is_not_starved)
{
    struct answer answers[5];
    queues = 2;
    begin(EXPERT_FFN, 1);
    double start_s = testbed_now_s();
    static const double ENDS_S[] = {1, 2, 3, 1, 3};
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        direction = i == 1 ? BACKWARD : FORWARD;
        ask(i == 3 ? "expert.1" : "expert.0", 1, HIDDEN, &answers[i]);
        testbed_run_for(0.01);
    }
    AWAIT(pending == 0);
    for (size_t i = 0; i < COUNT_OF(answers); i++)
        cr_expect_float_eq(answers[i].time_s - start_s, ENDS_S[i], 0.1, "request %zu", i);
    cr_assert(!are_equal(&answers[0].outputs, &answers[2].outputs) &&
              are_equal(&answers[2].outputs, &answers[4].outputs));
    end(answers, COUNT_OF(answers));
}

Test(experts, a_small_backward_batch_waits_for_the_callers_just_answered_and_not_for_long)
{
    struct answer answers[9];
    begin(EXPERT_FFN, 10);
    for (size_t round = 0, count = 0; round < 2; round++) {
        direction = FORWARD;
        for (size_t i = 0; i < 2 + round; i++)
            ask("expert.0", 1, HIDDEN, &answers[count++]);
        AWAIT(pending == 0);
        double start_s = testbed_now_s();
        direction = BACKWARD;
        for (size_t i = 0; i < 2; i++) { // the second time, the third caller never comes back
            ask("expert.0", 1, HIDDEN, &answers[count++]);
            testbed_run_for(0.1);
        }
        AWAIT(pending == 0);
        cr_expect_eq(expert_server_status(server).counts.batches[BACKWARD], round + 1);
        cr_expect_float_eq(answers[count - 1].time_s - start_s, round ? 2 : 1.1, 0.05);
    }
    end(answers, COUNT_OF(answers));
}

Test(experts, a_small_batch_waits_a_while_for_more_and_nop_delay_takes_its_time)
{
    struct answer answers[3];
    options.min_batch_rows = 2;
    begin(EXPERT_NOP_DELAY, 10);
    for (size_t first = 0; first < 2; first++) {
        double start_s = testbed_now_s();
        for (size_t i = first; i <= 2 * first; i++)
            ask("expert.0", 1, HIDDEN, &answers[i]);
        AWAIT(pending == 0);
        cr_expect_float_eq(answers[first].time_s - start_s, first ? 1.5 : 2.5, 0.05);
    }
    end(answers, COUNT_OF(answers));
}

Test(experts, streams_wait_while_memory_is_short_and_a_draining_server_finishes_what_it_has)
{
    struct answer answers[9];
    options.held_bytes_limit = 20 * MIB;
    begin(EXPERT_NOP, 50000);
    for (size_t i = 0; i < 8; i++)
        ask("expert.0", 40000, HIDDEN, &answers[i]);
    testbed_run_for(0.5);
    expert_server_drain(server);
    ask("expert.0", 1, HIDDEN, &answers[8]);
    for (int step = 0; pending && step < 1000; step++) {
        cr_assert_leq(expert_server_status(server).held_bytes, 32 * MIB);
        testbed_run_for(0.05);
    }
    for (size_t i = 0; i < 8; i++)
        cr_expect(!answers[i].failure && answers[i].outputs.count == 1);
    expect_contains(answers[8].detail, "shutting down");
    end(answers, COUNT_OF(answers));
}
