// Taking the state from donors: the newest, whole, and from many at once.
#include "tests/support/averagers.h"

static unsigned busy_donor(void)
{
    for (unsigned peer = 0;; peer = (peer + 1) % TEST_PEERS_MAX) {
        if (testbed.peers[peer] && averager_status(test_peers[peer].averager).upload_count)
            return peer;
        testbed_run_for(1e-3);
    }
}

IN_BOTH_WORLDS(download, a_download_brings_the_state_and_the_round_of_a_peer_that_has_stepped)
{
    averagers_open(backend, 2, "");
    averagers_add_all(4, 700000);
    averagers_add(4, 5);
    start_download(3);
    AWAIT(pending_count == 0);
    expect_contains(test_peers[3].cause, "no peer under the prefix test");
    averager_share_state(test_peers[2].averager);
    start_steps(2);
    AWAIT(pending_count == 0);
    testbed_run_for(0.1);
    start_download(4);
    AWAIT(pending_count == 0);
    expect_contains(test_peers[4].cause, "float32 [700000], and this peer's is float32 [5]");
    start_download(3);
    AWAIT(pending_count == 0);
    cr_expect(count_of(3, 0.5) == 700000 && averager_round(test_peers[3].averager) == 1, "%s", test_peers[3].cause);
    averagers_close();
}

Test(download, a_download_moves_on_from_a_dead_donor_and_is_all_or_nothing)
{
    for (unsigned deaths = 1; deaths <= 2; deaths++) {
        averagers_open(&SIM_BACKEND, 2, SLOW_LINKS);
        averagers_add_all(3, MIB);
        averager_share_state(test_peers[0].averager);
        averager_share_state(test_peers[1].averager);
        testbed_run_for(1);
        start_download(2);
        testbed_run_for(1); // it has chosen
        unsigned first = busy_donor();
        for (unsigned death = 0; death < deaths; death++) {
            unsigned donor = busy_donor();
            testbed_run_for(2);
            testbed_stop(donor);
        }
        AWAIT(pending_count == 0);
        cr_expect_eq(count_of(2, deaths == 1 ? 1 - first : 2), MIB, "%s", test_peers[2].cause);
        expect_contains(test_peers[2].cause, deaths == 1 ? "" : "none of 2 donors");
        averagers_close();
    }
}

Test(download, downloads_spread_over_the_donors)
{
    averagers_open(&SIM_BACKEND, 2, "");
    averagers_add_all(4, 10);
    size_t from[3] = {0};
    for (unsigned peer = 0; peer < 3; peer++)
        averager_share_state(test_peers[peer].averager);
    for (int i = 0; i < 60; i++) {
        testbed_run_for(0.1);
        start_download(3);
        AWAIT(pending_count == 0);
        from[(int)test_peers[3].values[0]]++;
    }
    cr_expect(from[0] > 8 && from[1] > 8 && from[2] > 8);
    averagers_close();
}

Test(download, a_download_outwaits_the_donors_long_all_reduce)
{
    averagers_open(&SIM_BACKEND, 2, "network.uplink = '500 kbit/s'");
    averagers_add_all(3, MIB);
    start_steps(2);
    await_allreduce(0);
    testbed_run_for(1);
    start_download(2);
    AWAIT(pending_count == 0);
    cr_expect_gt(test_peers[0].report.allreduce_ns, 5 * test_options.silence_ns);
    cr_expect_eq(count_of(2, 0.5), MIB, "%s", test_peers[2].cause);
    averagers_close();
}

static void step_all(unsigned count)
{
    start_steps(count);
    AWAIT(pending_count == 0);
}

static void download(unsigned peer)
{
    start_download(peer);
    AWAIT(pending_count == 0);
}

static void draw_values(unsigned peer, uint64_t seed, size_t count)
{
    random_floats(&(struct random){seed}, test_peers[peer].values, count, 1);
}

static bool have_same_bits(unsigned peer, unsigned other)
{
    return memcmp(test_peers[peer].values, test_peers[other].values, test_peers[peer].count * sizeof(float)) == 0;
}

// The first peers become donors with the same random bits, and all others are joiners.
static void open_swarm(unsigned donors, unsigned peers, size_t values, const char *tables)
{
    averagers_open(&SIM_BACKEND, MAX(donors, 2), tables);
    test_options.part_bytes = 512 * KIB;
    averagers_add_all(peers, values);
    for (unsigned peer = 0; peer < donors; peer++) {
        draw_values(peer, 1, values);
        averager_share_state(test_peers[peer].averager);
        averager_set_priority(test_peers[peer].averager, 1);
    }
    testbed_run_for(2);
}

static double timed_download(unsigned peer)
{
    double began_s = testbed_now_s();
    download(peer);
    cr_expect_str_empty(test_peers[peer].cause);
    return test_peers[peer].ended_s - began_s;
}

IN_BOTH_WORLDS(download, it_takes_the_highest_revision_and_never_goes_back_unless_asked_to)
{
    averagers_open(backend, 3, "");
    test_options.matchmaking_ns = NS_PER_S / 20;
    averagers_add_all(4, 1000);
    step_all(3);
    draw_values(0, 7, 1000);
    step_all(2);
    averager_set_priority(test_peers[2].averager, 100);
    averager_allow_sharing(test_peers[3].averager, false);
    testbed_run_for(0.1);
    for (int i = 0; i < 10; i++) {
        draw_values(3, 9, 1000);
        download(3);
        const struct test_peer *joiner = &test_peers[3];
        cr_expect(have_same_bits(3, 0) && joiner->download.revision == 2 && joiner->bytes_from[2] == 0, "%s",
                  joiner->cause);
    }
    averager_allow_sharing(test_peers[0].averager, false);
    averager_allow_sharing(test_peers[1].averager, false);
    download(3);
    cr_expect(test_peers[3].cause[0] && have_same_bits(3, 0));
    download_allows_older = true;
    download(3);
    cr_expect(have_same_bits(3, 2) && averager_status(test_peers[3].averager).revision == 1, "%s", test_peers[3].cause);
    averagers_close();
}

Test(download, among_donors_of_one_revision_the_priority_decides)
{
    averagers_open(&SIM_BACKEND, 2, "");
    averagers_add_all(4, 100);
    for (unsigned best = 0; best < 3; best++) {
        for (unsigned peer = 0; peer < 3; peer++) {
            averager_share_state(test_peers[peer].averager);
            averager_set_priority(test_peers[peer].averager, peer == best ? 2.5 : -1.0 * peer);
        }
        testbed_run_for(0.1);
        download(3);
        cr_expect_eq(count_of(3, best), 100);
    }
    averagers_close();
}

Test(download, donors_with_the_same_bits_share_by_their_speed_and_others_are_left_out)
{
    open_swarm(4, 5, 8 * MIB,
               "network.rtt = '30 ms'\nhosts = [{count = 1, uplink = '5 Mbit/s'}, {count = 1, uplink = '20 Mbit/s'}, "
               "{count = 1, uplink = '40 Mbit/s'}]");
    test_peers[3].values[0] += 1;
    cr_expect_lt(timed_download(4), 1.2 * 32 * MIB * 8 / 65e6);
    const uint64_t *from = test_peers[4].bytes_from;
    cr_expect(have_same_bits(4, 0) && from[3] == 0 && from[0] > MIB && from[1] > 3 * from[0] &&
              from[2] > 1.7 * (double)from[1]);
    averagers_close();
}

Test(download, a_donor_that_dies_or_freezes_costs_only_its_unfinished_pieces)
{
    for (int freezes = 0; freezes < 2; freezes++) {
        open_swarm(2, 3, 2 * MIB, SLOW_LINKS);
        double began_s = testbed_now_s();
        start_download(2);
        testbed_run_for(2);
        (freezes ? freeze_peer : testbed_stop)(1);
        AWAIT(pending_count == 0);
        const struct test_peer *joiner = &test_peers[2];
        cr_expect(have_same_bits(2, 0) && joiner->bytes_from[1] > MIB && joiner->bytes_from[0] < 7 * MIB);
        cr_expect_lt(joiner->ended_s - began_s, 7.5);
        averagers_close();
    }
}

Test(download, pieces_that_it_holds_are_not_sent_and_those_of_a_lost_donor_are_kept)
{
    open_swarm(1, 3, 2 * MIB, SLOW_LINKS);
    draw_values(2, 1, MIB);
    start_download(2);
    testbed_run_for(2.5);
    draw_values(1, 1, 2 * MIB);
    averager_share_state(test_peers[1].averager);
    testbed_run_for(0.5);
    testbed_stop(0);
    AWAIT(pending_count == 0);
    const uint64_t *from = test_peers[2].bytes_from;
    cr_expect(have_same_bits(2, 1) && from[0] > 2 * MIB && from[0] + from[1] == 4 * MIB, "%s", test_peers[2].cause);
    averagers_close();
}

Test(download, joiners_feed_each_other_from_one_copy_at_the_donor)
{
    open_swarm(1, TEST_PEERS_MAX, 2 * MIB, "network = {rtt = '20 ms', uplink = '16 Mbit/s', downlink = '16 Mbit/s'}");
    double began_s = testbed_now_s();
    for (unsigned peer = 1; peer < TEST_PEERS_MAX; peer++)
        start_download(peer);
    AWAIT(pending_count == 0);
    for (unsigned peer = 1; peer < TEST_PEERS_MAX; peer++)
        cr_expect(have_same_bits(peer, 0), "%s", test_peers[peer].cause);
    cr_expect_lt(testbed_now_s() - began_s, 3 * 8 * MIB * 8 / 16e6);
    averagers_close();
}

static size_t ask_count;

static void give_other_state(void *context, enum failure failure)
{
    static const int64_t COUNTS[] = {4, 5, 6};
    struct tensor tensor = {DTYPE_INT64, 1, {3}, payload_copy_of(span_of(COUNTS, sizeof COUNTS))};
    if (!failure)
        averager_give_state(context, span_of_text("\xa2hi"), &tensor, 1);
    payload_release(tensor.data);
}

static void note_ask(void *context)
{
    ask_count++;
    world_after(testbed.peers[0], 40 * NS_PER_S, give_other_state, context);
}

static void expect_other_state(void *context, const struct download_report *report)
{
    (void)context;
    cr_assert_null(report->error, "%s", report->error);
    int64_t counts[3];
    cr_assert(report->tensor_count == 1 && report->written_count == 0 && report->tensors->dtype == DTYPE_INT64);
    payload_read(report->tensors->data, 0, counts, sizeof counts);
    cr_expect(counts[2] == 6 && span_equal(report->metadata, span_of_text("\xa2hi")));
    averagers_count_done();
}

static void download_any_state(unsigned peer)
{
    pending_count++;
    averager_download(test_peers[peer].averager,
                      &(struct download_request){expect_other_state, .takes_any_state = true});
}

Test(download, a_slow_owner_is_asked_once_for_all_and_a_joiner_passes_its_state_on)
{
    open_swarm(1, 5, 100, "");
    averager_ask_for_state(test_peers[0].averager, note_ask, test_peers[0].averager);
    download_any_state(1);
    download_any_state(2);
    AWAIT(pending_count == 0);
    cr_expect(ask_count == 1 && count_of(1, 1) == 100);
    download(3);
    expect_contains(test_peers[3].cause, "its tensor 0 is int64 [3], and this peer's is float32 [100]");
    testbed_stop(0);
    testbed_run_for(2);
    download_any_state(4);
    AWAIT(pending_count == 0);
    averagers_close();
}

static void give_values(void *context, enum failure failure)
{
    struct tensor tensor = {DTYPE_FLOAT32, 1, {100}, payload_copy_of(span_of(test_peers[0].values, 400))};
    if (!failure)
        averager_give_state(context, span_of_text("\xc0"), &tensor, 1);
    payload_release(tensor.data);
}

static void give_values_later(void *context)
{
    world_after(testbed.peers[0], 20 * NS_PER_S, give_values, context);
}

Test(download, a_joiner_is_not_given_what_the_owner_was_asked_for_a_revision_ago)
{
    open_swarm(1, 3, 100, "");
    averager_ask_for_state(test_peers[0].averager, give_values_later, test_peers[0].averager);
    start_download(1);
    testbed_run_for(5);
    averager_skip_round(test_peers[0].averager);
    download(2);
    cr_expect(test_peers[2].download.revision == 1 && have_same_bits(2, 0), "%s", test_peers[2].cause);
    averagers_close();
}

Test(download, a_near_donors_high_priority_does_not_hide_a_far_donors_higher_revision)
{
    open_swarm(2, 3, 100,
               "hosts = [{count = 1, region = 'far'}, {count = 2, region = 'near'}]\n"
               "links = [{between = ['far', 'near'], rtt = '300 ms'}]");
    averager_skip_round(test_peers[0].averager);
    averager_set_priority(test_peers[1].averager, 100);
    testbed_run_for(5);
    download(2);
    cr_expect_eq(test_peers[2].download.revision, 1, "%s", test_peers[2].cause);
    averagers_close();
}

IN_BOTH_WORLDS(download, further_tensors_are_written_in_place_whatever_the_codec_and_the_protocol)
{
    static uint8_t bytes[3][70001];
    for (unsigned i = 0; i < 2 * 2; i++) {
        averagers_open(backend, 2, "");
        test_options.state_codec = i % 2 ? CODEC_FLOAT16 : CODEC_NONE;
        averagers_add_all(3, 30000);
        for (unsigned peer = 0; peer < 2; peer++) {
            memset(bytes[peer], (int)peer + 7, sizeof bytes[peer]);
            struct tensor tensors[] = {{DTYPE_UINT8, 1, {70001}, payload_of_block(block_borrow(bytes[peer]), 70001)},
                                       {DTYPE_INT16, 2, {0, 3}, payload_of_block(block_borrow(bytes[2]), 0)}};
            averager_set_state(test_peers[peer].averager, span_of_text(peer ? "\x02" : "\x01"), tensors, 2);
            payload_release(tensors[0].data);
            payload_release(tensors[1].data);
        }
        test_peers[0].values[5] = 1 + 1e-5F;
        averager_share_state(test_peers[0].averager);
        if (i / 2) // as a stock donor
            world_serve(testbed.peers[0], "test::DecentralizedAverager.apiary_offer", HANDLER_CALL, NULL, NULL);
        testbed_run_for(0.1);
        download(1);
        cr_expect(test_peers[1].download.written_count == 3 && bytes[1][70000] == 7, "case %u: %s", i,
                  test_peers[1].cause);
        cr_expect(count_of(1, 0) == 29999 && have_same_bits(1, 0) == !(i % 2));
        averager_allow_sharing(test_peers[0].averager, false);
        testbed_run_for(0.1);
        download(2);
        cr_expect(test_peers[2].download.written_count == 1 && have_same_bits(2, 1), "case %u: %s", i,
                  test_peers[2].cause);
        averagers_close();
    }
}

Test(download, a_state_with_a_nan_is_refused_for_the_next_best)
{
    open_swarm(2, 3, MIB, "");
    test_peers[0].values[MIB - 1] = NAN;
    averager_set_priority(test_peers[0].averager, 2);
    download(2);
    cr_expect(have_same_bits(2, 1));
    testbed_stop(1);
    download(2);
    cr_expect(test_peers[2].cause[0] && !isnan(test_peers[2].values[MIB - 1]));
    averagers_close();
}

// Peers 0 and 1 step every `period_s` with new values, until peer 2's download has ended.
static void download_while_training(double period_s)
{
    for (uint64_t round = 0; round < 3 || pending_count; round++) {
        draw_values(0, 10 + round, MIB);
        start_steps(2);
        AWAIT(!test_peers[0].is_stepping && !test_peers[1].is_stepping);
        for (int tenth = 0; tenth < 10; tenth++) {
            if (round == 2 && tenth == 7)
                start_download(2);
            testbed_run_for(period_s / 10);
        }
    }
}

Test(download, a_joiner_catches_up_or_is_told_the_two_rates)
{
    const struct download_report *report = &test_peers[2].download;
    open_swarm(2, 3, MIB, "hosts = [{count = 2}, {count = 1, downlink = '4 Mbit/s'}]");
    download_while_training(15);
    cr_expect(have_same_bits(2, 0) && report->passes > 1 && report->rounds_behind == 0 && report->bytes_per_s == 0,
              "%u passes, %u behind, %g", report->passes, (unsigned)report->rounds_behind, report->bytes_per_s);
    averagers_close();
    open_swarm(2, 3, MIB, "hosts = [{count = 2}, {count = 1, downlink = '4 Mbit/s'}]");
    download_while_training(4);
    cr_expect(!test_peers[2].cause[0] && report->passes == 1 && report->rounds_behind >= 2);
    cr_expect(fabs(report->bytes_per_s / 0.5e6 - 1) < 0.15 && fabs(report->needed_bytes_per_s / MIB - 1) < 0.15,
              "%g, %g", report->bytes_per_s, report->needed_bytes_per_s);
    averagers_close();
}

Test(download, a_third_revision_waits_for_room_and_does_not_fail)
{
    open_swarm(2, 5, MIB, "hosts = [{count = 2}, {count = 2, downlink = '500 kbit/s'}]");
    for (unsigned joiner = 2; joiner < 5; joiner++) {
        draw_values(0, joiner, MIB);
        start_steps(2);
        AWAIT(!test_peers[0].is_stepping && !test_peers[1].is_stepping);
        testbed_run_for(2);
        start_download(joiner);
        testbed_run_for(2);
    }
    double began_s = testbed_now_s();
    AWAIT(pending_count == 0);
    cr_expect(have_same_bits(4, 0) && test_peers[4].ended_s > began_s + 5 * to_seconds(test_options.silence_ns), "%s",
              test_peers[4].cause);
    averagers_close();
}

Test(download, serving_many_joiners_slows_the_donors_step_by_one_connection_at_most)
{
    double step_s[2];
    for (unsigned serves = 0; serves < 2; serves++) {
        open_swarm(2, 12, 4 * MIB, "network = {rtt = '20 ms', uplink = '20 Mbit/s'}");
        for (unsigned peer = 2; serves && peer < 12; peer++)
            start_download(peer);
        testbed_run_for(1);
        start_steps(2);
        AWAIT(pending_count == 0);
        step_s[serves] = to_seconds(test_peers[0].report.allreduce_ns);
        averagers_close();
    }
    cr_expect_lt(step_s[1], 2.1 * step_s[0], "%g against %g", step_s[1], step_s[0]);
}

IN_BOTH_WORLDS(download, it_can_be_cancelled_at_any_point_and_the_next_works)
{
    averagers_open(backend, 2, "");
    averagers_add_all(2, MIB);
    averager_share_state(test_peers[0].averager);
    testbed_run_for(0.1);
    size_t cancelled = 0;
    for (double delay_s = 1e-5; count_of(1, 1); delay_s *= 1.3) {
        start_download(1);
        if (cancelled)
            testbed_run_for(delay_s);
        averager_cancel(test_peers[1].averager);
        AWAIT(pending_count == 0);
        cancelled += test_peers[1].cause[0] != 0;
        cr_assert_eq(count_of(1, test_peers[1].cause[0] ? 1 : 0), MIB, "%s", test_peers[1].cause);
    }
    cr_expect_gt(cancelled, 0);
    averagers_close();
}
