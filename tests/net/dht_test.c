// Tests of whole DHT nodes: joining, storing, getting, caching and upkeep, in small swarms and at scale.
#include "net/dht/handlers.h"
#include "net/dht/node.h"
#include "tests/support/shell.h"
#include "tests/support/testbed.h"

static struct dht *nodes[TESTBED_MAX_PEERS];
static struct dht_options options;
static size_t pending;
static char join_error[640], join_warning[640];
static enum dht_verdict verdict;
static struct buffer found;

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    snprintf(join_error, sizeof join_error, "%s", joined.error ? joined.error : "");
    snprintf(join_warning, sizeof join_warning, "%s", joined.warning ? joined.warning : "");
    pending--;
    testbed_wake();
}

static void start_joining(unsigned peer, unsigned through)
{
    if (!nodes[peer])
        nodes[peer] = dht_create(testbed.peers[peer] ? testbed.peers[peer] : testbed_start(peer), &options);
    pending++;
    dht_join(nodes[peer], peer == through ? NULL : testbed_introduce(peer, through), peer != through, on_joined, NULL);
}

static void join(unsigned peer, unsigned through)
{
    start_joining(peer, through);
    AWAIT(pending == 0);
}

static void begin(const struct run_backend *backend, unsigned joined, unsigned peer_count, const char *tables)
{
    options = dht_default_options();
    options.cache = false;
    testbed_open(backend, peer_count, tables, NULL);
    for (unsigned peer = 0; peer < joined; peer++) {
        join(peer, peer / 2);
        cr_assert_str_eq(join_error, "");
    }
}

static void free_node(unsigned peer)
{
    dht_free(nodes[peer]);
    nodes[peer] = NULL;
}

static void end(void)
{
    testbed_close();
    for (unsigned peer = 0; peer < TESTBED_MAX_PEERS; peer++)
        free_node(peer);
}

static void on_stored(void *context, const enum dht_verdict *verdicts, size_t count)
{
    (void)context;
    verdict = verdicts[count - 1];
    pending--;
    testbed_wake();
}

// Subkeys and values are msgpack, in which a single ASCII character is a valid small integer.
static enum dht_verdict put(unsigned peer, const char *key, const char *subkey, const char *value, double lifetime_s)
{
    struct dht_record record = {dht_id_of_text(key), span_of_text(subkey), span_of_text(value),
                                world_unix_time_s(testbed.peers[peer]) + lifetime_s};
    pending++;
    dht_store(nodes[peer], &record, 1, on_stored, NULL);
    AWAIT(pending == 0);
    return verdict;
}

static void on_found(void *context, const struct dht_value *values, size_t count)
{
    (void)context;
    for (size_t i = 0; i < values[count - 1].entries.count; i++) {
        buffer_append(&found, dht_value_at(values, i).subkey);
        buffer_append(&found, dht_value_at(values, i).value);
    }
    pending--;
    testbed_wake();
}

// Returns each entry's subkey and value, concatenated.
static const char *get(unsigned peer, const char *key, bool latest)
{
    struct dht_id id = dht_id_of_text(key);
    found.size = 0;
    pending++;
    dht_get(nodes[peer], &id, 1, latest, on_found, NULL);
    AWAIT(pending == 0);
    return buffer_text(&found);
}

static size_t count_keys(void)
{
    size_t count = 0;
    for (unsigned peer = 0; peer < TESTBED_MAX_PEERS; peer++)
        count += nodes[peer] && testbed.peers[peer] ? dht_status(nodes[peer]).keys : 0;
    return count;
}

IN_BOTH_WORLDS(dht, values_and_dictionaries_are_stored_on_five_replicas_and_expire)
{
    begin(backend, 10, 10, "");
    cr_assert_eq(put(1, "plain", "", "A", 600), DHT_STORED);
    cr_assert_eq(count_keys(), 5);
    cr_assert_eq(put(2, "plain", "", "B", 60), DHT_SUPERSEDED);
    cr_assert_str_eq(get(9, "plain", false), "A");
    cr_assert_eq(put(3, "plain", "", "C", 700), DHT_STORED);
    cr_assert_str_eq(get(8, "plain", true), "C");
    cr_assert_eq(put(4, "dictionary", "x", "1", 600), DHT_STORED);
    cr_assert_eq(put(5, "dictionary", "y", "2", 500), DHT_STORED);
    cr_assert_str_eq(get(6, "dictionary", true), "x1y2");
    put(5, "dictionary", "z", "3", 0.3);
    testbed_run_for(0.4);
    cr_assert_str_eq(get(7, "dictionary", true), "x1y2");
    cr_assert_str_eq(get(7, "never stored", false), "");
    end();
}

static bool rejects_x(const struct dht_validator *self, const struct dht_record *record)
{
    (void)self;
    return !span_equal(record->value, span_of_text("X"));
}

IN_BOTH_WORLDS(dht, a_store_that_fails_says_why_also_when_the_reason_is_another_peers)
{
    static const struct dht_validator VALIDATOR = {rejects_x}, *const VALIDATORS[] = {&VALIDATOR};
    begin(backend, 0, 2, "");
    options.key_bytes = 200;
    options.lifetime_limit_s = 1000;
    options.validators = VALIDATORS;
    options.validator_count = 1;
    join(0, 0);
    options = dht_default_options();
    options.client = true;
    join(1, 0);
    cr_assert_eq(put(1, "key", "", "A", -1), DHT_EXPIRED);
    cr_assert_eq(put(1, "key", "", arena_print(&test_arena, "%300s", ""), 60), DHT_TOO_LARGE);
    cr_assert_eq(put(1, "key", "", "A", 2000), DHT_LIVES_TOO_LONG);
    cr_assert_eq(put(1, "key", "", "X", 60), DHT_INVALID);
    cr_assert_eq(put(1, "key", "", "A", 60), DHT_STORED);
    cr_assert(dht_status(nodes[1]).keys == 0 && dht_status(nodes[0]).nodes == 0,
              "a client neither stores nor is routed to");
    testbed_stop(0);
    cr_assert_eq(put(1, "key", "", "B", 90), DHT_NO_ANSWER);
    end();
}

IN_BOTH_WORLDS(dht, joining_is_retried_until_the_initial_peer_serves)
{
    begin(backend, 0, 2, "");
    testbed_start(0);
    start_joining(1, 0);
    testbed_run_for(0.4);
    cr_assert_eq(pending, 1);
    nodes[0] = dht_create(testbed.peers[0], &options);
    AWAIT(pending == 0);
    cr_assert(!join_error[0] && dht_status(nodes[1]).nodes == 1);
    end();
}

Test(dht_sim, a_clock_that_is_off_is_measured_and_refused)
{
    begin(&SIM_BACKEND, 1, 4,
          "network.rtt = '80 ms'\nhosts = [{count = 1}, {count = 1, clock_offset = '10 s'}, "
          "{count = 1, clock_offset = '-10 s'}, {count = 1, clock_offset = '1 s'}]");
    join(1, 0);
    expect_contains(join_error, "clock is 10.0 s ahead of");
    join(2, 0);
    expect_contains(join_error, "clock is 10.0 s behind");
    join(3, 0);
    cr_assert_str_eq(join_error, "");
    end();
}

Test(dht_sim, a_peer_behind_nat_becomes_a_client_and_says_so)
{
    begin(&SIM_BACKEND, 8, 9, "hosts = [{count = 8}, {count = 1, reachable = false}]");
    join(8, 0);
    expect_contains(join_warning, "behind NAT");
    cr_assert(dht_status(nodes[8]).client && !join_error[0]);
    cr_assert_eq(put(8, "key", "", "A", 60), DHT_STORED);
    cr_assert(count_keys() == 5 && dht_status(nodes[8]).keys == 0 && dht_status(nodes[0]).nodes == 7);
    end();
}

static uint64_t count_failed_calls(void)
{
    uint64_t count = 0;
    for (enum failure failure = FAILURE_NONE + 1; failure < FAILURE_COUNT; failure++)
        count += testbed.env->thread_context->traffic.failures[failure];
    return count;
}

Test(dht_sim, no_call_fails_on_slow_links_or_over_long_round_trips)
{
    static const char *const RTTS[] = {"1 ms", "900 ms", "2 s", "5 s"}, *const RATES[] = {"100 kbit/s", "1 Gbit/s"};
    static char large[200000];
    memset(large, 'x', sizeof large - 1);
    for (size_t i = 0; i < COUNT_OF(RTTS) * COUNT_OF(RATES); i++) {
        const char *network = arena_print(&test_arena, "network = {rtt = '%s', uplink = '%s', downlink = '%s'}",
                                          RTTS[i / 2], RATES[i % 2], RATES[i % 2]);
        begin(&SIM_BACKEND, 1, 30, network);
        for (unsigned peer = 1; peer < 30; peer++)
            start_joining(peer, 0);
        AWAIT(pending == 0);
        cr_assert_eq(put(7, "key", "", large, 3600), DHT_STORED, "%s", network);
        cr_assert_str_eq(get(8, "key", true), large, "%s", network);
        testbed_run_for(600);
        cr_assert_eq(count_failed_calls(), 0, "%s", network);
        for (unsigned peer = 0; peer < 30; peer++)
            cr_assert_not(dht_status(nodes[peer]).client, "%s", network);
        end();
    }
}

// Serves pings like an initial peer whose call back has a fixed timeout.
static void handle_ping_impatiently(void *context, const struct request *request)
{
    struct arena arena = {0};
    struct ping ping;
    cr_assert(dht_read_ping(&ping, request->message, &arena));
    struct payload *plain = dht_write_ping(ping.sender.is_node ? &ping.sender.id : NULL, ping.validate);
    handle_ping(context, &(struct request){request->id, request->from, plain});
    payload_release(plain);
    arena_free(&arena);
}

Test(dht_sim, a_long_round_trip_is_told_from_nat_and_hides_no_wrong_clock)
{
    static const char *const RTTS[] = {"900 ms", "2 s", "4 s"};
    for (size_t i = 0; i < 2 * COUNT_OF(RTTS); i++) {
        begin(&SIM_BACKEND, 1, 5,
              arena_print(&test_arena,
                          "network.rtt = '%s'\nhosts = [{count = 1}, {count = 1, clock_offset = '2.5 s'}, "
                          "{count = 1, reachable = false}, {count = 1, clock_offset = '6 s'}, "
                          "{count = 1, clock_offset = '-6 s'}]",
                          RTTS[i / 2]));
        if (i % 2)
            world_serve(testbed.peers[0], DHT_PING, HANDLER_CALL, handle_ping_impatiently, nodes[0]);
        join(1, 0);
        cr_assert(!join_error[0] && !join_warning[0], "case %zu: %s%s", i, join_error, join_warning);
        join(2, 0);
        expect_contains(join_warning, "behind NAT");
        join(3, 0);
        expect_contains(join_error, "clock is 6.0 s ahead of");
        join(4, 0);
        expect_contains(join_error, "clock is 6.0 s behind");
        end();
    }
}

static void on_stream_closed(void *context, struct outcome outcome)
{
    (void)context;
    (void)outcome;
}

Test(dht_sim, a_timeout_bans_no_peer_while_a_stream_with_it_lives)
{
    static const struct stream_events EVENTS = {.closed = on_stream_closed};
    begin(&SIM_BACKEND, 3, 3, "");
    testbed.env->ops->freeze(testbed.env, 1, true);
    world_serve(testbed.peers[1], "bulk", HANDLER_STREAM, handle_ping, NULL);
    handle stream = world_open(testbed.peers[0], &testbed.peers[1]->self, "bulk",
                               &(struct stream_reader){&EVENTS, NULL, 1, NEVER_NS});
    cr_assert_eq(put(0, "key", "", "A", 600), DHT_STORED);
    cr_assert(count_failed_calls() > 0 && dht_status(nodes[0]).nodes == 2 && dht_status(nodes[0]).silent_peers == 0);
    world_cancel(testbed.peers[0], stream);
    cr_assert_eq(put(0, "key", "", "B", 700), DHT_STORED);
    cr_assert(dht_status(nodes[0]).nodes == 1 && dht_status(nodes[0]).silent_peers == 1);
    end();
}

Test(dht_sim, records_are_handed_to_newcomers_and_outlive_their_first_holders)
{
    begin(&SIM_BACKEND, 3, 60, "");
    for (int i = 0; i < 20; i++)
        cr_assert_eq(put(0, arena_print(&test_arena, "key%d", i), "", "A", 3600), DHT_STORED);
    for (unsigned peer = 3; peer < 60; peer++)
        join(peer, peer - 1);
    for (unsigned peer = 0; peer < 3; peer++)
        testbed_stop(peer);
    for (int i = 0; i < 20; i++)
        cr_assert_str_eq(get(59, arena_print(&test_arena, "key%d", i), false), "A");
    end();
}

Test(dht_sim, a_cached_value_costs_no_message_and_latest_asks_anyway)
{
    begin(&SIM_BACKEND, 30, 31, "");
    options.cache = options.client = true;
    join(30, 0);
    put(1, "key", "", "A", 600);
    cr_assert_str_eq(get(30, "key", false), "A");
    put(1, "key", "", "B", 700);
    uint64_t calls = dht_status(nodes[30]).find_calls;
    cr_assert_str_eq(get(30, "key", false), "A");
    cr_assert_eq(dht_status(nodes[30]).find_calls, calls);
    cr_assert_str_eq(get(30, "key", true), "B");
    end();
}

Test(dht_sim, a_silent_peer_costs_only_one_timeout)
{
    begin(&SIM_BACKEND, 12, 12, "");
    testbed.env->ops->freeze(testbed.env, 5, true);
    double start_s = testbed_now_s();
    for (int i = 0; i < 10; i++)
        cr_assert_eq(put(11, arena_print(&test_arena, "key%d", i), "", "A", 600), DHT_STORED);
    cr_assert_float_eq(testbed_now_s() - start_s, to_seconds(options.call_timeout_ns), 0.2);
    end();
}

Test(dht_sim, upkeep_removes_dead_nodes_and_heals_a_partition)
{
    begin(&SIM_BACKEND, 40, 40, "");
    struct partition partition = {.sides = arena_zeroed(&test_arena, 40 * sizeof *partition.sides)};
    for (unsigned peer = 0; peer < 40; peer++)
        partition.sides[peer] = peer % 2 ? PARTITION_INSIDE : PARTITION_OUTSIDE;
    testbed.env->ops->partition(testbed.env, &partition, true);
    testbed_run_for(7200);
    for (unsigned peer = 0; peer < 40; peer++)
        cr_assert_leq(dht_status(nodes[peer]).nodes, 19, "peer %u still lists the other half", peer);
    testbed.env->ops->partition(testbed.env, &partition, false);
    testbed_run_for(1800);
    for (unsigned peer = 0; peer < 40; peer += 2) {
        const char *key = arena_print(&test_arena, "key%u", peer);
        put(peer, key, "", "A", 60);
        cr_assert_str_eq(get(peer + 1, key, false), "A");
    }
    end();
}

static bool knows_its_nearest(unsigned peer, unsigned count)
{
    const struct dht_id *own = &nodes[peer]->routing.own_id, *nearest = NULL;
    for (unsigned other = 0; other < count; other++)
        if (other != peer && (!nearest || dht_id_nearer(own, &nodes[other]->routing.own_id, nearest)))
            nearest = &nodes[other]->routing.own_id;
    return routing_knows(&nodes[peer]->routing, nearest);
}

// With odd seeds, every peer joins through the first. With even seeds, each joins through a random earlier peer, which
// is itself still joining.
static void join_at_one_instant(unsigned first_seed, unsigned end_seed)
{
    for (unsigned seed = first_seed; seed < end_seed; seed++) {
        struct random random = random_stream(seed, "initial peers", 0);
        begin(&SIM_BACKEND, 0, 64,
              arena_print(&test_arena, "seed = %u\nnetwork = {rtt = '40 ms', jitter = '10 ms'}", seed));
        for (unsigned peer = 0; peer < 64; peer++)
            start_joining(peer, seed % 2 ? 0 : (unsigned)random_below(&random, peer));
        AWAIT(pending == 0);
        for (unsigned peer = 0; peer < 64; peer++)
            cr_assert(knows_its_nearest(peer, 64), "seed %u: peer %u does not know its nearest neighbour", seed, peer);
        for (unsigned round = 0; round < 16; round++) {
            const char *key = arena_print(&test_arena, "key%u", round);
            put((unsigned)random_below(&random, 64), key, "", "A", 60);
            cr_assert_str_eq(get((unsigned)random_below(&random, 64), key, false), "A", "seed %u", seed);
        }
        end();
    }
}

Test(dht_at_scale, peers_that_join_at_one_instant_form_one_dht_in_seeds_1_to_500)
{
    join_at_one_instant(1, 501);
}

Test(dht_at_scale, peers_that_join_at_one_instant_form_one_dht_in_seeds_501_to_1000)
{
    join_at_one_instant(501, 1001);
}

#define WIDE_SWARM                                                                                                     \
    "workload = 'dht'\nnetwork.rtt = '40 ms'\nparams = {num_peers = 2000, join_concurrency = 20, num_experts = 1024, " \
    "expiration = '1 h'}\n"

Test(dht_at_scale, gets_succeed_after_a_fifth_crashes_or_freezes)
{
    for (int i = 0; i < 2; i++) {
        const json_t *run = run_scenario(
            &SIM_BACKEND, WIDE_SWARM "faults = [{kind = '%s', phase = 'wait', share = 0.2}]", i ? "freeze" : "crash");
        cr_expect_float_eq(number_at(run, "metrics.node_survival_rate"), 0.8, 0.001);
        cr_expect_geq(number_at(run, "metrics.get_success_rate"), 0.99);
    }
}

Test(dht_at_scale, gets_succeed_when_30_percent_are_unreachable)
{
    const json_t *run =
        run_scenario(&SIM_BACKEND, WIDE_SWARM "hosts = [{share = 0.35}, {share = 0.3, reachable = false}]");
    cr_expect_eq(number_at(run, "metrics.client_peers"), 600);
    cr_expect_geq(number_at(run, "metrics.get_success_rate"), 0.99);
}

Test(dht_at_scale, messages_per_lookup_grow_with_the_logarithm)
{
    double messages[3];
    for (size_t i = 0, peers = 250; i < COUNT_OF(messages); i++, peers *= 6)
        messages[i] = number_at(
            run_scenario(&SIM_BACKEND,
                         "workload = 'dht'\nparams = {num_peers = %zu, join_concurrency = %zu, expert_batch_size = 1}",
                         peers, peers / 100),
            "metrics.messages_per_lookup");
    // Each sixfold growth of the swarm adds about as many messages as the last. A power law would add more each time.
    cr_assert(messages[1] > messages[0] && messages[2] - messages[1] < 2 * (messages[1] - messages[0]) &&
                  messages[2] < 1.5 * messages[0],
              "%g, %g, %g", messages[0], messages[1], messages[2]);
}
