// Whole averagers: values, modes, cancelling and downloads.
#include "net/averaging/messages.h"
#include "net/wire/proto.h"
#include "tests/support/averagers.h"

#include <malloc.h>

IN_BOTH_WORLDS(averaging, weights_clients_and_auxiliary_peers)
{
    static const enum averager_mode MODES[] = {MODE_NODE, MODE_CLIENT, MODE_AUX, MODE_NODE};
    averagers_open(backend, 4, "");
    for (unsigned peer = 0; peer < 4; peer++) {
        test_options.mode = MODES[peer];
        averagers_add(peer, 100001);
    }
    for (unsigned peer = 0; peer < 4; peer++)
        start_step(peer, peer + 1);
    AWAIT(pending_count == 0);
    for (unsigned peer = 0; peer < 4; peer++) {
        expect_all(peer, STEP_FULL, (2 * 1 + 4 * 3) / 7.0);
        cr_expect_str_eq(test_peers[peer].gathered, "oooo");
    }
    averagers_close();
}

IN_BOTH_WORLDS(averaging, every_codec_and_several_connections)
{
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        averagers_open(backend, 3, "");
        test_options.codec = codec;
        test_options.connections = 3;
        averagers_add_all(3, 200000);
        start_steps(3);
        AWAIT(pending_count == 0);
        for (unsigned peer = 0; peer < 3; peer++)
            expect_all(peer, STEP_FULL, 1);
        cr_expect_eq(test_peers[0].report.most_connections, 3);
        averagers_close();
    }
}

// With a difference for each, x + (mean - x) would round differently for values that lie far apart.
IN_BOTH_WORLDS(averaging, uncompressed_members_end_with_the_same_bits_unless_one_takes_only_a_share)
{
    for (int is_partial = 0; is_partial < 2; is_partial++) {
        averagers_open(backend, 3, "");
        for (unsigned peer = 0; peer < 3; peer++) {
            test_options.alpha = is_partial && peer == 1 ? 0.5F : 1;
            averagers_add(peer, 30001);
            random_floats(&(struct random){peer}, test_peers[peer].values, 30001,
                          is_partial ? 0 : powf(100, (float)peer));
            test_peers[peer].values[30000] = test_peers[peer].values[0] = 3.0F * (float)(peer == 1);
        }
        start_steps(3);
        AWAIT(pending_count == 0);
        for (unsigned peer = 0; peer < 3; peer++) {
            float expected = is_partial && peer == 1 ? 2 : 1;
            cr_expect_float_eq(test_peers[peer].values[0], expected, 1e-6);
            cr_expect_float_eq(test_peers[peer].values[30000], expected, 1e-6);
            cr_expect(is_partial || span_equal(span_of(test_peers[peer].values, 30001 * sizeof(float)),
                                               span_of(test_peers[0].values, 30001 * sizeof(float))));
        }
        averagers_close();
    }
}

// It answers every part at once, and reads nothing until it is told to.
static struct {
    handle stream;
    size_t messages, altered_values;
} hasty;

static void on_hasty_message(void *context, struct payload *message)
{
    struct arena arena = {0};
    struct tensor part;
    cr_assert(averaging_read_data(message, &part, &arena));
    struct span bytes = part.data ? payload_flatten(part.data, &arena) : (struct span){0};
    for (size_t i = 0; i < bytes.size; i++)
        hasty.altered_values += bytes.data[i] != 0;
    hasty.messages++;
    world_grant(context, hasty.stream, message->size);
    payload_release(part.data);
    arena_free(&arena);
}

static void on_hasty_ended(void *context)
{
    world_finish(context, hasty.stream);
}

static void on_hasty_closed(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
    averagers_count_done();
}

static void answer_hastily(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_hasty_message, on_hasty_ended, NULL, on_hasty_closed};
    hasty.stream = request->id;
    pending_count++;
    world_accept(context, request->id, &(struct stream_reader){&EVENTS, context, 0, 60 * NS_PER_S});
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = CODE_AVERAGED_PART;
    struct payload *zeros = payload_of_block(block_try_map(test_options.part_bytes), test_options.part_bytes);
    struct tensor delta = {DTYPE_FLOAT32, 1, {(uint32_t)(test_options.part_bytes / sizeof(float))}, zeros};
    for (size_t i = 0; i < test_peers[0].count * sizeof(float) / test_options.part_bytes; i++)
        world_send(context, request->id, averaging_write_data(&fields, &delta));
    payload_release(zeros);
}

// Uncompressed parts are sent from the tensor itself, which is the caller's again as soon as the step has ended.
IN_BOTH_WORLDS(averaging, a_reducer_that_answers_before_it_reads_never_sees_later_values)
{
    averagers_open(backend, 2, "");
    test_options.atomic = ATOMIC_OFF;
    test_options.mode = MODE_CLIENT;
    averagers_add(0, MIB / sizeof(float));
    test_options.mode = MODE_NODE;
    test_options.silence_ns = NS_PER_S / 2;
    averagers_add(1, MIB / sizeof(float));
    struct world *world = testbed.peers[1];
    world_serve(world, "test::DecentralizedAverager.rpc_aggregate_part", HANDLER_STREAM, answer_hastily, world);
    start_steps(2);
    AWAIT(test_peers[1].report.member_count); // it has given up on the parts that it never got
    for (size_t i = 0; test_peers[0].report.member_count && i < test_peers[0].count; i++)
        test_peers[0].values[i] = 1;
    world_grant(world, hasty.stream, MIB);
    AWAIT(pending_count == 0);
    cr_expect(hasty.messages > 64 && hasty.altered_values == 0, "%zu messages", hasty.messages);
    cr_expect_eq(test_peers[0].report.status, STEP_FULL, "%s", test_peers[0].cause);
    averagers_close();
}

Test(averaging, sums_do_not_depend_on_who_comes_first)
{
    const float values[] = {1e8F, 1, -1e8F, 3};
    float results[2][4];
    for (unsigned slow = 0; slow < 2; slow++) {
        averagers_open(&SIM_BACKEND, 4, "");
        averagers_add_all(4, 4 * 4096);
        for (unsigned peer = 0; peer < 4; peer++)
            for (size_t i = 0; i < test_peers[peer].count; i++)
                test_peers[peer].values[i] = values[peer];
        start_steps(4);
        await_allreduce(2 * slow);
        testbed.env->ops->slow(testbed.env, 2 * slow, 1000);
        AWAIT(pending_count == 0);
        for (size_t part = 0; part < 4; part++)
            results[slow][part] = test_peers[1].values[4096 * part];
        averagers_close();
    }
    for (size_t i = 0; i < 8; i++)
        cr_expect_eq(results[i / 4][i % 4], results[0][0]);
}

Test(averaging, very_unequal_bandwidths_work_among_apiary_peers_and_are_refused_beside_stock)
{
    const double bandwidths[] = {1000, 500, 10};
    averagers_open(&SIM_BACKEND, 3, "");
    for (unsigned peer = 0; peer < 3; peer++) {
        test_options.bandwidth = bandwidths[peer];
        averagers_add(peer, 100000);
    }
    start_steps(3);
    AWAIT(pending_count == 0);
    for (unsigned peer = 0; peer < 3; peer++)
        expect_all(peer, STEP_FULL, 1);
    size_t ends[3], count;
    const struct part *parts = averager_parts(test_peers[0].averager, &count);
    cr_assert(shares_divide(parts, count, bandwidths, 3, false, ends) && ends[1] == count && ends[0] > count / 2);
    cr_assert_not(shares_divide(parts, count, bandwidths, 3, true, ends));
    averagers_close();
}

Test(averaging, a_peer_with_a_nan_fails_before_it_sends)
{
    averagers_open(&SIM_BACKEND, 3, "");
    averagers_add_all(3, 10000);
    test_peers[2].values[9999] = NAN;
    start_steps(3);
    AWAIT(pending_count == 0);
    expect_contains(test_peers[2].cause, "NaN");
    expect_all(0, STEP_FULL, 0.5);
    cr_expect_str_eq(test_peers[1].gathered, "oo");
    averagers_close();
}

Test(averaging, a_sender_is_dropped_from_its_first_bad_part)
{
    averagers_open(&SIM_BACKEND, 3, SLOW_LINKS);
    test_options.atomic = ATOMIC_OFF;
    averagers_add_all(3, 30 * 4096);
    start_steps(3);
    testbed_run_for(0.01); // it has checked its values
    for (size_t part = 0; part < 30; part++)
        test_peers[2].values[4096 * part] = part % 10 == 5 ? INFINITY : 2;
    AWAIT(pending_count == 0);
    cr_expect_str_eq(test_peers[0].gathered, "oox");
    expect_contains(test_peers[0].cause, "not finite");
    cr_expect(test_peers[0].report.status == STEP_PARTIAL && count_of(0, 0.5) > 0 && count_of(0, 1) > 0);
    cr_expect_eq(count_of(0, 0) + count_of(0, 0.5) + count_of(0, 1), test_peers[0].count);
    averagers_close();
}

Test(averaging, a_peer_without_a_group_says_what_it_saw)
{
    averagers_open(&SIM_BACKEND, 2, "");
    averagers_add(0, 100);
    averagers_add(1, 101);
    start_steps(2);
    AWAIT(pending_count == 0);
    for (unsigned peer = 0; peer < 2; peer++) {
        expect_all(peer, STEP_FAILED, peer);
        expect_contains(test_peers[peer].cause, "test.0b, where 1 other peer was declared");
        expect_contains(test_peers[peer].cause, peer_id_to_text(&testbed.peers[1 - peer]->self).text);
        expect_contains(test_peers[peer].cause, "other shapes");
    }
    cr_expect_lt(testbed.env->thread_context->traffic.messages, 400, "the polling is not paced");
    averagers_close();
}

Test(averaging, a_link_that_is_slow_but_moving_is_not_dropped)
{
    averagers_open(&SIM_BACKEND, 3, "hosts = [{count = 1, uplink = '1 Mbit/s'}]");
    test_options.part_bytes = 2 * MIB;
    averagers_add_all(3, 6 * MIB);
    start_steps(3);
    AWAIT(pending_count == 0);
    for (unsigned peer = 0; peer < 3; peer++)
        expect_all(peer, STEP_FULL, 1);
    cr_expect_gt(test_peers[1].report.allreduce_ns, 20 * test_options.silence_ns);
    averagers_close();
}

Test(averaging, a_frozen_member_is_named_and_the_others_stay)
{
    averagers_open(&SIM_BACKEND, 3, "network.rtt = '40 ms'");
    test_options.part_bytes = 512 * KIB;
    test_options.atomic = ATOMIC_OFF;
    averagers_add_all(3, 9 * MIB);
    start_steps(3);
    await_allreduce(2);
    testbed_run_for(0.05);
    freeze_peer(2);
    AWAIT(pending_count == 1);
    for (unsigned peer = 0; peer < 2; peer++) {
        cr_expect_str_eq(test_peers[peer].gathered, "oox", "%s", test_peers[peer].cause);
        cr_expect(test_peers[peer].report.allreduce_ns < 2 * test_options.silence_ns);
        cr_expect(count_of(peer, 0.5) > 5 * MIB &&
                  count_of(peer, 0.5) + count_of(peer, 1) + count_of(peer, peer) >= 9 * MIB);
    }
    averagers_close();
}

IN_BOTH_WORLDS(averaging, a_step_can_be_cancelled_and_the_next_works)
{
    averagers_open(backend, 2, "");
    averagers_add_all(2, 1000);
    start_step(0, 1);
    testbed_run_for(0.05);
    averager_cancel(test_peers[0].averager);
    AWAIT(pending_count == 0);
    expect_contains(test_peers[0].cause, "cancelled");
    start_steps(2);
    AWAIT(pending_count == 0);
    expect_all(0, STEP_FULL, 0.5);
    averagers_close();
}

Test(averaging, cancelling_an_all_reduce_ends_it_at_once)
{
    averagers_open(&SIM_BACKEND, 3, SLOW_LINKS);
    averagers_add_all(3, MIB);
    start_steps(3);
    await_allreduce(0);
    testbed_run_for(1);
    averager_cancel(test_peers[0].averager);
    testbed_run_for(0.01);
    cr_assert_eq(pending_count, 2);
    AWAIT(pending_count == 0);
    cr_expect_str_eq(test_peers[1].gathered, "xoo");
    averagers_close();
}

Test(averaging, a_peer_that_fell_behind_finds_the_swarms_round)
{
    averagers_open(&SIM_BACKEND, 2, "");
    test_options.tags_rounds = true;
    averagers_add_all(3, 10);
    for (int round = 0; round < 20; round++) {
        start_steps(2);
        AWAIT(pending_count == 0);
    }
    start_step(2, 1);
    testbed_run_for(8);
    start_step(0, 1);
    AWAIT(pending_count == 0);
    expect_all(2, STEP_FULL, 0.5); // its own state is too old to count
    cr_expect_str_eq(test_peers[0].gathered, "o-s");
    cr_expect_eq(averager_round(test_peers[2].averager), 21);
    averagers_close();
}

// Peer 1 gives up at another point of each round.
Test(averaging, a_thousand_failed_rounds_leave_memory_flat)
{
    averagers_open(&SIM_BACKEND, 2, "");
    test_options.matchmaking_ns = test_options.silence_ns = NS_PER_S;
    averagers_add_all(2, 20000);
    size_t early_bytes = 0, failures = 0;
    for (int round = 0; failures < 1100; round++) {
        early_bytes = failures <= 100 ? mallinfo2().uordblks : early_bytes;
        start_steps(2);
        testbed_run_for(round % 40 * 2e-4);
        averager_cancel(test_peers[1].averager);
        AWAIT(pending_count == 0);
        failures += test_peers[0].report.status != STEP_FULL;
    }
    cr_expect_lt(mallinfo2().uordblks, early_bytes + 32 * KIB);
    averagers_close();
}
