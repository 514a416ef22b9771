// Who a leader waits for, and for how long.
#include "net/averaging/messages.h"
#include "tests/support/averagers.h"

static double slowest_step_s(unsigned first, unsigned end)
{
    for (unsigned peer = first; peer < end; peer++)
        if (testbed.peers[peer])
            start_step(peer, 1);
    double started_s = testbed_now_s();
    AWAIT(pending_count == 0);
    for (unsigned peer = first; peer < end; peer++)
        cr_expect(!testbed.peers[peer] || test_peers[peer].report.status == STEP_FULL, "peer %u: %s", peer,
                  test_peers[peer].cause);
    return testbed_now_s() - started_s;
}

static void add_grid(unsigned count, unsigned bit_count)
{
    static char bits[GROUP_BITS_MAX + 1];
    test_options.tags_rounds = true;
    test_options.initial_group_bits = bits;
    for (unsigned peer = 0; peer < count; peer++) {
        for (unsigned i = 0; i <= bit_count; i++)
            bits[i] = i < bit_count ? (char)('0' + (peer >> i & 1)) : '\0';
        averagers_add(peer, 100);
    }
    testbed_run_for(1);
}

Test(matchmaking, survivors_do_not_wait_for_the_dead_and_take_in_a_newcomer)
{
    for (unsigned i = 0; i < 4; i++) {
        averagers_open(&SIM_BACKEND, 4, "");
        test_options.tags_rounds = i & 1;
        averagers_add_all(5, 100); // the last never steps
        testbed_run_for(1);
        slowest_step_s(0, 4);
        testbed_stop(3);
        testbed_stop(2);
        for (int step = 0; step < 3; step++)
            cr_expect_lt(slowest_step_s(0, 2), 0.2, "case %u, step %d", i, step);
        test_options.mode = i & 2 ? MODE_CLIENT : MODE_NODE;
        averagers_add(5, 100);
        start_step(5, 1);
        for (int step = 0; step < 12 && test_peers[5].is_stepping; step++) {
            testbed_run_for(1);
            start_steps(2);
            AWAIT(!test_peers[0].is_stepping && !test_peers[1].is_stepping);
            testbed_run_for(0.1);
        }
        cr_expect(!test_peers[5].is_stepping && test_peers[5].report.member_count == 3, "case %u", i);
        averagers_close();
    }
}

Test(matchmaking, a_short_group_that_has_lost_nobody_waits_for_more_and_so_does_one_for_a_slow_member)
{
    averagers_open(&SIM_BACKEND, 4, "");
    averagers_add_all(4, 100);
    for (int step = 0; step < 2; step++)
        cr_expect_geq(slowest_step_s(0, 3), 5);
    slowest_step_s(0, 4);
    testbed_stop(3);
    slowest_step_s(0, 3);
    start_steps(2);
    testbed_run_for(3);
    start_step(2, 1);
    AWAIT(pending_count == 0);
    cr_expect_str_eq(test_peers[0].gathered, "ooo");
    averagers_close();
}

Test(matchmaking, a_frozen_member_costs_one_wait)
{
    averagers_open(&SIM_BACKEND, 4, "");
    averagers_add_all(4, 100);
    slowest_step_s(0, 4);
    freeze_peer(3);
    slowest_step_s(0, 3);
    cr_expect_lt(slowest_step_s(0, 3), 0.2);
    averagers_close();
}

Test(matchmaking, a_grid_with_gaps_or_a_peer_too_many_skips_no_round_and_waits_only_at_first)
{
    static const unsigned CASES[][2] = {{5, 0}, {9, 1}, {17, 2}, {14, 2}, {9, 2}};
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        unsigned count = CASES[i][0];
        averagers_open(&SIM_BACKEND, 4, "");
        add_grid(count, CASES[i][1]);
        for (uint64_t round = 1; round <= 12; round++) {
            double step_s = slowest_step_s(0, count);
            cr_expect(round == 1 || step_s < 1, "%u peers, round %u: %g s", count, (unsigned)round, step_s);
            for (unsigned peer = 0; peer < count; peer++)
                cr_assert_eq(averager_round(test_peers[peer].averager), round, "%u peers", count);
        }
        cr_expect_float_eq(test_peers[0].values[0], (count - 1) / 2.0, 0.05, "%u peers", count);
        averagers_close();
    }
}

Test(matchmaking, a_full_grid_has_the_exact_mean_after_two_rounds_and_a_death_costs_it_one_wait)
{
    averagers_open(&SIM_BACKEND, 4, "");
    add_grid(16, 2);
    slowest_step_s(0, 16);
    slowest_step_s(0, 16);
    for (unsigned peer = 0; peer < 16; peer++)
        expect_all(peer, STEP_FULL, 7.5);
    testbed_stop(7);
    slowest_step_s(0, 16);
    for (int round = 0; round < 4; round++)
        cr_expect_lt(slowest_step_s(0, 16), 1);
    averagers_close();
}

Test(matchmaking, a_target_beyond_any_roster_works_under_long_keys)
{
    averagers_open(&SIM_BACKEND, 2, "");
    test_options.target_group_size = GROUP_MEMBERS_MAX;
    test_options.initial_group_bits = "000000000000";
    averagers_add_all(2, 100);
    start_steps(2);
    AWAIT(pending_count == 0);
    expect_all(1, STEP_FULL, 0.5);
    averagers_close();
}

static handle stalled_stream;

static void keep_stalling(void *world, enum failure failure)
{
    if (failure)
        return;
    averaging_show_life(world, stalled_stream);
    world_after(world, NS_PER_S / 2, keep_stalling, world);
}

static void on_stalled_closed(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
}

static void stall(void *world, const struct request *request)
{
    static const struct stream_events EVENTS = {.closed = on_stalled_closed};
    stalled_stream = request->id;
    world_accept(world, request->id, &(struct stream_reader){&EVENTS, NULL, MIB, NEVER_NS});
    keep_stalling(world, FAILURE_NONE);
}

Test(matchmaking, a_leader_that_sends_only_keepalives_cannot_outlast_the_timeout)
{
    averagers_open(&SIM_BACKEND, 2, "");
    averagers_add_all(2, 100);
    world_serve(testbed.peers[0], "test::DecentralizedAverager.rpc_join_group", HANDLER_STREAM, stall,
                testbed.peers[0]);
    start_step(0, 1);
    testbed_run_for(1);
    start_step(1, 1);
    testbed_run_for(30);
    cr_expect(pending_count == 0 && stalled_stream != 0);
    expect_contains(test_peers[1].cause, "it fell silent");
    averagers_close();
}

Test(matchmaking, a_jump_of_the_calendar_clock_is_survived_or_named)
{
    static const double JUMPS_S[] = {3600, -3600, 20, -20, 2, -2};
    for (size_t i = 0; i < 2 * COUNT_OF(JUMPS_S); i++) {
        averagers_open(&SIM_BACKEND, 2, "");
        averagers_add_all(2, 100);
        step_timeout_ns = 60 * NS_PER_S;
        start_step(i % 2, 1);
        testbed_run_for(0.5);
        testbed.env->ops->jump_clock(testbed.env, 1, JUMPS_S[i / 2]);
        start_step(1 - i % 2, 1);
        AWAIT(pending_count == 0);
        if (test_peers[1].report.status != STEP_FULL)
            expect_contains(test_peers[1].cause, fabs(JUMPS_S[i / 2]) > 3 ? "clock has jumped" : "a group");
        cr_expect(fabs(JUMPS_S[i / 2]) > 3 || test_peers[1].report.status == STEP_FULL);
        averagers_close();
    }
}
