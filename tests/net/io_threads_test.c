// Tests connections on several I/O threads. The sender and the receiver each have a loop, and the test steps both.
#include "base/machine.h"
#include "net/real/libp2p/connection.h"
#include "tests/support/testbed.h"

#include <event2/event.h>
#include <unistd.h>

#define MESSAGE_BYTES (MIB + 3)
#define STREAMS_MAX 8
#define TIMEOUT_NS (60 * NS_PER_S)

static struct end {
    struct loop *loop;
    struct real_peer *peer;
} sender, receiver;

// One stream. Its bytes are those of `pattern`, from an offset that depends on the message's number.
static struct flow {
    handle sending, receiving;
    size_t to_send, sent, received;
    struct block *borrowed, *destination;
    unsigned closed_ends;
    enum failure failure; // as the receiver saw it
    char detail[128];
} flows[STREAMS_MAX];
static size_t accepted;
static struct block *pattern;

static struct world *world_of(const struct end *end)
{
    return &end->peer->core.world;
}

static void turn(const struct end *end)
{
    event_base_loop(end->loop->events, EVLOOP_ONCE | EVLOOP_NONBLOCK);
    loop_exit(end->loop);
    loop_run(end->loop);
}

#define TURN_UNTIL(condition)                                                                                          \
    for (int64_t deadline_ns = machine_monotonic_ns() + TIMEOUT_NS; !(condition); turn(&sender), turn(&receiver))      \
        if (machine_monotonic_ns() > deadline_ns)                                                                      \
    cr_assert_fail("still not %s", #condition)

static int64_t slowed_since_ns;

static int64_t read_slow_clock_ns(void)
{
    return slowed_since_ns + (machine_monotonic_ns() - slowed_since_ns) / 20;
}

// A half counts as busy by its bytes per second. With a slowed clock, a slow machine reaches that rate too.
static void slow_the_clock(bool is_slow)
{
    slowed_since_ns = machine_monotonic_ns();
    sender.loop->thread_context.scheduler.read_clock_ns = receiver.loop->thread_context.scheduler.read_clock_ns =
        is_slow ? read_slow_clock_ns : machine_monotonic_ns;
}

static struct slice message_at(struct block *block, size_t number)
{
    return (struct slice){block, number % 1000, MESSAGE_BYTES};
}

static void send_more(void *context)
{
    struct flow *flow = context;
    for (; flow->sent < flow->to_send; flow->sent++) {
        struct payload *message = payload_of_slice(message_at(flow->borrowed, flow->sent));
        enum send_result result = world_send(world_of(&sender), flow->sending, message);
        if (result == SEND_FULL)
            payload_release(message);
        if (result != SEND_QUEUED)
            return;
    }
    world_finish(world_of(&sender), flow->sending);
}

static void on_sender_closed(void *context, struct outcome outcome)
{
    (void)outcome;
    struct flow *flow = context;
    cr_assert(block_is_exclusive(flow->borrowed), "borrowed memory is in use after its stream has closed");
    block_release(flow->borrowed);
    flow->closed_ends++;
}

static void on_message(void *context, struct payload *message)
{
    struct flow *flow = context;
    struct slice expected = message_at(pattern, flow->received++);
    struct arena arena = {0};
    cr_assert(span_equal(payload_flatten(message, &arena), slice_span(&expected)), "message %zu", flow->received);
    arena_free(&arena);
    world_grant(world_of(&receiver), flow->receiving, message->size);
}

static void on_ended(void *context)
{
    world_finish(world_of(&receiver), ((struct flow *)context)->receiving);
}

static void on_receiver_closed(void *context, struct outcome outcome)
{
    struct flow *flow = context;
    // If another thread still writes here, that shows as a race, or as a fault once the block has been unmapped.
    if (flow->destination)
        memset(flow->destination->data, 0, flow->destination->capacity);
    block_release(flow->destination);
    flow->failure = outcome.failure;
    snprintf(flow->detail, sizeof flow->detail, "%s", outcome.detail);
    flow->closed_ends++;
}

static void accept_flow(void *context, const struct request *request)
{
    (void)context;
    static const struct stream_events EVENTS = {on_message, on_ended, NULL, on_receiver_closed};
    struct flow *flow = &flows[accepted++];
    flow->receiving = request->id;
    world_accept(world_of(&receiver), request->id, &(struct stream_reader){&EVENTS, flow, 1, TIMEOUT_NS});
    if (flow->destination)
        world_receive_into(world_of(&receiver), request->id,
                           (struct slice){flow->destination, 0, flow->destination->capacity});
}

static struct flow *start_flow(size_t messages, unsigned connection, bool has_destination)
{
    static const struct stream_events EVENTS = {.writable = send_more, .closed = on_sender_closed};
    struct flow *flow = &flows[accepted];
    *flow = (struct flow){.to_send = messages,
                          .borrowed = block_borrow(pattern->data),
                          .destination = has_destination ? block_try_map(messages * MESSAGE_BYTES) : NULL};
    flow->sending = world_open(world_of(&sender), &receiver.peer->identity.id, "flow",
                               &(struct stream_reader){&EVENTS, flow, 1, TIMEOUT_NS, connection});
    send_more(flow);
    TURN_UNTIL(flow->receiving);
    return flow;
}

static void open_end(struct end *end, unsigned io_threads, bool is_encrypted)
{
    struct error error;
    struct buffer listen = {0};
    address_list_add(&listen, &(struct multiaddr){HOST_IP4, 0, {127, 0, 0, 1}}, 1);
    cr_assert(end->loop = loop_create(NULL, io_threads, &error), "%s", error.message);
    end->peer = real_peer_create(
        end->loop, &(struct real_peer_options){buffer_span(&listen), .allow_plaintext = !is_encrypted}, &error);
    cr_assert(end->peer, "%s", error.message);
    buffer_free(&listen);
}

static void begin(unsigned io_threads, bool is_encrypted)
{
    pattern = block_allocate(MESSAGE_BYTES + 1000);
    random_bytes(&(struct random){1}, pattern->data, MESSAGE_BYTES + 1000);
    open_end(&sender, io_threads, is_encrypted);
    open_end(&receiver, io_threads, is_encrypted);
    real_peer_introduce(sender.peer, &receiver.peer->identity.id, buffer_span(&receiver.peer->addresses));
    world_serve(world_of(&receiver), "flow", HANDLER_STREAM, accept_flow, NULL);
    accepted = 0;
}

static void on_stopped(void *context)
{
    ((struct end *)context)->peer = NULL;
}

static void finish(void)
{
    if (sender.peer)
        real_peer_stop(sender.peer, on_stopped, &sender);
    real_peer_stop(receiver.peer, on_stopped, &receiver);
    TURN_UNTIL(!sender.peer && !receiver.peer);
    loop_destroy(sender.loop);
    loop_destroy(receiver.loop);
    block_release(pattern);
    expect_no_leaks();
}

static void end_flow(struct flow *flow)
{
    flow->to_send = flow->sent;
    send_more(flow);
    TURN_UNTIL(flow->closed_ends == 2);
    cr_assert(flow->failure == FAILURE_NONE && flow->received == flow->sent, "%s", flow->detail);
}

static struct connection *last_connection(const struct end *end)
{
    return CONTAINER_OF(end->peer->connections.previous, struct connection, in_peer);
}

static unsigned threads_with_halves(const struct end *end)
{
    unsigned count = 0;
    for (unsigned i = 0; i < end->loop->io.thread_count; i++)
        count += end->loop->io.threads[i].busy_halves > 0;
    return count;
}

Test(io_threads_real, busy_connections_spread_over_all_threads_and_come_back_when_quiet)
{
    for (int is_encrypted = 0; is_encrypted < 2; is_encrypted++) {
        begin(4, is_encrypted);
        slow_the_clock(true);
        for (unsigned i = 0; i < 4; i++)
            start_flow(SIZE_MAX, i, false);
        TURN_UNTIL(threads_with_halves(&sender) == 4);
        TURN_UNTIL(threads_with_halves(&receiver) == 4);
        slow_the_clock(false);
        for (unsigned i = 0; i < 3; i++)
            world_cancel(world_of(&sender), flows[i].sending);
        end_flow(&flows[3]);
        TURN_UNTIL(threads_with_halves(&sender) + threads_with_halves(&receiver) == 0);
        LIST_EACH (connection, &receiver.peer->connections, struct connection, in_peer)
            TURN_UNTIL(socket_half_is_on_loop(&connection->reader.half));
        finish();
    }
}

static void echo(void *context, const struct request *request)
{
    world_reply(context, request->id, payload_retain(request->message));
}

static int64_t call_pause_ns;
static reply_fn call_again;

static void call_echo(void *context, enum failure failure)
{
    if (!failure)
        world_call(context, &(struct call){&receiver.peer->identity.id, "echo", payload_copy_of(span_of_text("ping")),
                                           TIMEOUT_NS, .done = call_again, .context = context});
}

// Each reply sets off the next call, until its caller stops.
static void call_again(void *context, struct outcome outcome, struct payload *reply)
{
    (void)reply;
    cr_assert(!outcome.failure || outcome.failure == FAILURE_STOPPED, "%s", outcome.detail);
    accepted++;
    if (!outcome.failure)
        world_after(context, call_pause_ns, call_echo, context);
}

Test(io_threads_real, small_messages_leave_the_loop_s_thread_only_with_many_connections)
{
    static struct end callers[12];
    begin(4, true);
    world_serve(world_of(&receiver), "echo", HANDLER_CALL, echo, world_of(&receiver));
    for (size_t count = 0; count < COUNT_OF(callers); count++) {
        struct error error;
        callers[count].peer = real_peer_create(sender.loop, &(struct real_peer_options){0}, &error);
        real_peer_introduce(callers[count].peer, &receiver.peer->identity.id, buffer_span(&receiver.peer->addresses));
        // Without a pause, one caller on a fast machine moves enough bytes to count as busy.
        call_pause_ns = count == 0 ? NS_PER_MS : 0;
        call_again(world_of(&callers[count]), outcome_of(FAILURE_NONE), NULL);
        int64_t alone_until_ns = machine_monotonic_ns() + 300 * NS_PER_MS;
        TURN_UNTIL(count > 0 || (accepted > 100 && machine_monotonic_ns() > alone_until_ns));
        cr_assert(count > 0 || receiver.loop->io.thread_count == 1, "one caller has made other threads start");
    }
    slow_the_clock(true);
    TURN_UNTIL(threads_with_halves(&receiver) == 4);
    for (size_t i = 0; i < COUNT_OF(callers); i++)
        real_peer_stop(callers[i].peer, on_stopped, &callers[i]);
    for (size_t i = 0; i < COUNT_OF(callers); i++)
        TURN_UNTIL(!callers[i].peer);
    finish();
}

Test(io_threads_real, one_thread_starts_no_other)
{
    begin(1, true);
    struct flow *flow = start_flow(8, 0, true);
    TURN_UNTIL(flow->closed_ends == 2);
    cr_assert(flow->received == 8 && sender.loop->io.thread_count == 1 && receiver.loop->io.thread_count == 1);
    finish();
}

static bool has_had_help(const struct end *end)
{
    const struct connection *connection = last_connection(end);
    return connection->reader.queue.helped_batches + connection->writer.queue.helped_batches > 0;
}

Test(io_threads_real, spare_threads_seal_and_open_the_records_of_one_connection)
{
    begin(3, true);
    struct flow *flow = start_flow(SIZE_MAX, 0, false);
    TURN_UNTIL(has_had_help(&sender) && has_had_help(&receiver) && flow->received > 20);
    cr_expect_eq(last_connection(&sender)->writer.queue.cipher.kind,
                 cipher_choose(cipher_speeds_here(), cipher_speeds_here()));
    end_flow(flow);
    finish();
}

// on_message would notice any byte that was wrong or out of order.
Test(io_threads_real, a_forged_record_ends_the_connection_whichever_thread_opens_it)
{
    begin(3, true);
    struct flow *flow = start_flow(SIZE_MAX, 0, false);
    TURN_UNTIL(has_had_help(&receiver));
    struct socket_writer *writer = &last_connection(&sender)->writer;
    io_balance_release(&writer->load);
    socket_half_quiesce(&writer->half);
    writer->queue.cipher.counter++;
    TURN_UNTIL(flow->closed_ends == 2);
    cr_expect_str_eq(flow->detail, "a record failed its integrity check");
    finish();
}

// The streams end while other threads are reading into destinations and sending borrowed memory.
Test(io_threads_real, streams_that_end_in_mid_flight_let_go_of_their_memory)
{
    struct random random = {5};
    for (int is_encrypted = 0; is_encrypted < 2; is_encrypted++) {
        begin(4, is_encrypted);
        for (int round = 0; round < 6; round++) {
            accepted = 0;
            for (unsigned i = 0; i < 3; i++)
                start_flow(12, i % 2, true);
            size_t moment = 1 + random_below(&random, 3);
            TURN_UNTIL(flows[2].received >= moment);
            for (struct flow *flow = flows; flow < flows + 3; flow++) {
                if (round % 3 == 0)
                    world_cancel(world_of(&sender), flow->sending);
                else if (round % 3 == 1)
                    world_cancel(world_of(&receiver), flow->receiving);
            }
            if (round % 3 == 2)
                LIST_EACH (connection, &(round % 2 ? sender : receiver).peer->connections, struct connection, in_peer)
                    connection_close(connection);
            TURN_UNTIL(flows[0].closed_ends + flows[1].closed_ends + flows[2].closed_ends == 6);
        }
        finish();
    }
}

// The receiver's loop stands still, so the socket fills and the writer is left holding the stream's bytes.
Test(io_threads_real, a_stream_that_is_cancelled_behind_a_full_socket_lets_go_of_borrowed_memory)
{
    begin(1, false);
    struct flow *flow = start_flow(SIZE_MAX, 0, false);
    setsockopt(last_connection(&receiver)->reader.half.descriptor, SOL_SOCKET, SO_RCVBUF, &(int){64 * KIB},
               sizeof(int));
    TURN_UNTIL(flow->received > 0 && socket_half_is_watched(&last_connection(&sender)->writer.half));
    world_cancel(world_of(&sender), flow->sending);
    turn(&sender);
    cr_assert_eq(flow->closed_ends, 1);
    TURN_UNTIL(flow->closed_ends == 2);
    finish();
}

static void stop_sender(void *context, struct outcome outcome)
{
    (void)context;
    cr_assert_eq(outcome.failure, FAILURE_NONE, "%s", outcome.detail);
    real_peer_stop(sender.peer, on_stopped, &sender);
}

// Imitates a helper thread that is slow to wake up.
static void hold_up(struct task *task)
{
    (void)task;
    usleep(100000);
}

static void answer_and_leave(void *context, const struct request *request)
{
    static const struct stream_events EVENTS = {.closed = stop_sender};
    static struct task delays[2] = {{.run = hold_up}, {.run = hold_up}};
    io_pool_start(&sender.loop->io);
    for (size_t i = 0; i < COUNT_OF(delays); i++)
        mailbox_post(&sender.loop->io.threads[1 + i].mailbox, &delays[i]);
    last_connection(&sender)->writer.burst_bytes = GIB;
    world_accept(context, request->id, &(struct stream_reader){&EVENTS, NULL, 1, TIMEOUT_NS});
    world_send(context, request->id, payload_of_slice((struct slice){pattern, 0, 70000}));
    world_finish(context, request->id);
}

static void count_bytes(void *context, struct payload *message)
{
    ((struct flow *)context)->received += message->size;
}

Test(io_threads_real, a_peer_that_stops_right_after_its_answer_still_sends_what_spare_threads_were_sealing)
{
    static const struct stream_events EVENTS = {.message = count_bytes, .closed = on_receiver_closed};
    begin(3, true);
    end_flow(start_flow(0, 0, false));
    struct flow *answer = &flows[1];
    world_serve(world_of(&sender), "answer", HANDLER_STREAM, answer_and_leave, world_of(&sender));
    world_open(world_of(&receiver), &sender.peer->identity.id, "answer",
               &(struct stream_reader){&EVENTS, answer, MIB, TIMEOUT_NS});
    TURN_UNTIL(answer->closed_ends);
    cr_expect(answer->received == 70000 && answer->failure == FAILURE_NONE, "%s", answer->detail);
    finish();
}

static void on_timer(void *context, enum failure failure)
{
    (void)failure;
    loop_exit(context);
}

// A busy machine makes some timers late, but a coarse clock would make all of them late.
Test(io_threads_real, a_timer_can_be_shorter_than_a_millisecond)
{
    begin(1, true);
    int punctual = 0;
    for (int i = 0; i < 2000 && punctual < 200; i++) {
        int64_t started_ns = machine_monotonic_ns();
        world_after(world_of(&sender), 200 * NS_PER_US, on_timer, sender.loop);
        loop_run(sender.loop);
        int64_t elapsed_ns = machine_monotonic_ns() - started_ns;
        cr_assert_geq(elapsed_ns, 200 * NS_PER_US);
        punctual += elapsed_ns < NS_PER_MS;
    }
    cr_expect_eq(punctual, 200);
    finish();
}
