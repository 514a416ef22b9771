// Tests the contract of net/world.h, in both worlds.
#include "net/core/changes.h"
#include "net/core/channel.h"
#include "sim/simulation.h"
#include "tests/support/testbed.h"
#include "tests/support/vectors.h"

static struct world *alice, *bob;
static const struct peer_id *bob_id;

static void begin(const struct run_backend *backend, const char *security)
{
    testbed_open(backend, 3, "", security);
    alice = testbed_start(0);
    bob = testbed_start(1);
    bob_id = testbed_introduce(0, 1);
}

static struct payload *random_payload(size_t size, uint64_t seed)
{
    uint8_t *bytes;
    struct payload *payload = payload_allocate(size, &bytes);
    random_bytes(&(struct random){seed}, bytes, size);
    return payload;
}

static bool is_random_payload(const struct payload *payload, size_t size, uint64_t seed)
{
    struct arena arena = {0};
    struct payload *expected = random_payload(size, seed);
    bool same = span_equal(payload_flatten(payload, &arena), payload_flatten(expected, &arena));
    payload_release(expected);
    arena_free(&arena);
    return same;
}

struct completion {
    unsigned count, order;
    enum failure failure;
    char detail[512];
    struct payload *reply;
};

static void on_timer(void *context, enum failure failure)
{
    static unsigned order;
    struct completion *completion = context;
    completion->count++;
    completion->order = order++;
    completion->failure = failure;
    testbed_wake();
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    struct completion *completion = context;
    snprintf(completion->detail, sizeof completion->detail, "%s", outcome.detail);
    completion->reply = reply ? payload_retain(reply) : NULL;
    on_timer(context, outcome.failure);
}

static handle call(const char *name, struct payload *request, double timeout_s, struct completion *completion)
{
    *completion = (struct completion){0};
    handle id = world_call(
        alice, &(struct call){bob_id, name, request, to_ns(timeout_s), .done = on_reply, .context = completion});
    cr_assert_eq(completion->count, 0, "a callback ran inside its call");
    return id;
}

#define AWAIT_COMPLETION(completion, expected)                                                                         \
    AWAIT((completion).count > 0);                                                                                     \
    cr_assert_eq((completion).failure, expected, "%s: %s", failure_name((completion).failure), (completion).detail)

static void echo(void *context, const struct request *request)
{
    (void)context;
    cr_assert(peer_id_equal(request->from, &alice->self));
    world_reply(bob, request->id, payload_retain(request->message));
}

static void hold(void *context, const struct request *request)
{
    *(handle *)context = request->id;
    testbed_wake();
}

static void refuse(void *context, const struct request *request)
{
    world_refuse(bob, request->id, context);
}

IN_BOTH_WORLDS(contract, timers_come_in_order_and_not_early)
{
    begin(backend, NULL);
    struct completion late = {0}, early = {0}, now = {0}, cancelled = {0};
    int64_t start_ns = world_now_ns(alice);
    handle first = world_after(alice, 300 * NS_PER_MS, on_timer, &late);
    world_after(alice, 10 * NS_PER_MS, on_timer, &early);
    world_after(alice, 0, on_timer, &now);
    world_cancel(alice, world_after(alice, NEVER_NS, on_timer, &cancelled));
    cr_assert(now.count == 0 && cancelled.count == 0 && world_is_pending(alice, first));
    AWAIT_COMPLETION(late, FAILURE_NONE);
    cr_assert_geq(world_now_ns(alice) - start_ns, 300 * NS_PER_MS);
    cr_assert(now.order < late.order && early.order < late.order && cancelled.failure == FAILURE_CANCELLED);
    // The old handle's slot is in use again.
    struct completion successor = {0};
    world_after(alice, NS_PER_MS, on_timer, &successor);
    world_cancel(alice, first);
    world_cancel(alice, 0);
    AWAIT_COMPLETION(successor, FAILURE_NONE);
    cr_assert(late.count == 1 && cancelled.count == 1 && !world_is_pending(alice, first));
    testbed_close();
}

struct observed {
    unsigned losses, moves;
};

static void on_lost(void *context, const struct peer_id *peer)
{
    cr_assert(peer_id_equal(peer, bob_id));
    ((struct observed *)context)->losses++;
    testbed_wake();
}

static void on_moved(void *context)
{
    ((struct observed *)context)->moves++;
    testbed_wake();
}

static const struct network_events OBSERVER = {on_lost, on_moved};

IN_BOTH_WORLDS(contract, a_watch_ends_once_when_its_connection_is_lost)
{
    begin(backend, NULL);
    struct observed observed = {0};
    struct completion completion;
    world_observe(alice, &OBSERVER, &observed);
    world_watch(alice, bob_id, NS_PER_S);
    cr_assert_eq(observed.losses, 0, "a callback ran inside its call");
    AWAIT(observed.losses == 1); // there is no connection yet
    call("nothing", random_payload(1, 1), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNSUPPORTED);
    world_watch(alice, bob_id, NS_PER_S);
    testbed_run_for(0.1);
    cr_assert_eq(observed.losses, 1);
    testbed_stop(1);
    AWAIT(observed.losses == 2);
    testbed_run_for(0.1);
    cr_assert_eq(observed.losses, 2);
    testbed_close();
}

IN_BOTH_WORLDS(contract, an_observer_hears_of_a_move_and_of_nothing_after_the_stop)
{
    begin(backend, NULL);
    struct observed observed = {0};
    struct completion completion;
    world_observe(alice, &OBSERVER, &observed);
    call("nothing", random_payload(1, 1), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNSUPPORTED);
    world_watch(alice, bob_id, NS_PER_S);
    peer_report_moved(peer_of(alice));
    cr_assert_eq(observed.moves, 0, "a callback ran inside its call");
    AWAIT(observed.moves == 1);
    peer_report_moved(peer_of(alice));
    testbed_close();
    cr_assert(observed.moves == 1 && observed.losses == 0);
}

static void echo_all_sizes(const struct run_backend *backend, const char *security)
{
    static const size_t SIZES[] = {0, 1, 1000, 65519, 65536, 300000, CALL_MAX_BYTES};
    struct completion completions[COUNT_OF(SIZES)];
    begin(backend, security);
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++)
        call("echo", random_payload(SIZES[i], i), 60, &completions[i]);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        AWAIT_COMPLETION(completions[i], FAILURE_NONE);
        cr_assert(is_random_payload(completions[i].reply, SIZES[i], i), "size %zu", SIZES[i]);
        payload_release(completions[i].reply);
    }
    testbed_close();
}

IN_BOTH_WORLDS(contract, calls_carry_their_bytes_both_ways)
{
    echo_all_sizes(backend, NULL);
}

Test(contract_real, calls_carry_their_bytes_without_encryption)
{
    echo_all_sizes(&REAL_BACKEND, "none");
}

IN_BOTH_WORLDS(contract, each_failure_of_a_call_has_its_reason)
{
    begin(backend, NULL);
    struct completion completion;
    handle held = 0;
    world_serve(bob, "refuse", HANDLER_CALL, refuse, "not today");
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("refuse", random_payload(1, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_REFUSED);
    cr_assert_str_eq(completion.detail, "not today");
    call("unknown", random_payload(100000, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNSUPPORTED);
    world_serve(bob, "refuse", HANDLER_CALL, NULL, NULL);
    call("refuse", random_payload(1, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNSUPPORTED);
    call("hold", random_payload(CALL_MAX_BYTES + 1, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_TOO_LARGE);
    call("hold", random_payload(1, 0), 0.05, &completion);
    AWAIT_COMPLETION(completion, FAILURE_TIMEOUT);
    const struct peer_id stranger = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){7});
    for (int i = 0; i < 2; i++) {
        bob_id = i ? &alice->self : &stranger;
        call("hold", random_payload(1, 0), 60, &completion);
        AWAIT_COMPLETION(completion, FAILURE_UNREACHABLE);
    }
    testbed_close();
}

IN_BOTH_WORLDS(contract, a_callee_may_answer_later_and_learns_that_its_caller_has_gone)
{
    begin(backend, NULL);
    struct completion completion;
    handle held = 0;
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("hold", random_payload(1, 0), 60, &completion);
    AWAIT(held);
    world_reply(bob, held, random_payload(5, 9));
    world_reply(bob, held, random_payload(6, 9));
    AWAIT_COMPLETION(completion, FAILURE_NONE);
    cr_assert(is_random_payload(completion.reply, 5, 9));
    payload_release(completion.reply);
    held = 0;
    handle id = call("hold", random_payload(1, 0), 60, &completion);
    AWAIT(held);
    cr_assert(world_is_pending(bob, held));
    world_cancel(alice, id);
    AWAIT_COMPLETION(completion, FAILURE_CANCELLED);
    for (int tries = 0; tries < 1000 && world_is_pending(bob, held); tries++)
        testbed_run_for(0.01);
    cr_assert_not(world_is_pending(bob, held));
    world_reply(bob, held, random_payload(1, 0));
    testbed_close();
    cr_assert_eq(completion.count, 1);
}

IN_BOTH_WORLDS(contract, a_peer_that_dies_breaks_its_calls_and_comes_back_as_another)
{
    begin(backend, NULL);
    struct completion completion;
    handle held = 0;
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("hold", random_payload(1, 0), 60, &completion);
    AWAIT(held);
    testbed_stop(1);
    AWAIT_COMPLETION(completion, FAILURE_DISCONNECTED);
    bob = testbed_start(1);
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    call("echo", random_payload(1, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNREACHABLE);
    bob_id = testbed_introduce(0, 1);
    call("echo", random_payload(1, 0), 60, &completion);
    AWAIT_COMPLETION(completion, FAILURE_NONE);
    payload_release(completion.reply);
    testbed_close();
}

IN_BOTH_WORLDS(contract, a_hint_lets_a_third_peer_dial)
{
    begin(backend, NULL);
    struct world *carol = testbed_start(2);
    struct completion completion = {0};
    world_serve(bob, "refuse", HANDLER_CALL, refuse, "hello");
    world_learn_address(carol, bob_id, world_address_hint(alice, bob_id));
    world_call(carol, &(struct call){bob_id, "refuse", random_payload(1, 0), 60 * NS_PER_S, .done = on_reply,
                                     .context = &completion});
    AWAIT_COMPLETION(completion, FAILURE_REFUSED);
    testbed_close();
}

// One end of a stream, which sends `to_send` numbered messages as there is room.
struct endpoint {
    struct world *world;
    handle stream;
    size_t message_bytes, to_send, sent, received, stalls;
    bool is_callee, withholds_credit, ended;
    struct completion completion;
};

static void send_more(void *context)
{
    struct endpoint *endpoint = context;
    for (; endpoint->sent < endpoint->to_send; endpoint->sent++) {
        struct payload *message = random_payload(endpoint->message_bytes, endpoint->sent);
        enum send_result result = world_send(endpoint->world, endpoint->stream, message);
        if (result == SEND_FULL) {
            payload_release(message);
            endpoint->stalls++;
        }
        if (result != SEND_QUEUED)
            return;
    }
    if (!endpoint->is_callee || endpoint->ended)
        world_finish(endpoint->world, endpoint->stream);
}

static void on_message(void *context, struct payload *message)
{
    struct endpoint *endpoint = context;
    cr_assert(endpoint->completion.count == 0 &&
              is_random_payload(message, endpoint->message_bytes, endpoint->received++));
    if (!endpoint->withholds_credit)
        world_grant(endpoint->world, endpoint->stream, message->size);
    testbed_wake();
}

static void on_ended(void *context)
{
    ((struct endpoint *)context)->ended = true;
    send_more(context);
}

static void on_closed(void *context, struct outcome outcome)
{
    on_reply(&((struct endpoint *)context)->completion, outcome, NULL);
}

static const struct stream_events EVENTS = {on_message, on_ended, send_more, on_closed};

static void accept_stream(void *context, const struct request *request)
{
    struct endpoint *endpoint = context;
    endpoint->stream = request->id;
    world_accept(bob, request->id, &(struct stream_reader){&EVENTS, endpoint, 1, 60 * NS_PER_S});
    send_more(endpoint);
    testbed_wake();
}

static void open_stream(struct endpoint *caller, struct endpoint *callee, double idle_timeout_s)
{
    caller->world = alice;
    callee->world = bob;
    callee->is_callee = true;
    callee->message_bytes = caller->message_bytes;
    world_serve(bob, "talk", HANDLER_STREAM, accept_stream, callee);
    caller->stream =
        world_open(alice, bob_id, "talk", &(struct stream_reader){&EVENTS, caller, 1, to_ns(idle_timeout_s)});
    send_more(caller);
}

IN_BOTH_WORLDS(contract, streams_deliver_everything_in_order_both_ways)
{
    begin(backend, NULL);
    static const size_t SIZES[] = {1, 3000, 700000, STREAM_MESSAGE_MAX_BYTES};
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        size_t count = MIN(500, 24 * MIB / SIZES[i]);
        struct endpoint caller = {.message_bytes = SIZES[i], .to_send = count}, callee = {.to_send = count - 1};
        open_stream(&caller, &callee, 60);
        AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
        AWAIT_COMPLETION(callee.completion, FAILURE_NONE);
        cr_assert(callee.received == count && caller.received == count - 1 && callee.ended);
    }
    testbed_close();
}

IN_BOTH_WORLDS(contract, a_stream_without_any_message_succeeds)
{
    begin(backend, NULL);
    for (int connected = 0; connected < 2; connected++) {
        struct endpoint caller = {0}, callee = {0};
        open_stream(&caller, &callee, 60);
        AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
        AWAIT_COMPLETION(callee.completion, FAILURE_NONE);
    }
    testbed_close();
}

// The destination is set late, when some messages have come whole and one in part. It is too short for the last two.
static void receive_into_a_destination(const struct run_backend *backend, const char *security)
{
    enum {
        MESSAGE_BYTES = 700001,
        COUNT = 30,
        START = 5
    };
    begin(backend, security);
    struct endpoint caller = {.message_bytes = MESSAGE_BYTES, .to_send = COUNT}, callee = {.withholds_credit = true};
    struct block *block = block_try_map(START + (COUNT - 2) * MESSAGE_BYTES - 1);
    open_stream(&caller, &callee, 60);
    AWAIT(callee.received == 1);
    testbed_run_for(0.05);
    world_receive_into(bob, callee.stream, (struct slice){block, START, block->capacity - START});
    callee.withholds_credit = false;
    world_grant(bob, callee.stream, 4 * MIB);
    AWAIT_COMPLETION(callee.completion, FAILURE_NONE);
    AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
    cr_assert(callee.received == COUNT && block_is_exclusive(block));
    for (size_t i = 0; i < COUNT - 3; i++) {
        struct payload *received = payload_of_slice((struct slice){block, START + i * MESSAGE_BYTES, MESSAGE_BYTES});
        cr_assert(is_random_payload(received, MESSAGE_BYTES, i + 1), "message %zu", i + 1);
        payload_release(received);
    }
    for (size_t i = START + (COUNT - 3) * MESSAGE_BYTES; i < block->capacity; i += 997)
        cr_assert_eq(block->data[i], 0);
    block_release(block);
    testbed_close();
}

IN_BOTH_WORLDS(contract, messages_arrive_in_the_destination_that_the_receiver_names)
{
    receive_into_a_destination(backend, NULL);
}

Test(contract_real, messages_arrive_in_their_destination_without_encryption)
{
    receive_into_a_destination(&REAL_BACKEND, "none");
}

IN_BOTH_WORLDS(contract, a_receiver_without_credit_halts_the_sender)
{
    begin(backend, NULL);
    struct endpoint caller = {.message_bytes = MIB, .to_send = 64}, callee = {.withholds_credit = true};
    open_stream(&caller, &callee, 60);
    AWAIT(callee.received == 1);
    testbed_run_for(0.5);
    cr_assert(callee.received == 1 && caller.stalls > 0);
    cr_assert_leq(caller.sent * MIB, 2 * CHANNEL_WINDOW_BYTES + 3 * MIB);
    callee.withholds_credit = false;
    world_grant(bob, callee.stream, MIB);
    AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
    cr_assert_eq(callee.received, 64);
    testbed_close();
}

IN_BOTH_WORLDS(contract, a_stream_ends_at_both_ends_however_it_fails)
{
    begin(backend, NULL);
    for (int way = 0; way < 4; way++) {
        static const enum failure OF_CALLER[] = {FAILURE_CANCELLED, FAILURE_TIMEOUT, FAILURE_REFUSED,
                                                 FAILURE_DISCONNECTED};
        static const enum failure OF_CALLEE[] = {FAILURE_DISCONNECTED, FAILURE_DISCONNECTED, FAILURE_NONE,
                                                 FAILURE_STOPPED};
        struct endpoint caller = {.message_bytes = 10, .to_send = 2}, callee = {.withholds_credit = true};
        open_stream(&caller, &callee, way == 1 ? 1 : 60);
        AWAIT(callee.received == 1);
        if (way == 0)
            world_cancel(alice, caller.stream);
        else if (way == 2)
            world_refuse(bob, callee.stream, "enough");
        else if (way == 3)
            testbed_stop(1);
        AWAIT_COMPLETION(caller.completion, OF_CALLER[way]);
        AWAIT_COMPLETION(callee.completion, OF_CALLEE[way]);
        cr_assert_eq(world_send(alice, caller.stream, random_payload(1, 0)), SEND_CLOSED);
    }
    testbed_close();
}

struct counted_job {
    struct job job;
    unsigned runs;
    struct completion completion;
};

static void run_job(struct job *job, struct device_queue *queue)
{
    CONTAINER_OF(job, struct counted_job, job)->runs += queue == NULL;
}

static void on_job_done(struct job *job, enum failure failure)
{
    on_timer(&CONTAINER_OF(job, struct counted_job, job)->completion, failure);
}

IN_BOTH_WORLDS(contract, link_stats_count_both_directions_of_every_connection)
{
    begin(backend, NULL);
    struct link_stats before = world_link_stats(alice, bob_id);
    cr_assert(before.received_bytes == 0 && before.delivered_bytes == 0 && before.round_trip_ns == 0);
    for (unsigned connection = 0; connection < 3; connection++) {
        struct endpoint caller = {.world = alice, .message_bytes = MIB, .to_send = 3};
        struct endpoint callee = {.world = bob, .message_bytes = MIB, .to_send = 1, .is_callee = true};
        world_serve(bob, "talk", HANDLER_STREAM, accept_stream, &callee);
        caller.stream =
            world_open(alice, bob_id, "talk", &(struct stream_reader){&EVENTS, &caller, 1, 60 * NS_PER_S, connection});
        send_more(&caller);
        AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
        AWAIT_COMPLETION(callee.completion, FAILURE_NONE);
        struct link_stats ours = world_link_stats(alice, bob_id), theirs = world_link_stats(bob, &alice->self);
        cr_assert_float_eq((double)ours.delivered_bytes / MIB, 3.0 * (connection + 1), 0.1);
        cr_assert_float_eq((double)theirs.received_bytes / MIB, 3.0 * (connection + 1), 0.1);
        cr_assert_float_eq((double)ours.received_bytes / MIB, connection + 1, 0.1);
        cr_assert(ours.round_trip_ns > 0 && theirs.round_trip_ns > 0);
    }
    testbed_close();
}

Test(contract_sim, link_stats_move_within_a_message_and_stand_still_for_a_frozen_peer)
{
    testbed_open(&SIM_BACKEND, 2, "[network]\nrtt = \"200ms\"\nuplink = \"100kbit/s\"\n", NULL);
    alice = testbed_start(0);
    bob = testbed_start(1);
    bob_id = testbed_introduce(0, 1);
    struct endpoint caller = {.message_bytes = 4 * MIB, .to_send = 1}, callee = {0};
    open_stream(&caller, &callee, 60);
    testbed_run_for(5);
    struct link_stats before = world_link_stats(bob, &alice->self);
    testbed_run_for(1);
    struct link_stats after = world_link_stats(bob, &alice->self);
    cr_assert_float_eq((double)(after.received_bytes - before.received_bytes), 12500, 2);
    cr_assert_gt(after.round_trip_ns, NS_PER_S, "the round trip leaves out the queues");
    testbed.env->ops->freeze(testbed.env, 0, true);
    testbed_run_for(10);
    cr_assert_eq(world_link_stats(bob, &alice->self).received_bytes, after.received_bytes);
    cr_assert_float_eq(to_seconds(world_link_stats(bob, &alice->self).round_trip_ns), 0.2, 0.02);
    testbed_close();
}

static void measure_round_trip(const char *name, struct completion *completion)
{
    *completion = (struct completion){0};
    world_call(alice, &(struct call){bob_id, name, random_payload(1, 0), 60 * NS_PER_S, .done = on_reply,
                                     .context = completion, .measures_round_trip = true});
}

IN_BOTH_WORLDS(contract, the_typical_round_trip_comes_from_answered_calls_without_their_dials)
{
    testbed_open(backend, 2, backend == &SIM_BACKEND ? "[network]\nrtt = \"1s\"\n" : "", NULL);
    alice = testbed_start(0);
    bob = testbed_start(1);
    bob_id = testbed_introduce(0, 1);
    struct completion completion;
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    cr_assert_eq(world_typical_round_trip_ns(alice), 0);
    int64_t start_ns = world_now_ns(alice);
    measure_round_trip("echo", &completion);
    AWAIT_COMPLETION(completion, FAILURE_NONE);
    payload_release(completion.reply);
    int64_t typical_ns = world_typical_round_trip_ns(alice);
    cr_assert(typical_ns > 0 && typical_ns < world_now_ns(alice) - start_ns);
    if (backend == &SIM_BACKEND)
        cr_assert_float_eq(to_seconds(typical_ns), 1, 0.05);
    measure_round_trip("unknown", &completion);
    AWAIT_COMPLETION(completion, FAILURE_UNSUPPORTED);
    const struct peer_id stranger = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){7});
    cr_assert_eq(world_link_stats(alice, &stranger).round_trip_ns, typical_ns);
    testbed_close();
}

Test(contract, one_slow_peer_does_not_move_the_typical_round_trip)
{
    struct round_trips round_trips = {0};
    struct peer_id near = {.size = 1, .bytes = {1}}, far = {.size = 1, .bytes = {2}};
    round_trips_add(&round_trips, &near, 10 * NS_PER_MS);
    for (int i = 0; i < 100; i++)
        round_trips_add(&round_trips, &far, 9 * NS_PER_S);
    cr_assert_float_eq(to_seconds(round_trips_median_ns(&round_trips)), 0.01, 1e-4);
    for (int i = 0; i < 20; i++)
        round_trips_add(&round_trips, &near, 2 * NS_PER_S);
    cr_assert_float_eq(to_seconds(round_trips_median_ns(&round_trips)), 2, 0.02);
}

static void use_as_stream(struct world *world, handle id)
{
    static struct endpoint unused;
    struct payload *room = random_payload(8, 0);
    world_accept(world, id, &(struct stream_reader){&EVENTS, &unused, 1, 1});
    cr_assert_eq(world_send(world, id, random_payload(1, 0)), SEND_CLOSED);
    world_grant(world, id, 1);
    for (int i = 0; i < 2; i++)
        world_receive_into(world, id, room->slices[0]);
    world_finish(world, id);
    payload_release(room);
}

IN_BOTH_WORLDS(contract, null_stale_and_wrong_kind_handles_are_ignored)
{
    begin(backend, NULL);
    struct completion timer = {0}, stale = {0}, asked;
    handle held = 0, stale_id = world_after(alice, 0, on_timer, &stale);
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    handle call_id = call("hold", random_payload(1, 0), 60, &asked);
    AWAIT(held && stale.count);
    handle timer_id = world_after(alice, NEVER_NS, on_timer, &timer);
    const handle ids[] = {0, UINT64_MAX, stale_id, timer_id, call_id, held}; // the last is another peer's
    for (size_t i = 0; i < COUNT_OF(ids); i++) {
        use_as_stream(alice, ids[i]);
        world_reply(alice, ids[i], random_payload(1, 0));
        world_refuse(alice, ids[i], "no");
    }
    use_as_stream(bob, held);
    struct endpoint caller = {.message_bytes = MIB, .to_send = 20}, callee = {.to_send = 1}, other = {0};
    open_stream(&caller, &callee, 60);
    AWAIT(callee.stream);
    world_accept(alice, caller.stream, &(struct stream_reader){&EVENTS, &other, 1, 1});
    world_accept(bob, callee.stream, &(struct stream_reader){&EVENTS, &other, 1, 1});
    world_refuse(alice, caller.stream, "no");
    world_reply(bob, callee.stream, random_payload(1, 0));
    world_reply(bob, held, random_payload(5, 9));
    AWAIT_COMPLETION(caller.completion, FAILURE_NONE);
    AWAIT_COMPLETION(asked, FAILURE_NONE);
    payload_release(asked.reply);
    cr_assert(world_is_pending(alice, timer_id) && other.completion.count == 0 && callee.received == 20);
    testbed_close();
}

IN_BOTH_WORLDS(contract, a_peer_knows_its_streams_and_who_has_dialed_it)
{
    begin(backend, NULL);
    struct endpoint caller = {.message_bytes = MIB, .to_send = 20}, callee = {.withholds_credit = true};
    open_stream(&caller, &callee, 60);
    cr_assert(!world_has_stream(alice, bob_id) && world_accepted_connections(bob) == 0);
    AWAIT(callee.stream);
    cr_assert(world_has_stream(alice, bob_id) && world_has_stream(bob, &alice->self));
    cr_assert(world_accepted_connections(bob) == 1 && world_accepted_connections(alice) == 0);
    world_cancel(alice, caller.stream);
    cr_assert_not(world_has_stream(alice, bob_id));
    testbed_close();
}

static double patient_call_s(const char *name, size_t request_bytes, enum failure expected)
{
    struct completion completion = {0};
    double start_s = testbed_now_s();
    world_call(alice, &(struct call){bob_id, name, random_payload(request_bytes, 0), 3 * NS_PER_S, .done = on_reply,
                                     .context = &completion, .round_trips = 6});
    AWAIT_COMPLETION(completion, expected);
    payload_release(completion.reply);
    return testbed_now_s() - start_s;
}

Test(contract_sim, a_stretched_timeout_follows_the_link_and_still_ends)
{
    testbed_open(&SIM_BACKEND, 2, "network = {rtt = '2 s', uplink = '100 kbit/s'}", NULL);
    alice = testbed_start(0);
    bob = testbed_start(1);
    bob_id = testbed_introduce(0, 1);
    handle held = 0;
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    cr_assert_float_eq(patient_call_s("echo", 1, FAILURE_NONE), 6, 0.1);
    cr_assert_gt(patient_call_s("echo", MIB, FAILURE_NONE), 160);
    cr_assert_float_eq(patient_call_s("hold", 1, FAILURE_TIMEOUT), 12, 0.1);
    struct endpoint caller = {.message_bytes = MIB, .to_send = 100}, callee = {0};
    open_stream(&caller, &callee, 60);
    cr_assert_float_eq(patient_call_s("hold", 1, FAILURE_TIMEOUT), 700, 100);
    testbed_close();
}

Test(contract_sim, a_wrong_hint_fails_the_run)
{
    begin(&SIM_BACKEND, NULL);
    struct world *carol = testbed_start(2);
    const struct error *wrong = &CONTAINER_OF(testbed.env, struct simulation, env)->wrong_hint;
    world_learn_address(carol, bob_id, world_address_hint(alice, bob_id));
    cr_assert_str_eq(wrong->message, "");
    world_learn_address(carol, bob_id, world_address_hint(bob, &alice->self));
    cr_assert_str_eq(wrong->message, "peer 2 was given a wrong address hint for peer 1");
    testbed_close();
}

Test(contract_sim, a_jump_of_one_calendar_clock_leaves_timers_and_other_peers_alone)
{
    begin(&SIM_BACKEND, NULL);
    struct completion timer = {0};
    world_after(alice, NS_PER_S, on_timer, &timer);
    testbed.env->ops->jump_clock(testbed.env, 0, -3600);
    AWAIT_COMPLETION(timer, FAILURE_NONE);
    cr_assert_eq(world_now_ns(alice), NS_PER_S);
    cr_assert_float_eq(world_unix_time_s(bob) - world_unix_time_s(alice), 3600, 1e-3);
    testbed_close();
}

IN_BOTH_WORLDS(contract, jobs_run_once_and_then_complete)
{
    begin(backend, NULL);
    struct counted_job jobs[100];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (struct counted_job){{run_job, on_job_done, "count", .is_brief = i % 2, .flops = 1e6}};
        world_compute(alice, &jobs[i].job);
        cr_assert_eq(jobs[i].completion.count, 0);
    }
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        AWAIT_COMPLETION(jobs[i].completion, FAILURE_NONE);
        cr_assert_eq(jobs[i].runs, 1);
    }
    testbed_close();
}

static void start_another(void *context, enum failure failure)
{
    cr_assert_eq(failure, FAILURE_STOPPED);
    world_after(alice, NEVER_NS, on_timer, context);
}

IN_BOTH_WORLDS(contract, stopping_completes_everything_once)
{
    begin(backend, NULL);
    struct completion timer = {0}, chained = {0}, dialing;
    struct counted_job job = {{run_job, on_job_done, "count", .flops = 1e12}};
    struct endpoint caller = {.message_bytes = MIB, .to_send = 20}, callee = {0};
    world_after(alice, NEVER_NS, on_timer, &timer);
    world_after(alice, NEVER_NS, start_another, &chained);
    call("echo", random_payload(MIB, 0), 60, &dialing);
    open_stream(&caller, &callee, 60);
    world_compute(alice, &job.job);
    testbed_stop(0);
    const struct completion *completions[] = {&timer, &chained, &dialing, &job.completion, &caller.completion};
    for (size_t i = 0; i < COUNT_OF(completions); i++)
        cr_expect(completions[i]->count == 1 && completions[i]->failure == FAILURE_STOPPED, "operation %zu", i);
    testbed_close();
}

IN_BOTH_WORLDS(contract, random_streams_differ_by_peer_and_purpose)
{
    begin(backend, NULL);
    cr_assert_eq(world_random(alice, "a").state, world_random(alice, "a").state);
    cr_assert_neq(world_random(alice, "a").state, world_random(alice, "b").state);
    cr_assert_neq(world_random(alice, "a").state, world_random(bob, "a").state);
    testbed_close();
}
