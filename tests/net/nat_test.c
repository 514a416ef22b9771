// Tests NAT traversal, where it can in both worlds. On loopback a peer is hidden by not listening; the NATs of nftables
// are in tests/interop.
#include "net/dht/node.h"
#include "net/nat/nat.h"
#include "net/nat/query.h"
#include "net/real/addresses/address_text.h"
#include "net/real/libp2p/connection.h"
#include "net/real/nat/tunnel.h"
#include "tests/support/testbed.h"
#include "tests/support/vectors.h"

#define ECHO "Echo.rpc_call"
#define ROOT_AND(more) "network.rtt = '40 ms'\nhosts = [{count = 3, relay = true}, " more "]"
#define SYMMETRIC ROOT_AND("{count = 4, nat = 'symmetric'}")

enum {
    RELAY,
    SECOND_RELAY,
    THIRD_RELAY,
    SERVER,
    CALLER,
    OTHER,
    PEERS = 8,
    PUBLIC = PEERS - 1
};

static struct nat *nats[PEERS];
static struct dht *dhts[PEERS];

static struct {
    bool is_done;
    enum failure failure;
    char detail[640];
    struct payload *reply;
} result;

// A request that starts with 'x' gets a reply a thousand times its size.
static void echo(void *context, const struct request *request)
{
    uint8_t first, *bytes;
    payload_read(request->message, 0, &first, 1);
    struct payload *reply =
        first == 'x' ? payload_allocate(1000 * request->message->size, &bytes) : payload_retain(request->message);
    if (first == 'x')
        memset(bytes, 0, reply->size);
    world_reply(context, request->id, reply);
}

static void start(unsigned peer, bool listens, struct nat_options options)
{
    struct error error;
    struct world *world = testbed.peers[peer] = testbed.env->ops->start(testbed.env, peer, listens, &error);
    cr_assert(world, "%s", error.message);
    nats[peer] = nat_create(world, &options);
    world_serve(world, ECHO, HANDLER_CALL, echo, world);
}

static void start_relay(unsigned peer, struct relay_limits limits)
{
    start(peer, true, (struct nat_options){.relay_service = &limits});
}

#define EVENTUALLY(condition)                                                                                          \
    for (double until_s = testbed_now_s() + 60; !(condition); testbed_run_for(0.005))                                  \
    cr_assert_lt(testbed_now_s(), until_s, "still not %s", #condition)

static void on_joined(void *context, struct dht_joined joined)
{
    (void)context;
    cr_assert_null(joined.error, "%s", joined.error);
    snprintf(result.detail, sizeof result.detail, "%s", joined.warning ? joined.warning : "");
    result.is_done = true;
    testbed_wake();
}

// Joins through the first `count` peers.
static void join(unsigned peer, unsigned count)
{
    struct peer_id initial_peers[PEERS];
    struct dht_options options = dht_default_options();
    for (unsigned other = 0; other < count; other++) {
        initial_peers[other] = *testbed_introduce(peer, other);
        dhts[other] = dhts[other] ? dhts[other] : dht_create(testbed.peers[other], &options);
    }
    dhts[peer] = dht_create(testbed.peers[peer], &options);
    result.is_done = false;
    nat_join(nats[peer], dhts[peer], initial_peers, count, on_joined, NULL);
    AWAIT(result.is_done);
}

static void start_hidden(unsigned peer, unsigned relay_count)
{
    start(peer, false, (struct nat_options){.uses_relays = true});
    join(peer, relay_count);
}

// The caller learns where the callee is, as it would from the DHT.
static void start_caller(unsigned peer, bool listens, unsigned callee)
{
    const struct peer_id *id = &testbed.peers[callee]->self;
    // On loopback, whether a hole opens is a matter of microseconds.
    bool is_real = !testbed.env->ops->freeze;
    start(peer, listens, (struct nat_options){.is_passive = is_real && !listens});
    world_learn_address(testbed.peers[peer], id, world_address_hint(testbed.peers[RELAY], id));
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    (void)context;
    payload_release(result.reply);
    result.reply = reply ? payload_retain(reply) : NULL;
    result.failure = outcome.failure;
    snprintf(result.detail, sizeof result.detail, "%s", outcome.detail);
    result.is_done = true;
    testbed_wake();
}

static enum failure send_call(unsigned from, unsigned to, struct payload *request, double timeout_s)
{
    result.is_done = false;
    world_call(testbed.peers[from],
               &(struct call){&testbed.peers[to]->self, ECHO, request, to_ns(timeout_s), .done = on_reply});
    AWAIT(result.is_done);
    return result.failure;
}

static enum failure call(unsigned from, unsigned to, size_t size)
{
    uint8_t *bytes;
    struct payload *request = payload_allocate(size, &bytes);
    random_bytes(&(struct random){size}, bytes, size);
    bytes[0] = 0;
    if (!send_call(from, to, payload_retain(request), 60))
        cr_expect(span_equal(payload_flatten(result.reply, &test_arena), span_of(bytes, size)));
    payload_release(request);
    return result.failure;
}

#define EXPECT_ANSWER(from, to, size) cr_assert_eq(call(from, to, size), FAILURE_NONE, "%s", result.detail)
#define EXPECT_CAUSE(words) cr_expect(strstr(result.detail, words), "%s", result.detail)

static enum path path_between(unsigned peer, unsigned other)
{
    return world_path(testbed.peers[peer], &testbed.peers[other]->self);
}

static struct relay_service_status service_of(unsigned relay)
{
    return nat_status(nats[relay]).service;
}

static void end(void)
{
    for (unsigned peer = 0; peer < PEERS; peer++) {
        if (testbed.peers[peer])
            testbed_stop(peer);
        nat_free(nats[peer]);
        if (dhts[peer])
            dht_free(dhts[peer]);
    }
    payload_release(result.reply);
    testbed_close();
}

IN_BOTH_WORLDS(nat, a_hidden_peer_serves_through_its_relay_and_the_circuit_is_shared)
{
    testbed_open(backend, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, relay_default_limits());
    start_hidden(SERVER, 1);
    cr_expect(!dht_status(dhts[SERVER]).client && !*result.detail, "%s", result.detail);
    cr_expect_eq(nat_status(nats[SERVER]).reachability, REACHABILITY_PRIVATE);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    EXPECT_ANSWER(CALLER, SERVER, 3 * MIB);
    EXPECT_ANSWER(SERVER, CALLER, 3 * MIB);
    cr_expect(path_between(CALLER, SERVER) == PATH_RELAYED && path_between(SERVER, CALLER) == PATH_RELAYED);
    cr_expect(service_of(RELAY).circuits == 1 && service_of(RELAY).reservations == 1);
    testbed_stop(CALLER);
    EVENTUALLY(service_of(RELAY).circuits == 0);
    end();
}

IN_BOTH_WORLDS(nat, a_public_caller_is_dialed_back_and_the_circuit_closes)
{
    testbed_open(backend, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, relay_default_limits());
    start_hidden(SERVER, 1);
    start_caller(PUBLIC, true, SERVER);
    EXPECT_ANSWER(PUBLIC, SERVER, 10);
    EVENTUALLY(path_between(PUBLIC, SERVER) == PATH_DIRECT && service_of(RELAY).circuits == 0);
    EXPECT_ANSWER(PUBLIC, SERVER, MIB);
    cr_expect_lt(service_of(RELAY).bytes, 20 * KIB);
    end();
}

IN_BOTH_WORLDS(nat, a_lost_relay_is_replaced_while_the_second_serves)
{
    testbed_open(backend, PEERS, SYMMETRIC, NULL);
    for (unsigned relay = RELAY; relay <= THIRD_RELAY; relay++)
        start_relay(relay, relay_default_limits());
    start_hidden(SERVER, 3);
    cr_assert(nat_status(nats[SERVER]).relays.count == 2 && service_of(THIRD_RELAY).reservations == 0);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    testbed_stop(service_of(RELAY).circuits ? RELAY : SECOND_RELAY);
    EVENTUALLY(service_of(THIRD_RELAY).reservations == 1 && path_between(CALLER, SERVER) == PATH_NONE);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    end();
}

IN_BOTH_WORLDS(nat, peers_past_a_relays_limits_are_told_the_cause_and_others_go_on)
{
    testbed_open(backend, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, (struct relay_limits){.reservations = 1, .circuits = 1, .circuits_per_peer = 9});
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    start_caller(OTHER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    cr_expect_eq(call(OTHER, SERVER, 10), FAILURE_UNREACHABLE);
    EXPECT_CAUSE("at its limit of 1 circuits");

    const struct peer_id *relay = &testbed.peers[RELAY]->self;
    struct relay_message answer;
    result.is_done = false;
    query_start(testbed.peers[OTHER],
                &(struct call){relay, HOP_PROTOCOL, hop_write(&(struct relay_message){RELAY_RESERVE}), 9 * NS_PER_S,
                               .done = on_reply},
                (struct span){0});
    AWAIT(result.is_done);
    cr_assert(result.reply && hop_read(&answer, result.reply) && answer.status == RELAY_RESERVATION_REFUSED);
    cr_expect_str_eq(answer.reason, "the relay is at its limit of 1 reservations");
    cr_expect_eq(service_of(RELAY).refusals, 2);

    EXPECT_ANSWER(CALLER, SERVER, 10);
    testbed_stop(CALLER);
    EVENTUALLY(service_of(RELAY).circuits == 0);
    EXPECT_ANSWER(OTHER, SERVER, 10);
    end();
}

IN_BOTH_WORLDS(nat, a_circuit_ends_at_its_time_and_the_next_call_gets_another)
{
    testbed_open(backend, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, (struct relay_limits){9, 9, 9, {.duration_s = 2}});
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    EVENTUALLY(service_of(RELAY).circuits == 0 && path_between(CALLER, SERVER) == PATH_NONE);
    cr_expect(strstr(service_of(RELAY).last_refusal, "limit of time"));
    EXPECT_ANSWER(CALLER, SERVER, 10);
    end();
}

Test(nat_real, no_message_goes_into_a_circuit_whose_limit_it_would_pass)
{
    testbed_open(&REAL_BACKEND, PEERS, "", NULL);
    start_relay(RELAY, (struct relay_limits){9, 99, 99, {.bytes = 128 * KIB}});
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    cr_expect_eq(call(CALLER, SERVER, 200 * KIB), FAILURE_TOO_LARGE);
    EXPECT_CAUSE("would pass the limit of 128 KiB");
    cr_expect_neq(send_call(CALLER, SERVER, payload_copy_of(span_of_text(arena_print(&test_arena, "x%200s", ""))), 60),
                  0);
    EXPECT_CAUSE("would pass the relay's limit");
    cr_expect_lt(service_of(RELAY).bytes, 16 * KIB);
    // Smaller ones go on, over new circuits.
    for (int i = 0; i < 5; i++)
        EXPECT_ANSWER(CALLER, SERVER, 40 * KIB);
    cr_expect(service_of(RELAY).bytes > 400 * KIB && service_of(RELAY).refusals == 0);
    end();
}

Test(nat_real, a_relay_cuts_a_circuit_that_passes_its_bytes)
{
    testbed_open(&REAL_BACKEND, PEERS, "", NULL);
    start_relay(RELAY, (struct relay_limits){9, 9, 9, {.bytes = 128 * KIB}});
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    // The caller ignores the limit.
    LIST_EACH (connection, &real_peer_of(peer_of(testbed.peers[CALLER]))->connections, struct connection, in_peer)
        if (connection->tunnel)
            connection->tunnel->circuit.limit.bytes = 0;
    cr_expect_eq(call(CALLER, SERVER, MIB), FAILURE_DISCONNECTED);
    cr_expect(strstr(service_of(RELAY).last_refusal, "limit of bytes"));
    cr_expect_lt(service_of(RELAY).bytes, 140 * KIB);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    end();
}

Test(nat_real, a_relay_keeps_to_its_rate_and_a_circuit_is_always_encrypted)
{
    testbed_open(&REAL_BACKEND, PEERS, "", "none");
    start_relay(RELAY, (struct relay_limits){9, 9, 9, .bytes_per_s = 4 * MIB});
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    double started_s = testbed_now_s();
    EXPECT_ANSWER(CALLER, SERVER, MIB);
    cr_expect_gt(testbed_now_s() - started_s, 0.45);
    LIST_EACH (connection, &real_peer_of(peer_of(testbed.peers[CALLER]))->connections, struct connection, in_peer)
        cr_expect_eq(connection->encrypted, connection->tunnel != NULL);
    end();
}

static struct autonat_message ask_autonat(const struct peer_id *claimed, const char *addresses)
{
    struct buffer list = {0};
    struct error error;
    struct autonat_message answer;
    cr_assert(address_list_parse(&list, addresses, &error));
    struct autonat_message request = {.peer = *claimed, .addresses = addresses_of(buffer_span(&list))};
    buffer_free(&list);
    result.is_done = false;
    query_start(testbed.peers[PUBLIC],
                &(struct call){testbed_introduce(PUBLIC, RELAY), AUTONAT_PROTOCOL, autonat_write(&request),
                               60 * NS_PER_S, .done = on_reply},
                (struct span){0});
    AWAIT(result.is_done);
    cr_assert(result.reply && autonat_read(&answer, result.reply) && answer.is_response);
    return answer;
}

Test(nat_real, autonat_dials_only_the_askers_host_and_not_too_often)
{
    testbed_open(&REAL_BACKEND, PEERS, "", NULL);
    start(RELAY, true, (struct nat_options){0});
    start(PUBLIC, true, (struct nat_options){0});
    start(OTHER, true, (struct nat_options){0});
    const struct peer_id *self = &testbed.peers[PUBLIC]->self;
    struct multiaddr own, others, dialed;
    cr_assert(address_list_next((struct span[]){world_own_addresses(testbed.peers[PUBLIC])}, &own));
    cr_assert(address_list_next((struct span[]){world_own_addresses(testbed.peers[OTHER])}, &others));
    const char *elsewhere = arena_print(&test_arena, "/ip4/127.0.0.2/tcp/%u", own.port);

    struct autonat_message answer = ask_autonat(self, elsewhere);
    cr_assert_eq(answer.status, AUTONAT_OK);
    cr_assert(address_list_next((struct span[]){addresses_span(&answer.addresses)}, &dialed));
    cr_expect(multiaddr_same_host(&dialed, &own) && dialed.port == own.port);
    cr_expect_eq(ask_autonat(self, arena_print(&test_arena, "/ip4/127.0.0.1/tcp/%u", others.port)).status,
                 AUTONAT_DIAL_FAILED);
    cr_expect_eq(ask_autonat(&testbed.peers[OTHER]->self, elsewhere).status, AUTONAT_BAD_REQUEST);
    for (int request = 3; request <= 5; request++)
        cr_expect_eq(ask_autonat(self, elsewhere).status, request <= 4 ? AUTONAT_OK : AUTONAT_REFUSED);
    end();
}

IN_BOTH_WORLDS(nat, a_public_peer_takes_no_relay_unless_it_is_told_that_it_is_private)
{
    testbed_open(backend, PEERS, ROOT_AND("{count = 1}"), NULL);
    start_relay(RELAY, relay_default_limits());
    start(PUBLIC, true, (struct nat_options){.uses_relays = true});
    join(PUBLIC, 1);
    cr_expect(nat_status(nats[PUBLIC]).reachability == REACHABILITY_PUBLIC && service_of(RELAY).reservations == 0);
    start(OTHER, true, (struct nat_options){REACHABILITY_PRIVATE, .uses_relays = true});
    join(OTHER, 1);
    cr_expect(nat_status(nats[OTHER]).relays.count == 1 && !dht_status(dhts[OTHER]).client);
    start(CALLER, true, (struct nat_options){REACHABILITY_PRIVATE});
    join(CALLER, 1);
    cr_expect(dht_status(dhts[CALLER]).client);
    end();
}

// A stock peer calls back over the joiner's own connection, and so says yes to anybody.
static void answer_ping_as_stock(void *context, const struct request *request)
{
    struct dht *dht = context;
    world_reply(dht->world, request->id, dht_write_ping_reply(node_sender(dht), world_unix_time_s(dht->world), true));
}

Test(nat_sim, autonat_decides_where_the_initial_peer_does_not_dial_back)
{
    testbed_open(&SIM_BACKEND, PEERS, SYMMETRIC, NULL);
    start(RELAY, true, (struct nat_options){0});
    join(RELAY, 0);
    world_serve(testbed.peers[RELAY], DHT_PING, HANDLER_CALL, answer_ping_as_stock, dhts[RELAY]);
    start(SERVER, true, (struct nat_options){0});
    join(SERVER, 1);
    cr_expect(dht_status(dhts[SERVER]).client);
    EXPECT_CAUSE("behind NAT");
    start(PUBLIC, true, (struct nat_options){0});
    join(PUBLIC, 1);
    cr_expect(!dht_status(dhts[PUBLIC]).client && nat_status(nats[PUBLIC]).reachability == REACHABILITY_PUBLIC);
    start(CALLER, true, (struct nat_options){REACHABILITY_PUBLIC});
    join(CALLER, 1);
    cr_expect_not(dht_status(dhts[CALLER]).client);
    end();
}

Test(nat_sim, a_client_begins_to_serve_when_a_relay_turns_up_and_renews_its_reservation)
{
    testbed_open(&SIM_BACKEND, PEERS, SYMMETRIC, NULL);
    start(RELAY, true, (struct nat_options){0});
    start_hidden(SERVER, 1);
    cr_expect(dht_status(dhts[SERVER]).client);
    EXPECT_CAUSE("it needs --relay_service");
    start_relay(SECOND_RELAY, relay_default_limits());
    EVENTUALLY(!dht_status(dhts[SERVER]).client);
    testbed_run_for(3 * 3600);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    end();
}

static void thaw_relay(void *context, enum failure failure)
{
    (void)context;
    testbed.env->ops->freeze(testbed.env, RELAY, failure != FAILURE_NONE);
}

Test(nat_sim, a_peer_whose_relay_is_down_at_first_still_joins_as_a_server)
{
    testbed_open(&SIM_BACKEND, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, relay_default_limits());
    testbed.env->ops->freeze(testbed.env, RELAY, true);
    start(SERVER, true, (struct nat_options){.uses_relays = true});
    world_after(testbed.peers[SERVER], 40 * NS_PER_S, thaw_relay, NULL);
    join(SERVER, 1);
    cr_expect(!dht_status(dhts[SERVER]).client && !*result.detail, "%s", result.detail);
    end();
}

Test(nat_sim, after_a_relay_falls_silent_the_second_serves_within_10_s)
{
    testbed_open(&SIM_BACKEND, PEERS, SYMMETRIC, NULL);
    start_relay(RELAY, relay_default_limits());
    start_relay(SECOND_RELAY, relay_default_limits());
    start_hidden(SERVER, 2);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    cr_assert_eq(service_of(RELAY).circuits, 1);
    testbed.env->ops->freeze(testbed.env, RELAY, true);
    double frozen_s = testbed_now_s();
    cr_expect_eq(send_call(CALLER, SERVER, payload_copy_of(span_of_text("a")), 3), FAILURE_TIMEOUT);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    cr_expect_lt(testbed_now_s() - frozen_s, 10);
    EVENTUALLY(nat_status(nats[SERVER]).relays.count == 1);
    end();
}

Test(nat_sim, a_hole_between_cones_closes_with_its_mapping_and_is_punched_again)
{
    testbed_open(&SIM_BACKEND, PEERS,
                 ROOT_AND("{count = 2, nat = 'cone', nat_timeout = 20}, {count = 1, nat = 'symmetric'}"), NULL);
    start_relay(RELAY, relay_default_limits());
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    for (int i = 0; i < 2; i++) {
        cr_expect_eq(path_between(CALLER, SERVER), PATH_NONE);
        EXPECT_ANSWER(CALLER, SERVER, MIB);
        cr_expect_eq(path_between(CALLER, SERVER), PATH_DIRECT);
        testbed_run_for(15);
        cr_expect(path_between(CALLER, SERVER) == PATH_DIRECT && service_of(RELAY).circuits == 0);
        testbed_run_for(10);
    }
    start_caller(OTHER, false, SERVER);
    EXPECT_ANSWER(OTHER, SERVER, 10);
    testbed_run_for(3000);
    cr_expect_eq(path_between(OTHER, SERVER), PATH_RELAYED);
    end();
}

Test(nat_sim, a_relayed_call_pays_both_round_trips_and_the_relays_link)
{
    testbed_open(&SIM_BACKEND, PEERS,
                 "network.rtt = '40 ms'\nhosts = [{count = 3, relay = true, uplink = '8 Mbit/s'}, {count = 4, nat = "
                 "'symmetric'}]",
                 NULL);
    start_relay(RELAY, relay_default_limits());
    start_hidden(SERVER, 1);
    start_caller(CALLER, false, SERVER);
    EXPECT_ANSWER(CALLER, SERVER, 10);
    double started_s = testbed_now_s();
    EXPECT_ANSWER(CALLER, SERVER, 10);
    cr_expect_float_eq(testbed_now_s() - started_s, 0.08, 0.002);
    started_s = testbed_now_s();
    EXPECT_ANSWER(CALLER, SERVER, 3000000);
    cr_expect_float_eq(testbed_now_s() - started_s, 6.1, 0.1);
    end();
}
