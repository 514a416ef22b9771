// Whole averagers, driven by hand. Each starts with one tensor, all of whose values are its own number.
#include "net/averaging/averager.h"
#include "net/averaging/messages.h"
#include "net/wire/proto.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

#include <malloc.h>

#define PEERS_MAX 8
#define SLOW_LINKS "network = {rtt = '40 ms', uplink = '8 Mbit/s'}\n"

static struct test_peer {
    struct dht *dht;
    struct averager *averager;
    float *values;
    size_t count;
    struct step_report report;
    char cause[2048], gathered[PEERS_MAX + 1];
} test_peers[PEERS_MAX];
static struct averager_options options;
static size_t pending;

static void count_done(void)
{
    pending--;
    testbed_wake();
}

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    cr_assert_null(joined.error);
    count_done();
}

static void begin(const struct run_backend *backend, unsigned peer_count, const char *tables)
{
    options = averager_default_options("test");
    options.target_group_size = peer_count;
    options.part_bytes = 16 * KIB;
    testbed_open(backend, PEERS_MAX, tables, NULL);
}

static void add(unsigned peer, size_t count)
{
    struct test_peer *test_peer = &test_peers[peer];
    struct dht_options dht_options = dht_default_options();
    *test_peer = (struct test_peer){dht_create(testbed_start(peer), &dht_options), .count = count};
    pending++;
    dht_join(test_peer->dht, peer ? testbed_introduce(peer, 0) : NULL, peer > 0, on_joined, NULL);
    AWAIT(pending == 0);
    uint8_t *bytes;
    struct tensor tensor = {DTYPE_FLOAT32, 1, {(uint32_t)count}, payload_allocate(count * sizeof(float), &bytes)};
    test_peer->values = (float *)(void *)bytes;
    for (size_t i = 0; i < count; i++)
        test_peer->values[i] = (float)peer;
    test_peer->averager = averager_create(test_peer->dht, &options, &tensor, 1);
    payload_release(tensor.data);
}

static void add_all(unsigned peer_count, size_t count)
{
    for (unsigned peer = 0; peer < peer_count; peer++)
        add(peer, count);
}

static void end(void)
{
    testbed_close();
    for (struct test_peer *each = test_peers; each < test_peers + PEERS_MAX; each++) {
        averager_free(each->averager);
        if (each->dht)
            dht_free(each->dht);
        *each = (struct test_peer){0};
    }
}

static void on_stepped(void *context, const struct step_report *report)
{
    struct test_peer *test_peer = context;
    test_peer->report = *report;
    snprintf(test_peer->cause, sizeof test_peer->cause, "%s", report->cause ? report->cause : "");
    memset(test_peer->gathered, '-', PEERS_MAX);
    for (size_t i = 0; i < report->member_count; i++)
        test_peer->gathered[report->members[i].user_data.data[0] - 'a'] = report->members[i].loss ? 'x' : 'o';
    count_done();
}

static void start_step(unsigned peer, double weight)
{
    uint8_t letter = (uint8_t)('a' + peer);
    pending++;
    averager_step(test_peers[peer].averager, &(struct step_request){weight, span_of(&letter, 1), 20 * NS_PER_S,
                                                                    .done = on_stepped, .context = &test_peers[peer]});
}

static void start_steps(unsigned peer_count)
{
    for (unsigned peer = 0; peer < peer_count; peer++)
        start_step(peer, 1);
}

static size_t count_of(unsigned peer, double value)
{
    size_t count = 0;
    for (size_t i = 0; i < test_peers[peer].count; i++)
        count += fabs(test_peers[peer].values[i] - value) < 1e-5;
    return count;
}

static void expect_all(unsigned peer, enum step_status status, double value)
{
    cr_expect_eq(test_peers[peer].report.status, status, "peer %u: %s", peer, test_peers[peer].cause);
    cr_expect_eq(count_of(peer, value), test_peers[peer].count, "peer %u has %g", peer, test_peers[peer].values[0]);
}

static void await_allreduce(unsigned peer)
{
    while (!averager_status(test_peers[peer].averager).is_reducing)
        testbed_run_for(1e-3);
}

static void freeze(unsigned peer)
{
    testbed.env->ops->freeze(testbed.env, peer, true);
}

IN_BOTH_WORLDS(averaging, weights_clients_and_auxiliary_peers)
{
    static const enum averager_mode MODES[] = {MODE_NODE, MODE_CLIENT, MODE_AUX, MODE_NODE};
    begin(backend, 4, "");
    for (unsigned peer = 0; peer < 4; peer++) {
        options.mode = MODES[peer];
        add(peer, 100001);
    }
    for (unsigned peer = 0; peer < 4; peer++)
        start_step(peer, peer + 1);
    AWAIT(pending == 0);
    for (unsigned peer = 0; peer < 4; peer++) {
        expect_all(peer, STEP_FULL, (2 * 1 + 4 * 3) / 7.0);
        cr_expect_str_eq(test_peers[peer].gathered, "oooo----");
    }
    end();
}

IN_BOTH_WORLDS(averaging, every_codec_and_several_connections)
{
    for (enum codec codec = 0; codec < CODEC_COUNT; codec++) {
        begin(backend, 3, "");
        options.codec = codec;
        options.connections = 3;
        add_all(3, 200000);
        start_steps(3);
        AWAIT(pending == 0);
        for (unsigned peer = 0; peer < 3; peer++)
            expect_all(peer, STEP_FULL, 1);
        cr_expect_eq(test_peers[0].report.most_connections, 3);
        end();
    }
}

// With a difference for each, x + (mean - x) would round differently for values that lie far apart.
IN_BOTH_WORLDS(averaging, uncompressed_members_end_with_the_same_bits_unless_one_takes_only_a_share)
{
    for (int is_partial = 0; is_partial < 2; is_partial++) {
        begin(backend, 3, "");
        for (unsigned peer = 0; peer < 3; peer++) {
            options.alpha = is_partial && peer == 1 ? 0.5F : 1;
            add(peer, 30001);
            random_floats(&(struct random){peer}, test_peers[peer].values, 30001,
                          is_partial ? 0 : powf(100, (float)peer));
            test_peers[peer].values[30000] = test_peers[peer].values[0] = 3.0F * (float)(peer == 1);
        }
        start_steps(3);
        AWAIT(pending == 0);
        for (unsigned peer = 0; peer < 3; peer++) {
            float expected = is_partial && peer == 1 ? 2 : 1;
            cr_expect_float_eq(test_peers[peer].values[0], expected, 1e-6);
            cr_expect_float_eq(test_peers[peer].values[30000], expected, 1e-6);
            cr_expect(is_partial || span_equal(span_of(test_peers[peer].values, 30001 * sizeof(float)),
                                               span_of(test_peers[0].values, 30001 * sizeof(float))));
        }
        end();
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
    count_done();
}

static void answer_hastily(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {on_hasty_message, on_hasty_ended, NULL, on_hasty_closed};
    hasty.stream = request->id;
    pending++;
    world_accept(context, request->id, &(struct stream_reader){&EVENTS, context, 0, 60 * NS_PER_S});
    Pb__AveragingData fields = PB__AVERAGING_DATA__INIT;
    fields.code = CODE_AVERAGED_PART;
    struct payload *zeros = payload_of_block(block_try_map(options.part_bytes), options.part_bytes);
    struct tensor delta = {DTYPE_FLOAT32, 1, {(uint32_t)(options.part_bytes / sizeof(float))}, zeros};
    for (size_t i = 0; i < test_peers[0].count * sizeof(float) / options.part_bytes; i++)
        world_send(context, request->id, averaging_write_data(&fields, &delta));
    payload_release(zeros);
}

// Uncompressed parts are sent from the tensor itself, which is the caller's again as soon as the step has ended.
IN_BOTH_WORLDS(averaging, a_reducer_that_answers_before_it_reads_never_sees_later_values)
{
    begin(backend, 2, "");
    options.mode = MODE_CLIENT;
    add(0, MIB / sizeof(float));
    options.mode = MODE_NODE;
    options.silence_ns = NS_PER_S / 2;
    add(1, MIB / sizeof(float));
    struct world *world = testbed.peers[1];
    world_serve(world, "test::DecentralizedAverager.rpc_aggregate_part", HANDLER_STREAM, answer_hastily, world);
    start_steps(2);
    AWAIT(test_peers[1].report.member_count); // it has given up on the parts that it never got
    for (size_t i = 0; test_peers[0].report.member_count && i < test_peers[0].count; i++)
        test_peers[0].values[i] = 1;
    world_grant(world, hasty.stream, MIB);
    AWAIT(pending == 0);
    cr_expect(hasty.messages > 64 && hasty.altered_values == 0, "%zu messages", hasty.messages);
    cr_expect_eq(test_peers[0].report.status, STEP_FULL, "%s", test_peers[0].cause);
    end();
}

Test(averaging, sums_do_not_depend_on_who_comes_first)
{
    const float values[] = {1e8F, 1, -1e8F, 3};
    float results[2][4];
    for (unsigned slow = 0; slow < 2; slow++) {
        begin(&SIM_BACKEND, 4, "");
        add_all(4, 4 * 4096);
        for (unsigned peer = 0; peer < 4; peer++)
            for (size_t i = 0; i < test_peers[peer].count; i++)
                test_peers[peer].values[i] = values[peer];
        start_steps(4);
        await_allreduce(2 * slow);
        testbed.env->ops->slow(testbed.env, 2 * slow, 1000);
        AWAIT(pending == 0);
        for (size_t part = 0; part < 4; part++)
            results[slow][part] = test_peers[1].values[4096 * part];
        end();
    }
    for (size_t i = 0; i < 8; i++)
        cr_expect_eq(results[i / 4][i % 4], results[0][0]);
}

Test(averaging, very_unequal_bandwidths_work_among_apiary_peers_and_are_refused_beside_stock)
{
    const double bandwidths[] = {1000, 500, 10};
    begin(&SIM_BACKEND, 3, "");
    for (unsigned peer = 0; peer < 3; peer++) {
        options.bandwidth = bandwidths[peer];
        add(peer, 100000);
    }
    start_steps(3);
    AWAIT(pending == 0);
    for (unsigned peer = 0; peer < 3; peer++)
        expect_all(peer, STEP_FULL, 1);
    size_t ends[3], count;
    const struct part *parts = averager_parts(test_peers[0].averager, &count);
    cr_assert(shares_divide(parts, count, bandwidths, 3, false, ends) && ends[1] == count && ends[0] > count / 2);
    cr_assert_not(shares_divide(parts, count, bandwidths, 3, true, ends));
    end();
}

Test(averaging, a_peer_with_a_nan_fails_before_it_sends)
{
    begin(&SIM_BACKEND, 3, "");
    add_all(3, 10000);
    test_peers[2].values[9999] = NAN;
    start_steps(3);
    AWAIT(pending == 0);
    expect_contains(test_peers[2].cause, "NaN");
    expect_all(0, STEP_FULL, 0.5);
    cr_expect_str_eq(test_peers[1].gathered, "oo------");
    end();
}

Test(averaging, a_sender_is_dropped_from_its_first_bad_part)
{
    begin(&SIM_BACKEND, 3, SLOW_LINKS);
    add_all(3, 30 * 4096);
    start_steps(3);
    testbed_run_for(0.01); // it has checked its values
    for (size_t part = 0; part < 30; part++)
        test_peers[2].values[4096 * part] = part % 10 == 5 ? INFINITY : 2;
    AWAIT(pending == 0);
    cr_expect_str_eq(test_peers[0].gathered, "oox-----");
    expect_contains(test_peers[0].cause, "not finite");
    cr_expect(test_peers[0].report.status == STEP_PARTIAL && count_of(0, 0.5) > 0 && count_of(0, 1) > 0);
    cr_expect_eq(count_of(0, 0) + count_of(0, 0.5) + count_of(0, 1), test_peers[0].count);
    end();
}

Test(averaging, a_peer_without_a_group_says_what_it_saw)
{
    begin(&SIM_BACKEND, 2, "");
    add(0, 100);
    add(1, 101);
    start_steps(2);
    AWAIT(pending == 0);
    for (unsigned peer = 0; peer < 2; peer++) {
        expect_all(peer, STEP_FAILED, peer);
        expect_contains(test_peers[peer].cause, "test.0b, where 1 other peer was declared");
        expect_contains(test_peers[peer].cause, peer_id_to_text(&testbed.peers[1 - peer]->self).text);
        expect_contains(test_peers[peer].cause, "other shapes");
    }
    cr_expect_lt(testbed.env->thread_context->traffic.messages, 400, "the polling is not paced");
    end();
}

Test(averaging, a_link_that_is_slow_but_moving_is_not_dropped)
{
    begin(&SIM_BACKEND, 3, "hosts = [{count = 1, uplink = '1 Mbit/s'}]");
    options.part_bytes = 2 * MIB;
    add_all(3, 6 * MIB);
    start_steps(3);
    AWAIT(pending == 0);
    for (unsigned peer = 0; peer < 3; peer++)
        expect_all(peer, STEP_FULL, 1);
    cr_expect_gt(test_peers[1].report.allreduce_ns, 20 * options.silence_ns);
    end();
}

Test(averaging, a_frozen_member_is_named_and_the_others_stay)
{
    begin(&SIM_BACKEND, 3, "network.rtt = '40 ms'");
    options.part_bytes = 512 * KIB;
    add_all(3, 9 * MIB);
    start_steps(3);
    await_allreduce(2);
    testbed_run_for(0.05);
    freeze(2);
    AWAIT(pending == 1);
    for (unsigned peer = 0; peer < 2; peer++) {
        cr_expect_str_eq(test_peers[peer].gathered, "oox-----", "%s", test_peers[peer].cause);
        cr_expect(test_peers[peer].report.allreduce_ns < 2 * options.silence_ns);
        cr_expect(count_of(peer, 0.5) > 5 * MIB &&
                  count_of(peer, 0.5) + count_of(peer, 1) + count_of(peer, peer) >= 9 * MIB);
    }
    end();
}

IN_BOTH_WORLDS(averaging, a_step_can_be_cancelled_and_the_next_works)
{
    begin(backend, 2, "");
    add_all(2, 1000);
    start_step(0, 1);
    testbed_run_for(0.05);
    averager_cancel(test_peers[0].averager);
    AWAIT(pending == 0);
    expect_contains(test_peers[0].cause, "cancelled");
    start_steps(2);
    AWAIT(pending == 0);
    expect_all(0, STEP_FULL, 0.5);
    end();
}

Test(averaging, cancelling_an_all_reduce_ends_it_at_once)
{
    begin(&SIM_BACKEND, 3, SLOW_LINKS);
    add_all(3, MIB);
    start_steps(3);
    await_allreduce(0);
    testbed_run_for(1);
    averager_cancel(test_peers[0].averager);
    testbed_run_for(0.01);
    cr_assert_eq(pending, 2);
    AWAIT(pending == 0);
    cr_expect_str_eq(test_peers[1].gathered, "xoo-----");
    end();
}

Test(averaging, a_peer_that_fell_behind_finds_the_swarms_round)
{
    begin(&SIM_BACKEND, 2, "");
    options.tags_rounds = true;
    add_all(3, 10);
    for (int round = 0; round < 20; round++) {
        start_steps(2);
        AWAIT(pending == 0);
    }
    start_step(2, 1);
    testbed_run_for(8);
    start_step(0, 1);
    AWAIT(pending == 0);
    expect_all(2, STEP_FULL, 1.25);
    cr_expect_eq(averager_round(test_peers[2].averager), 21);
    end();
}

// Peer 1 gives up at another point of each round.
Test(averaging, a_thousand_failed_rounds_leave_memory_flat)
{
    begin(&SIM_BACKEND, 2, "");
    options.matchmaking_ns = options.silence_ns = NS_PER_S;
    add_all(2, 20000);
    size_t early_bytes = 0, failures = 0;
    for (int round = 0; failures < 1100; round++) {
        early_bytes = failures <= 100 ? mallinfo2().uordblks : early_bytes;
        start_steps(2);
        testbed_run_for(round % 40 * 2e-4);
        averager_cancel(test_peers[1].averager);
        AWAIT(pending == 0);
        failures += test_peers[0].report.status != STEP_FULL;
    }
    cr_expect_lt(mallinfo2().uordblks, early_bytes + 32 * KIB);
    end();
}

static void on_downloaded(void *context, const char *error)
{
    snprintf(((struct test_peer *)context)->cause, sizeof test_peers->cause, "%s", error ? error : "");
    count_done();
}

static void start_download(unsigned peer)
{
    pending++;
    averager_download(test_peers[peer].averager, on_downloaded, &test_peers[peer]);
}

static unsigned busy_donor(void)
{
    for (unsigned peer = 0;; peer = (peer + 1) % PEERS_MAX) {
        if (testbed.peers[peer] && averager_status(test_peers[peer].averager).upload_count)
            return peer;
        testbed_run_for(1e-3);
    }
}

IN_BOTH_WORLDS(averaging, a_download_brings_the_state_and_the_round_of_a_peer_that_has_stepped)
{
    begin(backend, 2, "");
    add_all(4, 700000);
    add(4, 5);
    start_download(3);
    AWAIT(pending == 0);
    expect_contains(test_peers[3].cause, "no peer under the prefix test");
    averager_share_state(test_peers[2].averager);
    start_steps(2);
    AWAIT(pending == 0);
    testbed_run_for(0.1);
    start_download(4);
    AWAIT(pending == 0);
    expect_contains(test_peers[4].cause, "float32 [700000], and this peer's is float32 [5]");
    start_download(3);
    AWAIT(pending == 0);
    cr_expect(count_of(3, 0.5) == 700000 && averager_round(test_peers[3].averager) == 1, "%s", test_peers[3].cause);
    end();
}

Test(averaging, a_download_moves_on_from_a_dead_donor_and_is_all_or_nothing)
{
    for (unsigned deaths = 1; deaths <= 2; deaths++) {
        begin(&SIM_BACKEND, 2, SLOW_LINKS);
        add_all(3, MIB);
        averager_share_state(test_peers[0].averager);
        averager_share_state(test_peers[1].averager);
        testbed_run_for(1);
        start_download(2);
        unsigned first = busy_donor();
        for (unsigned death = 0; death < deaths; death++) {
            unsigned donor = busy_donor();
            testbed_run_for(2);
            testbed_stop(donor);
        }
        AWAIT(pending == 0);
        cr_expect_eq(count_of(2, deaths == 1 ? 1 - first : 2), MIB, "%s", test_peers[2].cause);
        expect_contains(test_peers[2].cause, deaths == 1 ? "" : "none of 2 donors");
        end();
    }
}

Test(averaging, downloads_spread_over_the_donors)
{
    begin(&SIM_BACKEND, 2, "");
    add_all(4, 10);
    size_t from[3] = {0};
    for (unsigned peer = 0; peer < 3; peer++)
        averager_share_state(test_peers[peer].averager);
    for (int i = 0; i < 60; i++) {
        testbed_run_for(0.1);
        start_download(3);
        AWAIT(pending == 0);
        from[(int)test_peers[3].values[0]]++;
    }
    cr_expect(from[0] > 8 && from[1] > 8 && from[2] > 8);
    end();
}

Test(averaging, a_download_outwaits_the_donors_long_all_reduce)
{
    begin(&SIM_BACKEND, 2, "network.uplink = '500 kbit/s'");
    add_all(3, MIB);
    start_steps(2);
    await_allreduce(0);
    testbed_run_for(1);
    start_download(2);
    AWAIT(pending == 0);
    cr_expect_gt(test_peers[0].report.allreduce_ns, 5 * options.silence_ns);
    cr_expect_eq(count_of(2, 0.5), MIB, "%s", test_peers[2].cause);
    end();
}
