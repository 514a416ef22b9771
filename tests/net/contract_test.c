// The promises of net/world.h, in both worlds.
#include "net/core/channel.h"
#include "tests/support/playground.h"
#include "tests/support/vectors.h"

static struct world *alice, *bob;
static const struct peer_id *bob_id;

static void begin(const struct run_backend *backend, const char *security)
{
    playground_open(backend, 3, "", security);
    alice = playground_start(0);
    bob = playground_start(1);
    bob_id = playground_meet(0, 1);
}

static struct payload *noise(size_t size, uint64_t seed)
{
    uint8_t *bytes;
    struct payload *payload = payload_allocate(size, &bytes);
    random_bytes(&(struct random){seed}, bytes, size);
    return payload;
}

static bool is_noise(const struct payload *payload, size_t size, uint64_t seed)
{
    struct arena arena = {0};
    struct payload *expected = noise(size, seed);
    bool same = span_equal(payload_flatten(payload, &arena), payload_flatten(expected, &arena));
    payload_release(expected);
    arena_free(&arena);
    return same;
}

struct ending {
    unsigned count, order;
    enum failure failure;
    char detail[512];
    struct payload *reply;
};

static void on_timer(void *context, enum failure failure)
{
    static unsigned order;
    struct ending *ending = context;
    ending->count++;
    ending->order = order++;
    ending->failure = failure;
    playground_wake();
}

static void on_reply(void *context, struct outcome outcome, struct payload *reply)
{
    struct ending *ending = context;
    snprintf(ending->detail, sizeof ending->detail, "%s", outcome.detail);
    ending->reply = reply ? payload_retain(reply) : NULL;
    on_timer(context, outcome.failure);
}

static handle call(const char *name, struct payload *request, double timeout_s, struct ending *ending)
{
    *ending = (struct ending){0};
    handle id =
        world_call(alice, &(struct call){bob_id, name, request, to_ns(timeout_s), .done = on_reply, .context = ending});
    cr_assert_eq(ending->count, 0, "a callback ran inside its call");
    return id;
}

#define AWAIT_ENDING(ending, expected)                                                                                 \
    AWAIT((ending).count > 0);                                                                                         \
    cr_assert_eq((ending).failure, expected, "%s: %s", failure_name((ending).failure), (ending).detail)

static void echo(void *context, const struct request *request)
{
    (void)context;
    cr_assert(peer_id_equal(request->from, &alice->self));
    world_reply(bob, request->id, payload_retain(request->message));
}

static void hold(void *context, const struct request *request)
{
    *(handle *)context = request->id;
    playground_wake();
}

static void refuse(void *context, const struct request *request)
{
    world_refuse(bob, request->id, context);
}

IN_BOTH_WORLDS(contract, timers_come_in_order_and_not_early)
{
    begin(backend, NULL);
    struct ending late = {0}, early = {0}, now = {0}, cancelled = {0};
    int64_t start_ns = world_now_ns(alice);
    handle first = world_after(alice, 300 * NS_PER_MS, on_timer, &late);
    world_after(alice, 10 * NS_PER_MS, on_timer, &early);
    world_after(alice, 0, on_timer, &now);
    world_cancel(alice, world_after(alice, NEVER_NS, on_timer, &cancelled));
    cr_assert(now.count == 0 && cancelled.count == 0 && world_is_pending(alice, first));
    AWAIT_ENDING(late, FAILURE_NONE);
    cr_assert_geq(world_now_ns(alice) - start_ns, 300 * NS_PER_MS);
    cr_assert(now.order < late.order && early.order < late.order && cancelled.failure == FAILURE_CANCELLED);
    // The old handle's slot is in use again.
    struct ending heir = {0};
    world_after(alice, NS_PER_MS, on_timer, &heir);
    world_cancel(alice, first);
    world_cancel(alice, 0);
    AWAIT_ENDING(heir, FAILURE_NONE);
    cr_assert(late.count == 1 && cancelled.count == 1 && !world_is_pending(alice, first));
    playground_close();
}

static void echo_all_sizes(const struct run_backend *backend, const char *security)
{
    static const size_t SIZES[] = {0, 1, 1000, 65519, 65536, 300000, CALL_MAX_BYTES};
    struct ending endings[COUNT_OF(SIZES)];
    begin(backend, security);
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++)
        call("echo", noise(SIZES[i], i), 60, &endings[i]);
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        AWAIT_ENDING(endings[i], FAILURE_NONE);
        cr_assert(is_noise(endings[i].reply, SIZES[i], i), "size %zu", SIZES[i]);
        payload_release(endings[i].reply);
    }
    playground_close();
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
    struct ending ending;
    handle held = 0;
    world_serve(bob, "refuse", HANDLER_CALL, refuse, "not today");
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("refuse", noise(1, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_REFUSED);
    cr_assert_str_eq(ending.detail, "not today");
    call("unknown", noise(100000, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_UNSUPPORTED);
    world_serve(bob, "refuse", HANDLER_CALL, NULL, NULL);
    call("refuse", noise(1, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_UNSUPPORTED);
    call("hold", noise(CALL_MAX_BYTES + 1, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_TOO_LARGE);
    call("hold", noise(1, 0), 0.05, &ending);
    AWAIT_ENDING(ending, FAILURE_TIMEOUT);
    const struct peer_id stranger = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){7});
    for (int i = 0; i < 2; i++) {
        bob_id = i ? &alice->self : &stranger;
        call("hold", noise(1, 0), 60, &ending);
        AWAIT_ENDING(ending, FAILURE_UNREACHABLE);
    }
    playground_close();
}

IN_BOTH_WORLDS(contract, a_callee_may_answer_later_and_learns_that_its_caller_has_gone)
{
    begin(backend, NULL);
    struct ending ending;
    handle held = 0;
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("hold", noise(1, 0), 60, &ending);
    AWAIT(held);
    world_reply(bob, held, noise(5, 9));
    world_reply(bob, held, noise(6, 9));
    AWAIT_ENDING(ending, FAILURE_NONE);
    cr_assert(is_noise(ending.reply, 5, 9));
    payload_release(ending.reply);
    held = 0;
    handle id = call("hold", noise(1, 0), 60, &ending);
    AWAIT(held);
    cr_assert(world_is_pending(bob, held));
    world_cancel(alice, id);
    AWAIT_ENDING(ending, FAILURE_CANCELLED);
    for (int tries = 0; tries < 1000 && world_is_pending(bob, held); tries++)
        playground_pass(0.01);
    cr_assert_not(world_is_pending(bob, held));
    world_reply(bob, held, noise(1, 0));
    playground_close();
    cr_assert_eq(ending.count, 1);
}

IN_BOTH_WORLDS(contract, a_peer_that_dies_breaks_its_calls_and_comes_back_as_another)
{
    begin(backend, NULL);
    struct ending ending;
    handle held = 0;
    world_serve(bob, "hold", HANDLER_CALL, hold, &held);
    call("hold", noise(1, 0), 60, &ending);
    AWAIT(held);
    playground_stop(1);
    AWAIT_ENDING(ending, FAILURE_DISCONNECTED);
    bob = playground_start(1);
    world_serve(bob, "echo", HANDLER_CALL, echo, NULL);
    call("echo", noise(1, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_UNREACHABLE);
    bob_id = playground_meet(0, 1);
    call("echo", noise(1, 0), 60, &ending);
    AWAIT_ENDING(ending, FAILURE_NONE);
    payload_release(ending.reply);
    playground_close();
}

IN_BOTH_WORLDS(contract, a_hint_lets_a_third_peer_dial)
{
    begin(backend, NULL);
    struct world *carol = playground_start(2);
    struct ending ending = {0};
    world_serve(bob, "refuse", HANDLER_CALL, refuse, "hello");
    world_learn_address(carol, bob_id, world_address_hint(alice, bob_id));
    world_call(carol,
               &(struct call){bob_id, "refuse", noise(1, 0), 60 * NS_PER_S, .done = on_reply, .context = &ending});
    AWAIT_ENDING(ending, FAILURE_REFUSED);
    playground_close();
}

// One end of a stream, which sends `to_send` numbered messages as there is room.
struct talker {
    struct world *world;
    handle stream;
    size_t message_bytes, to_send, sent, received, stalls;
    bool is_callee, hoards, ended;
    struct ending ending;
};

static void talk(void *context)
{
    struct talker *talker = context;
    for (; talker->sent < talker->to_send; talker->sent++) {
        struct payload *message = noise(talker->message_bytes, talker->sent);
        enum send_result result = world_send(talker->world, talker->stream, message);
        if (result == SEND_FULL) {
            payload_release(message);
            talker->stalls++;
        }
        if (result != SEND_QUEUED)
            return;
    }
    if (!talker->is_callee || talker->ended)
        world_finish(talker->world, talker->stream);
}

static void listen_to(void *context, struct payload *message)
{
    struct talker *talker = context;
    cr_assert(talker->ending.count == 0 && is_noise(message, talker->message_bytes, talker->received++));
    if (!talker->hoards)
        world_grant(talker->world, talker->stream, message->size);
    playground_wake();
}

static void on_ended(void *context)
{
    ((struct talker *)context)->ended = true;
    talk(context);
}

static void on_closed(void *context, struct outcome outcome)
{
    on_reply(&((struct talker *)context)->ending, outcome, NULL);
}

static const struct stream_events EVENTS = {listen_to, on_ended, talk, on_closed};

static void accept_talk(void *context, const struct request *request)
{
    struct talker *talker = context;
    talker->stream = request->id;
    world_accept(bob, request->id, &(struct stream_reader){&EVENTS, talker, 1, 60 * NS_PER_S});
    talk(talker);
    playground_wake();
}

static void open_talk(struct talker *caller, struct talker *callee, double idle_timeout_s)
{
    caller->world = alice;
    callee->world = bob;
    callee->is_callee = true;
    callee->message_bytes = caller->message_bytes;
    world_serve(bob, "talk", HANDLER_STREAM, accept_talk, callee);
    caller->stream =
        world_open(alice, bob_id, "talk", &(struct stream_reader){&EVENTS, caller, 1, to_ns(idle_timeout_s)});
    talk(caller);
}

IN_BOTH_WORLDS(contract, streams_deliver_everything_in_order_both_ways)
{
    begin(backend, NULL);
    static const size_t SIZES[] = {1, 3000, 700000, STREAM_MESSAGE_MAX_BYTES};
    for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
        size_t count = MIN(500, 24 * MIB / SIZES[i]);
        struct talker caller = {.message_bytes = SIZES[i], .to_send = count}, callee = {.to_send = count - 1};
        open_talk(&caller, &callee, 60);
        AWAIT_ENDING(caller.ending, FAILURE_NONE);
        AWAIT_ENDING(callee.ending, FAILURE_NONE);
        cr_assert(callee.received == count && caller.received == count - 1 && callee.ended);
    }
    playground_close();
}

IN_BOTH_WORLDS(contract, a_stream_without_any_message_succeeds)
{
    begin(backend, NULL);
    for (int connected = 0; connected < 2; connected++) {
        struct talker caller = {0}, callee = {0};
        open_talk(&caller, &callee, 60);
        AWAIT_ENDING(caller.ending, FAILURE_NONE);
        AWAIT_ENDING(callee.ending, FAILURE_NONE);
    }
    playground_close();
}

// The place is named late, when some messages have come whole and one in part, and is too short for the last two.
static void receive_into_a_place(const struct run_backend *backend, const char *security)
{
    enum {
        MESSAGE_BYTES = 700001,
        COUNT = 30,
        START = 5
    };
    begin(backend, security);
    struct talker caller = {.message_bytes = MESSAGE_BYTES, .to_send = COUNT}, callee = {.hoards = true};
    struct block *block = block_try_map(START + (COUNT - 2) * MESSAGE_BYTES - 1);
    open_talk(&caller, &callee, 60);
    AWAIT(callee.received == 1);
    playground_pass(0.05);
    world_receive_into(bob, callee.stream, (struct slice){block, START, block->capacity - START});
    callee.hoards = false;
    world_grant(bob, callee.stream, 4 * MIB);
    AWAIT_ENDING(callee.ending, FAILURE_NONE);
    AWAIT_ENDING(caller.ending, FAILURE_NONE);
    cr_assert(callee.received == COUNT && block_is_exclusive(block));
    for (size_t i = 0; i < COUNT - 3; i++) {
        struct payload *placed = payload_of_slice((struct slice){block, START + i * MESSAGE_BYTES, MESSAGE_BYTES});
        cr_assert(is_noise(placed, MESSAGE_BYTES, i + 1), "message %zu", i + 1);
        payload_release(placed);
    }
    for (size_t i = START + (COUNT - 3) * MESSAGE_BYTES; i < block->capacity; i += 997)
        cr_assert_eq(block->data[i], 0);
    block_release(block);
    playground_close();
}

IN_BOTH_WORLDS(contract, messages_arrive_in_the_place_that_the_receiver_names)
{
    receive_into_a_place(backend, NULL);
}

Test(contract_real, messages_arrive_in_their_place_without_encryption)
{
    receive_into_a_place(&REAL_BACKEND, "none");
}

IN_BOTH_WORLDS(contract, a_receiver_without_credit_halts_the_sender)
{
    begin(backend, NULL);
    struct talker caller = {.message_bytes = MIB, .to_send = 64}, callee = {.hoards = true};
    open_talk(&caller, &callee, 60);
    AWAIT(callee.received == 1);
    playground_pass(0.5);
    cr_assert(callee.received == 1 && caller.stalls > 0);
    cr_assert_leq(caller.sent * MIB, 2 * CHANNEL_WINDOW_BYTES + 3 * MIB);
    callee.hoards = false;
    world_grant(bob, callee.stream, MIB);
    AWAIT_ENDING(caller.ending, FAILURE_NONE);
    cr_assert_eq(callee.received, 64);
    playground_close();
}

IN_BOTH_WORLDS(contract, a_stream_ends_at_both_ends_however_it_fails)
{
    begin(backend, NULL);
    for (int way = 0; way < 4; way++) {
        static const enum failure OF_CALLER[] = {FAILURE_CANCELLED, FAILURE_TIMEOUT, FAILURE_REFUSED,
                                                 FAILURE_DISCONNECTED};
        static const enum failure OF_CALLEE[] = {FAILURE_DISCONNECTED, FAILURE_DISCONNECTED, FAILURE_NONE,
                                                 FAILURE_STOPPED};
        struct talker caller = {.message_bytes = 10, .to_send = 2}, callee = {.hoards = true};
        open_talk(&caller, &callee, way == 1 ? 1 : 60);
        AWAIT(callee.received == 1);
        if (way == 0)
            world_cancel(alice, caller.stream);
        else if (way == 2)
            world_refuse(bob, callee.stream, "enough");
        else if (way == 3)
            playground_stop(1);
        AWAIT_ENDING(caller.ending, OF_CALLER[way]);
        AWAIT_ENDING(callee.ending, OF_CALLEE[way]);
        cr_assert_eq(world_send(alice, caller.stream, noise(1, 0)), SEND_CLOSED);
    }
    playground_close();
}

struct counted_job {
    struct job job;
    unsigned runs;
    struct ending ending;
};

static void run_job(struct job *job, struct device_queue *queue)
{
    CONTAINER_OF(job, struct counted_job, job)->runs += queue == NULL;
}

static void on_job_done(struct job *job, enum failure failure)
{
    on_timer(&CONTAINER_OF(job, struct counted_job, job)->ending, failure);
}

IN_BOTH_WORLDS(contract, jobs_run_once_and_then_complete)
{
    begin(backend, NULL);
    struct counted_job jobs[100];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        jobs[i] = (struct counted_job){{run_job, on_job_done, "count", .is_brief = i % 2, .flops = 1e6}};
        world_compute(alice, &jobs[i].job);
        cr_assert_eq(jobs[i].ending.count, 0);
    }
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        AWAIT_ENDING(jobs[i].ending, FAILURE_NONE);
        cr_assert_eq(jobs[i].runs, 1);
    }
    playground_close();
}

static void start_another(void *context, enum failure failure)
{
    cr_assert_eq(failure, FAILURE_STOPPED);
    world_after(alice, NEVER_NS, on_timer, context);
}

IN_BOTH_WORLDS(contract, stopping_completes_everything_once)
{
    begin(backend, NULL);
    struct ending timer = {0}, chained = {0}, dialing;
    struct counted_job job = {{run_job, on_job_done, "count", .flops = 1e12}};
    struct talker caller = {.message_bytes = MIB, .to_send = 20}, callee = {0};
    world_after(alice, NEVER_NS, on_timer, &timer);
    world_after(alice, NEVER_NS, start_another, &chained);
    call("echo", noise(MIB, 0), 60, &dialing);
    open_talk(&caller, &callee, 60);
    world_compute(alice, &job.job);
    playground_stop(0);
    const struct ending *endings[] = {&timer, &chained, &dialing, &job.ending, &caller.ending};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        cr_expect(endings[i]->count == 1 && endings[i]->failure == FAILURE_STOPPED, "operation %zu", i);
    playground_close();
}

IN_BOTH_WORLDS(contract, random_streams_differ_by_peer_and_purpose)
{
    begin(backend, NULL);
    cr_assert_eq(world_random(alice, "a").state, world_random(alice, "a").state);
    cr_assert_neq(world_random(alice, "a").state, world_random(alice, "b").state);
    cr_assert_neq(world_random(alice, "a").state, world_random(bob, "a").state);
    playground_close();
}
