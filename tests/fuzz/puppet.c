#include "tests/fuzz/puppet.h"

#include "compute/device.h"

// Moves end with a mark and have no length, so that a mutation that grows one leaves the next ones whole.
#define MARK "\xfe\xed\xfa\xce"
#define MARK_BYTES (sizeof MARK - 1)
#define WAIT_UNIT_NS (20 * NS_PER_MS)
#define MOVES_MAX 400
#define EPOCH_S 1735689600.0

// A move is one of these, a channel's number, and bytes.
enum move {
    MOVE_MESSAGE = FRAME_MESSAGE,
    MOVE_END = FRAME_END,
    MOVE_ERROR = FRAME_ERROR,
    MOVE_OPEN, // the bytes are the handler's name
    MOVE_CLOSE,
    MOVE_BREAK,
    MOVE_WAIT, // the number counts WAIT_UNIT_NS
    MOVES
};

static struct puppet *puppet_of(struct peer *peer)
{
    return CONTAINER_OF(peer, struct puppet, peer);
}

static void write_move(struct buffer *script, enum move move, size_t number, struct span bytes)
{
    buffer_append(script, span_of((uint8_t[]){(uint8_t)move, (uint8_t)number}, 2));
    buffer_append(script, bytes);
    buffer_append(script, span_of(MARK, MARK_BYTES));
}

static void make_move(struct channel *channel, enum move move, struct span bytes)
{
    struct puppet *puppet = puppet_of(channel->operation.peer);
    write_move(&puppet->moves, move, (size_t)((struct channel **)channel->wire - puppet->channels), bytes);
}

static void open_channel(struct channel *channel)
{
    struct puppet *puppet = puppet_of(channel->operation.peer);
    struct channel **place = &puppet->channels[puppet->next_number];
    puppet->next_number += 2;
    if (*place) {
        channel_fail(channel, FAILURE_UNREACHABLE, NULL);
        return;
    }
    *place = channel;
    channel->wire = place;
    make_move(channel, MOVE_OPEN, span_of_text(channel->name));
}

static void send_frame(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    struct arena arena = {0};
    make_move(channel, (enum move)kind, payload ? payload_flatten(payload, &arena) : (struct span){0});
    channel_sent(channel, frame_weight(payload));
    arena_free(&arena);
    payload_release(payload);
}

static void resume(struct channel *channel)
{
    (void)channel;
}

static void detach(struct channel *channel, bool graceful)
{
    if (channel->inbound || !graceful)
        make_move(channel, graceful ? MOVE_CLOSE : MOVE_BREAK, (struct span){0});
    *(struct channel **)channel->wire = NULL;
}

static void submit(struct job_operation *job)
{
    job->job->run(job->job, job->job->on_device ? puppet_of(job->operation.peer)->queue : NULL);
    job_finished(job);
}

static bool withdraw(struct job_operation *job)
{
    (void)job;
    return false;
}

static double unix_time_s(struct peer *peer)
{
    return EPOCH_S + to_seconds(peer->thread_context->scheduler.now_ns);
}

static struct span address_hint(struct peer *peer, const struct peer_id *other)
{
    (void)peer;
    return span_of(other->bytes, 4);
}

static void learn_address(struct peer *peer, const struct peer_id *other, struct span hint)
{
    (void)peer;
    REQUIRE(other->size > 0 && hint.size <= STREAM_MESSAGE_MAX_BYTES);
}

static const struct world_backend WORLD_BACKEND = {
    .open = open_channel,
    .send = send_frame,
    .resume = resume,
    .detach = detach,
    .submit = submit,
    .withdraw = withdraw,
    .unix_time_s = unix_time_s,
    .address_hint = address_hint,
    .learn_address = learn_address,
};

void puppet_start(struct puppet *puppet, uint8_t role)
{
    *puppet = (struct puppet){.role = role, .next_number = role, .device = reference_device_open()};
    puppet->queue = device_queue_open(puppet->device);
    thread_context_init(&puppet->thread_context, NULL);
    peer_init(&puppet->peer, &puppet->thread_context, &WORLD_BACKEND, role);
    puppet->peer.world.self = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){role});
    puppet->peer.world.device_queues = 1;
    puppet->partner = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){!role});
}

static void pass_time(struct puppet *puppet, int64_t duration_ns)
{
    int64_t until_ns = puppet->thread_context.scheduler.now_ns + duration_ns;
    while (scheduler_step(&puppet->thread_context.scheduler, until_ns))
        continue;
    puppet->thread_context.scheduler.now_ns = until_ns;
}

static void accept_channel(struct puppet *puppet, uint8_t number, struct span name)
{
    const struct handler *handler = peer_find_handler(&puppet->peer, name);
    if (!handler) {
        write_move(&puppet->moves, MOVE_BREAK, number, (struct span){0});
        return;
    }
    puppet->channels[number] = channel_inbound(&puppet->peer, handler, &puppet->partner);
    puppet->channels[number]->wire = &puppet->channels[number];
}

// It reports only what a real transport could.
static void suffer(struct channel *channel, enum move move, struct span bytes)
{
    bool from_callee = !channel->inbound;
    if (move == MOVE_BREAK)
        channel_fail(channel, FAILURE_DISCONNECTED, NULL);
    else if (channel->remote_finished)
        return;
    else if (move == MOVE_MESSAGE)
        channel_receive(channel, fuzz_payload(bytes, 61));
    else if (move == MOVE_ERROR && from_callee)
        channel_remote_error(channel, bytes);
    else if (from_callee ? move == MOVE_CLOSE : move == MOVE_END && channel->kind == HANDLER_STREAM)
        channel_remote_finished(channel);
}

void puppet_play(struct puppet *puppet, struct span script)
{
    pass_time(puppet, 0);
    for (int moves = 0; script.size > 0 && moves < MOVES_MAX; moves++) {
        const uint8_t *mark = memmem(script.data, script.size, MARK, MARK_BYTES);
        struct span bytes = fuzz_take_piece(&script, mark ? (size_t)(mark - script.data) : script.size);
        fuzz_take_piece(&script, MARK_BYTES);
        enum move move = fuzz_take_byte(&bytes) % MOVES;
        uint8_t number = fuzz_take_byte(&bytes);
        if (move == MOVE_OPEN && !puppet->channels[number])
            accept_channel(puppet, number, bytes);
        else if (move != MOVE_WAIT && puppet->channels[number])
            suffer(puppet->channels[number], move, bytes);
        pass_time(puppet, move == MOVE_WAIT ? number * WAIT_UNIT_NS : 0);
    }
}

void puppets_converse(struct puppet *const puppets[2], double duration_s, struct buffer scripts[2])
{
    struct scheduler *schedulers[] = {&puppets[0]->thread_context.scheduler, &puppets[1]->thread_context.scheduler};
    while (schedulers[0]->now_ns < to_ns(duration_s)) {
        int64_t quiet_ns =
            MIN(scheduler_next_ns(schedulers[0]), scheduler_next_ns(schedulers[1])) - schedulers[0]->now_ns;
        struct buffer heard[2] = {puppets[1]->moves, puppets[0]->moves};
        bool is_quiet = heard[0].size == 0 && heard[1].size == 0;
        puppets[0]->moves = puppets[1]->moves = (struct buffer){0};
        for (int role = 0; role < 2; role++) {
            if (is_quiet)
                write_move(&heard[role], MOVE_WAIT, MIN(divide_up((size_t)quiet_ns, WAIT_UNIT_NS), UINT8_MAX),
                           (struct span){0});
            puppet_play(puppets[role], buffer_span(&heard[role]));
            buffer_append(&scripts[role], buffer_span(&heard[role]));
            buffer_free(&heard[role]);
        }
    }
}

static void on_stopped(void *context)
{
    *(bool *)context = true;
}

void puppet_stop(struct puppet *puppet)
{
    bool stopped = false;
    peer_stop(&puppet->peer, on_stopped, &stopped);
    pass_time(puppet, 0);
    REQUIRE(stopped);
}

void puppet_free(struct puppet *puppet)
{
    buffer_free(&puppet->moves);
    device_queue_close(puppet->queue);
    device_close(puppet->device);
    thread_context_free(&puppet->thread_context);
}
