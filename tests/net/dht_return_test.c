// Tests of DHT nodes that come back: a restarted initial peer, a node that was cut off, and one that has moved.
#include "net/core/changes.h"
#include "net/dht/node.h"
#include "tests/support/testbed.h"
#include "tests/support/vectors.h"

#define RECORDS 8
#define NETWORK "network = {rtt = '80 ms', jitter = '10 ms'}\n"

static struct dht *nodes[TESTBED_MAX_PEERS];
static struct dht_options options;
static size_t pending, found;
static struct partition partition;

static void end_operation(void)
{
    pending--;
    testbed_wake();
}

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    cr_assert_null(joined.error, "%s", joined.error);
    end_operation();
}

// Joins through the peers from `first` on.
static void start_joining(unsigned peer, unsigned first, unsigned count)
{
    struct peer_id initial_peers[2];
    sim_keep_identity(testbed.env, peer);
    nodes[peer] = dht_create(testbed_start(peer), &options);
    for (unsigned i = 0; i < count; i++)
        initial_peers[i] = *testbed_introduce(peer, first + i);
    pending++;
    dht_join(nodes[peer], initial_peers, count, on_joined, NULL);
}

static void join(unsigned peer, unsigned first, unsigned count)
{
    start_joining(peer, first, count);
    AWAIT(pending == 0);
}

static void stop(unsigned peer)
{
    testbed_stop(peer);
    dht_free(nodes[peer]);
    nodes[peer] = NULL;
}

// The first `count` peers join through peer 0.
static void begin(unsigned seed, unsigned count)
{
    options = dht_default_options();
    options.cache = false;
    testbed_open(&SIM_BACKEND, TESTBED_MAX_PEERS, arena_print(&test_arena, "seed = %u\n" NETWORK, seed), NULL);
    for (unsigned peer = 0; peer < count; peer++)
        join(peer, 0, peer > 0);
}

static void end(void)
{
    testbed_close();
    for (unsigned peer = 0; peer < TESTBED_MAX_PEERS; peer++) {
        dht_free(nodes[peer]);
        nodes[peer] = NULL;
    }
}

// Separates `count` peers from all others. A count of 0 heals that.
static void cut_off(unsigned first, unsigned count)
{
    if (count)
        partition.sides = arena_zeroed(&test_arena, TESTBED_MAX_PEERS * sizeof *partition.sides);
    for (unsigned peer = 0; count && peer < TESTBED_MAX_PEERS; peer++)
        partition.sides[peer] = peer >= first && peer < first + count ? PARTITION_INSIDE : PARTITION_OUTSIDE;
    testbed.env->ops->partition(testbed.env, &partition, count > 0);
}

static struct dht_id key_of(const char *name, size_t number)
{
    return dht_id_of_text(arena_print(&test_arena, "%s%zu", name, number));
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)context;
    for (size_t i = 0; i < count; i++)
        cr_assert_eq(verdicts[i], DHT_STORED);
    end_operation();
}

// Half of the records are entries of dictionaries.
static void store_records(unsigned peer, const char *name)
{
    struct dht_record records[RECORDS];
    for (size_t i = 0; i < RECORDS; i++)
        records[i] = (struct dht_record){key_of(name, i), span_of_text(i % 2 ? "x" : ""), span_of_text("A"),
                                         world_unix_time_s(testbed.peers[peer]) + 1e5};
    pending++;
    dht_store(nodes[peer], records, RECORDS, on_stored, NULL);
    AWAIT(pending == 0);
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    (void)context;
    for (size_t i = 0; i < count; i++)
        found += values[i].entries.count;
    end_operation();
}

static bool finds_records(unsigned peer, const char *name)
{
    struct dht_id keys[RECORDS];
    for (size_t i = 0; i < RECORDS; i++)
        keys[i] = key_of(name, i);
    found = 0;
    pending++;
    dht_get(nodes[peer], keys, RECORDS, false, on_found, NULL);
    AWAIT(pending == 0);
    return found == RECORDS;
}

static void expect_records_by(double deadline_s, unsigned peer, const char *name)
{
    while (!finds_records(peer, name) && testbed_now_s() < deadline_s)
        testbed_run_for(0.1);
    cr_assert(found == RECORDS && testbed_now_s() <= deadline_s,
              "%.1f s after the deadline, peer %u finds %zu %s records", testbed_now_s() - deadline_s, peer, found,
              name);
}

static bool knows(unsigned peer, unsigned other)
{
    return routing_knows(&nodes[peer]->routing, &nodes[other]->routing.own_id);
}

// A partition would do this too, but the simulator delivers its failed calls when it heals, which lifts the bans.
static void ban(unsigned peer, unsigned other)
{
    struct contact contact = {nodes[other]->routing.own_id, testbed.peers[other]->self};
    node_call_ended(nodes[peer], &contact, FAILURE_UNREACHABLE, NULL);
}

static uint64_t count_calls(void)
{
    uint64_t count = 0;
    for (enum failure failure = FAILURE_NONE; failure < FAILURE_COUNT; failure++)
        count += testbed.env->thread_context->traffic.failures[failure];
    return count;
}

Test(dht_return, a_newcomer_finds_the_records_within_5_s_of_the_bootstrap_peers_restart)
{
    static const double OUTAGES_S[] = {0.1, 10, 300, 3000};
    static const unsigned SIZES[] = {2, 6, 60};
    for (unsigned seed = 0; seed < 48; seed++) {
        unsigned count = SIZES[seed % 3];
        bool vanishes = seed / 12 % 2;
        begin(seed, count);
        store_records(1, "old");
        if (vanishes)
            cut_off(0, 1);
        stop(0);
        testbed_run_for(OUTAGES_S[seed % 4] + seed * 0.1 * (seed % 4 > 0));
        if (vanishes)
            cut_off(0, 0);
        join(0, 0, 0);
        double deadline_s = testbed_now_s() + 5;
        options.client = seed >= 24;
        join(count, 0, 1);
        expect_records_by(deadline_s, count, "old");
        end();
    }
}

Test(dht_return, an_island_around_the_restarted_peer_merges_with_its_records)
{
    for (unsigned seed = 0; seed < 12; seed++) {
        unsigned old = 90, total = old + (seed % 2 ? 35 : 2);
        begin(seed, old);
        store_records(1, "old");
        testbed_run_for(60);
        stop(0);
        cut_off(1, old - 1);
        join(0, 0, 0);
        for (unsigned peer = old; peer < total; peer++) {
            options.client = peer == total - 1;
            join(peer, 0, 1);
        }
        store_records(old, "node's");
        store_records(total - 1, "client's");
        cr_assert_not(finds_records(old, "old"));
        cut_off(0, 0);
        testbed_run_for(8);
        for (unsigned peer = 0; peer < total; peer += 3)
            cr_assert(finds_records(peer, "old") && finds_records(peer, "node's") && finds_records(peer, "client's"),
                      "seed %u, peer %u", seed, peer);
        for (unsigned peer = 1; peer < old; peer++)
            cr_assert_eq(nodes[peer]->merge_count, 0, "an old node has taken itself for a newcomer");
        end();
    }
}

Test(dht_return, a_client_leads_the_restarted_peer_back_to_the_swarm)
{
    begin(1, 30);
    join(30, 0, 1);
    options.client = true;
    join(31, 30, 1);
    options.client = false;
    store_records(1, "old");
    stop(30);
    join(30, 0, 0);
    double deadline_s = testbed_now_s() + 5;
    join(32, 30, 1);
    expect_records_by(deadline_s, 32, "old");
    end();
}

Test(dht_return, each_initial_peer_is_redialed_even_one_that_was_down_at_the_join)
{
    begin(1, 2);
    stop(1);
    for (unsigned peer = 2; peer < 10; peer++)
        join(peer, 0, 2);
    store_records(2, "old");
    for (unsigned restarted = 2; restarted-- > 0;) {
        if (nodes[restarted])
            stop(restarted);
        testbed_run_for(20);
        join(restarted, 0, 0);
        double deadline_s = testbed_now_s() + 5;
        join(10 + restarted, restarted, 1);
        expect_records_by(deadline_s, 10 + restarted, "old");
    }
    end();
}

Test(dht_return, a_newcomer_that_has_waited_through_the_outage_joins_soon)
{
    for (unsigned seed = 0; seed < 8; seed++) {
        begin(seed, 6);
        store_records(1, "old");
        stop(0);
        options.join_timeout_ns = 600 * NS_PER_S;
        start_joining(6, 0, 1);
        testbed_run_for(100);
        double deadline_s = testbed_now_s() + 5;
        join(0, 0, 0);
        expect_records_by(deadline_s, 6, "old");
        end();
    }
}

Test(dht_return, a_join_is_not_over_if_the_initial_peer_falls_silent_after_its_first_answer)
{
    for (unsigned is_client = 0; is_client < 2; is_client++) {
        begin(1, 4);
        store_records(1, "old");
        options.client = is_client;
        start_joining(4, 0, 1);
        while (dht_status(nodes[4]).nodes == 0)
            testbed_run_for(0.001);
        cut_off(0, 1);
        testbed_run_for(15);
        cr_assert_eq(pending, 1);
        cut_off(0, 0);
        AWAIT(pending == 0);
        cr_assert_eq(dht_status(nodes[4]).nodes, 4);
        end();
    }
}

Test(dht_return, redialing_slows_down_with_the_outage_and_with_the_swarm)
{
    begin(1, 2);
    stop(0);
    uint64_t before = count_calls();
    testbed_run_for(100);
    cr_assert_float_eq((double)(count_calls() - before), 55, 10);
    testbed_run_for(86400);
    before = count_calls();
    testbed_run_for(1000);
    cr_assert_float_eq((double)(count_calls() - before), 30, 15);
    end();
    // Neighbours that share 12 bits with the node stand for a swarm of about 80,000.
    begin(1, 2);
    for (unsigned i = 0; i < options.bucket_size; i++) {
        struct contact neighbour = {nodes[1]->routing.own_id, testbed.peers[0]->self};
        neighbour.id.bytes[1] ^= 0x0f;
        neighbour.id.bytes[2] = (uint8_t)i;
        routing_add(&nodes[1]->routing, &neighbour, 0);
    }
    cr_assert_float_eq(routing_estimate_swarm(&nodes[1]->routing), 80e3, 10e3);
    stop(0);
    before = count_calls();
    testbed_run_for(50);
    cr_assert_leq(count_calls() - before, 1);
    end();
}

Test(dht_return, a_peer_that_keeps_closing_connections_is_redialed_ever_more_rarely)
{
    begin(1, 2);
    uint64_t before = count_calls();
    for (int i = 0; i < 500; i++) {
        peer_report_lost(peer_of(testbed.peers[1]), &testbed.peers[0]->self, 0);
        testbed_run_for(0.1);
    }
    cr_assert(count_calls() - before >= 5 && count_calls() - before <= 15, "%d calls", (int)(count_calls() - before));
    end();
}

Test(dht_return, a_node_that_was_cut_off_lifts_the_bans_on_both_sides)
{
    begin(1, 12);
    cut_off(5, 1);
    testbed_run_for(20);
    for (unsigned peer = 0; peer < 12; peer++) {
        if (peer == 5)
            continue;
        ban(peer, 5);
        ban(5, peer);
    }
    cr_assert(dht_status(nodes[5]).nodes == 0 && dht_status(nodes[7]).silent_peers == 1);
    cut_off(0, 0);
    testbed_run_for(5);
    for (unsigned peer = 0; peer < 12; peer++)
        cr_assert(dht_status(nodes[peer]).silent_peers == 0 && dht_status(nodes[peer]).nodes == 11, "peer %u", peer);
    end();
}

Test(dht_return, a_ban_does_not_outlast_a_restart)
{
    begin(1, 3);
    struct contact before = {nodes[2]->routing.own_id, testbed.peers[2]->self};
    stop(2);
    join(2, 0, 1);
    // As if peer 1 had not been among those that the restarted peer has called.
    routing_remove(&nodes[1]->routing, &(struct contact){nodes[2]->routing.own_id, before.peer});
    bans_add(&nodes[1]->bans, &before, world_now_ns(testbed.peers[1]));
    finds_records(1, "any");
    cr_assert(knows(1, 2) && dht_status(nodes[1]).silent_peers == 0);
    end();
}

Test(dht_return, a_node_that_has_moved_announces_itself_and_waits_for_a_route)
{
    begin(1, 12);
    ban(3, 0);
    ban(4, 0);
    ban(0, 4);
    peer_report_moved(peer_of(testbed.peers[0]));
    testbed_run_for(0.2);
    cr_assert(knows(3, 0) && knows(4, 0) && knows(0, 4));
    for (unsigned peer = 1; peer < 12; peer++)
        stop(peer);
    uint64_t before = count_calls();
    peer_report_moved(peer_of(testbed.peers[0]));
    testbed_run_for(20);
    cr_assert_eq(count_calls() - before, 11 * 6);
    cr_assert_eq(dht_status(nodes[0]).nodes, 11, "a failed announcement has banned a node");
    end();
}

Test(dht_return, a_merge_notice_is_read_back_and_a_malformed_one_refused)
{
    begin(1, 1);
    struct merge_notice notice = {.span_ns = 7 * NS_PER_S, .count = 1};
    notice.old_nodes[0] = (struct neighbour){{key_of("id", 0), testbed.peers[0]->self}, span_of_text("hint")};
    struct ping ping;
    struct payload *message = dht_write_merge_ping(NULL, &notice);
    cr_assert(dht_read_ping(&ping, message, &test_arena) && ping.merge->span_ns == notice.span_ns);
    cr_assert(ping.merge->count == 1 && span_equal(ping.merge->old_nodes[0].address_hint, span_of_text("hint")));
    payload_release(message);
    notice.old_nodes[0].contact.peer.size = 0;
    message = dht_write_merge_ping(NULL, &notice);
    cr_assert_not(dht_read_ping(&ping, message, &test_arena));
    payload_release(message);
    end();
}
