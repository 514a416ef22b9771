#include "tests/fuzz/scripted_peer.h"

#include "compute/device.h"

// Actions end with a delimiter and have no length, so that a mutation that grows one leaves the next ones whole.
#define DELIMITER "\xfe\xed\xfa\xce"
#define DELIMITER_BYTES (sizeof DELIMITER - 1)
#define WAIT_UNIT_NS (20 * NS_PER_MS)
#define ACTIONS_MAX 400
#define EPOCH_S 1735689600.0

// An action is one of these bytes, a channel's number, and any further bytes.
enum action {
    ACTION_MESSAGE = FRAME_MESSAGE,
    ACTION_END = FRAME_END,
    ACTION_ERROR = FRAME_ERROR,
    ACTION_OPEN, // the bytes are the handler's name
    ACTION_CLOSE,
    ACTION_BREAK, // with further bytes, because there is no such handler
    ACTION_WAIT,  // the number counts WAIT_UNIT_NS
    ACTIONS
};

static struct scripted_peer *scripted_peer_of(struct peer *peer)
{
    return CONTAINER_OF(peer, struct scripted_peer, peer);
}

static void write_action(struct buffer *script, enum action action, size_t number, struct span bytes)
{
    buffer_append(script, span_of((uint8_t[]){(uint8_t)action, (uint8_t)number}, 2));
    buffer_append(script, bytes);
    buffer_append(script, span_of(DELIMITER, DELIMITER_BYTES));
}

static void record_action(struct channel *channel, enum action action, struct span bytes)
{
    struct scripted_peer *scripted = scripted_peer_of(channel->operation.peer);
    write_action(&scripted->actions, action, (size_t)((struct channel **)channel->wire - scripted->channels), bytes);
}

static void open_channel(struct channel *channel)
{
    struct scripted_peer *scripted = scripted_peer_of(channel->operation.peer);
    struct channel **slot = &scripted->channels[scripted->next_number];
    scripted->next_number += 2;
    if (*slot) {
        channel_fail(channel, FAILURE_UNREACHABLE, NULL);
        return;
    }
    *slot = channel;
    channel->wire = slot;
    record_action(channel, ACTION_OPEN, span_of_text(channel->name));
}

static void send_frame(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    struct arena arena = {0};
    record_action(channel, (enum action)kind, payload ? payload_flatten(payload, &arena) : (struct span){0});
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
        record_action(channel, graceful ? ACTION_CLOSE : ACTION_BREAK, (struct span){0});
    *(struct channel **)channel->wire = NULL;
}

static void submit(struct job_operation *job)
{
    job->job->run(job->job, job->job->on_device ? scripted_peer_of(job->operation.peer)->queue : NULL);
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

static struct link_stats link_stats(struct peer *peer, const struct peer_id *other)
{
    (void)peer;
    (void)other;
    return (struct link_stats){0};
}

static enum path path(struct peer *peer, const struct peer_id *other)
{
    (void)other;
    return scripted_peer_of(peer)->path;
}

static size_t peers_serving(struct peer *peer, const char *name, struct peer_id *peers, size_t limit)
{
    (void)name;
    REQUIRE(limit > 0);
    peers[0] = scripted_peer_of(peer)->remote_id;
    return 1;
}

static struct span own_addresses(struct peer *peer)
{
    (void)peer;
    return span_of_text("\4here");
}

static struct span addresses_as_seen(struct peer *peer, const struct peer_id *other, struct span addresses)
{
    return path(peer, other) == PATH_DIRECT ? addresses : (struct span){0};
}

static void announce(struct peer *peer, struct span confirmed, const struct peer_id *relays, size_t relay_count)
{
    (void)confirmed;
    REQUIRE(relay_count == 0 || (relay_count == 1 && peer_id_equal(relays, &scripted_peer_of(peer)->remote_id)));
}

static void punch(struct peer *peer, const struct peer_id *other, struct span addresses, bool begins_handshake)
{
    (void)addresses;
    (void)begins_handshake;
    REQUIRE(peer_id_equal(other, &scripted_peer_of(peer)->remote_id));
}

static const struct path_backend PATHS = {path,         peers_serving, own_addresses, addresses_as_seen,
                                          address_hint, announce,      punch};

static const struct world_backend WORLD_BACKEND = {
    .paths = &PATHS,
    .link_stats = link_stats,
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

void scripted_peer_start(struct scripted_peer *scripted, uint8_t role)
{
    *scripted = (struct scripted_peer){
        .role = role, .path = PATH_DIRECT, .next_number = role, .device = reference_device_open()};
    scripted->queue = device_queue_open(scripted->device);
    thread_context_init(&scripted->thread_context, NULL);
    peer_init(&scripted->peer, &scripted->thread_context, &WORLD_BACKEND, role);
    scripted->peer.world.self = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){role});
    scripted->peer.world.device_queues = 1;
    scripted->remote_id = peer_id_from_ed25519((uint8_t[ED25519_KEY_BYTES]){!role});
}

static void pass_time(struct scripted_peer *scripted, int64_t duration_ns)
{
    int64_t until_ns = scripted->thread_context.scheduler.now_ns + duration_ns;
    while (scheduler_step(&scripted->thread_context.scheduler, until_ns))
        continue;
    scripted->thread_context.scheduler.now_ns = until_ns;
}

static void accept_channel(struct scripted_peer *scripted, uint8_t number, struct span name)
{
    const struct handler *handler = peer_find_handler(&scripted->peer, name);
    if (!handler) {
        write_action(&scripted->actions, ACTION_BREAK, number, name);
        return;
    }
    scripted->channels[number] = channel_inbound(&scripted->peer, handler, &scripted->remote_id);
    scripted->channels[number]->wire = &scripted->channels[number];
}

// Passes on only what a real backend could report.
static void apply_action(struct channel *channel, enum action action, struct span bytes)
{
    bool from_callee = !channel->inbound;
    if (action == ACTION_BREAK)
        channel_fail(channel, bytes.size && from_callee ? FAILURE_UNSUPPORTED : FAILURE_DISCONNECTED, NULL);
    else if (channel->remote_finished)
        return;
    else if (action == ACTION_MESSAGE)
        channel_receive(channel, fuzz_payload(bytes, 61));
    else if (action == ACTION_ERROR && from_callee)
        channel_remote_error(channel, bytes);
    else if (from_callee ? action == ACTION_CLOSE : action == ACTION_END && channel->kind == HANDLER_STREAM)
        channel_remote_finished(channel);
}

void scripted_peer_run(struct scripted_peer *scripted, struct span script)
{
    pass_time(scripted, 0);
    for (int actions = 0; script.size > 0 && actions < ACTIONS_MAX; actions++) {
        const uint8_t *delimiter = memmem(script.data, script.size, DELIMITER, DELIMITER_BYTES);
        struct span bytes = fuzz_take_piece(&script, delimiter ? (size_t)(delimiter - script.data) : script.size);
        fuzz_take_piece(&script, DELIMITER_BYTES);
        enum action action = fuzz_take_byte(&bytes) % ACTIONS;
        uint8_t number = fuzz_take_byte(&bytes);
        if (action == ACTION_OPEN && !scripted->channels[number])
            accept_channel(scripted, number, bytes);
        else if (action != ACTION_WAIT && scripted->channels[number])
            apply_action(scripted->channels[number], action, bytes);
        pass_time(scripted, action == ACTION_WAIT ? number * WAIT_UNIT_NS : 0);
    }
}

void scripted_peers_record(struct scripted_peer *const peers[2], double duration_s, struct buffer scripts[2])
{
    struct scheduler *schedulers[] = {&peers[0]->thread_context.scheduler, &peers[1]->thread_context.scheduler};
    while (schedulers[0]->now_ns < to_ns(duration_s)) {
        int64_t quiet_ns =
            MIN(scheduler_next_ns(schedulers[0]), scheduler_next_ns(schedulers[1])) - schedulers[0]->now_ns;
        struct buffer received[2] = {peers[1]->actions, peers[0]->actions};
        bool is_quiet = received[0].size == 0 && received[1].size == 0;
        peers[0]->actions = peers[1]->actions = (struct buffer){0};
        for (int role = 0; role < 2; role++) {
            if (is_quiet)
                write_action(&received[role], ACTION_WAIT, MIN(divide_up((size_t)quiet_ns, WAIT_UNIT_NS), UINT8_MAX),
                             (struct span){0});
            scripted_peer_run(peers[role], buffer_span(&received[role]));
            buffer_append(&scripts[role], buffer_span(&received[role]));
            buffer_free(&received[role]);
        }
    }
}

static void on_stopped(void *context)
{
    *(bool *)context = true;
}

void scripted_peer_stop(struct scripted_peer *scripted)
{
    bool stopped = false;
    peer_stop(&scripted->peer, on_stopped, &stopped);
    pass_time(scripted, 0);
    REQUIRE(stopped);
}

void scripted_peer_free(struct scripted_peer *scripted)
{
    buffer_free(&scripted->actions);
    device_queue_close(scripted->queue);
    device_close(scripted->device);
    thread_context_free(&scripted->thread_context);
}
