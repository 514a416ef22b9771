#include "net/core/channel.h"

#include "base/text.h"
#include "net/core/operation.h"

#include <assert.h>
#include <stdlib.h>

// How long a reply may lie unread, and a request remain incomplete.
#define INBOUND_IDLE_TIMEOUT_NS (60 * NS_PER_S)
#define DETAIL_MAX_BYTES 512

static const struct world_backend *backend_of(const struct channel *channel)
{
    return channel->operation.peer->backend;
}

static struct thread_context *thread_context_of(const struct channel *channel)
{
    return channel->operation.peer->thread_context;
}

// The names of libp2p's own protocols start with a slash. They lie below the seam, so they are not counted or traced.
static bool is_counted(const struct channel *channel)
{
    return channel->name[0] != '/';
}

static bool is_live(const struct channel *channel)
{
    return channel && !channel->operation.failure;
}

static bool has_undelivered(const struct channel *channel)
{
    return channel->inbox_next < channel->inbox.count;
}

static bool has_room(const struct channel *channel)
{
    size_t window_bytes = CHANNEL_WINDOW_BYTES * bundle_connections(channel->reader.bundle);
    return channel->unsent_bytes < (channel->is_tunnel ? TUNNEL_QUEUE_BYTES : window_bytes);
}

bool channel_wants_more(const struct channel *channel)
{
    return channel->kind == HANDLER_CALL || (channel->credit_bytes > 0 && !has_undelivered(channel));
}

bool channel_awaits_remote(const struct channel *channel)
{
    if (!channel->inbound)
        return true;
    if (channel->kind == HANDLER_CALL)
        return !channel->handler_called || channel->finished;
    return channel->unsent_bytes > 0 || (channel->credit_bytes > 0 && !channel->remote_finished);
}

void channel_progress(struct channel *channel)
{
    // An outgoing call has one deadline, however it progresses.
    if (channel->inbound || channel->kind == HANDLER_STREAM)
        channel->progress_ns = scheduler_now_ns(&thread_context_of(channel)->scheduler);
}

void channel_connected(struct channel *channel)
{
    channel->is_connected = true;
    channel->connected_ns = scheduler_now_ns(&thread_context_of(channel)->scheduler);
}

void channel_fail(struct channel *channel, enum failure failure, const char *detail)
{
    if (channel->operation.failure && failure != FAILURE_STOPPED)
        return;
    channel->operation.failure = failure;
    free(channel->detail);
    channel->detail = detail ? duplicate_text(detail) : NULL;
    operation_wake(&channel->operation);
}

void channel_remote_error(struct channel *channel, struct span text)
{
    char detail[DETAIL_MAX_BYTES];
    text_sanitize(detail, sizeof detail, text);
    channel_fail(channel, FAILURE_REFUSED, detail);
}

static void release_destination(struct channel *channel)
{
    block_release(channel->destination.block);
    channel->destination = (struct slice){0};
}

static bool has_shadow(const struct payload *message)
{
    for (uint32_t i = 0; i < message->slice_count; i++)
        if (!message->slices[i].block->data)
            return true;
    return false;
}

// Moves the message into the destination buffer, if there is one and it fits. Takes over the reference, and returns the
// message to deliver.
static struct payload *move_to_destination(struct channel *channel, struct payload *message)
{
    struct slice *destination = &channel->destination;
    if (!destination->block || message->size == 0)
        return message;
    if (message->size > destination->size || has_shadow(message)) {
        release_destination(channel);
        return message;
    }
    struct slice taken = {destination->block, destination->offset, message->size};
    if (message->slice_count != 1 || message->slices[0].block != taken.block ||
        message->slices[0].offset != taken.offset) {
        payload_read(message, 0, taken.block->data + taken.offset, taken.size);
        payload_release(message);
        message = payload_of_slice(taken);
    }
    destination->offset += taken.size;
    destination->size -= taken.size;
    if (destination->size == 0)
        release_destination(channel);
    return message;
}

void channel_receive(struct channel *channel, struct payload *message)
{
    if (channel->kind == HANDLER_STREAM && !channel->remote_finished) {
        channel->undelivered_bytes += message->size;
        *ARRAY_APPEND(channel->inbox) = move_to_destination(channel, message);
    } else if (!channel->remote_finished) {
        channel->sole_message = message;
        channel->remote_finished = true;
        if (channel->measures_round_trip)
            round_trips_add(&channel->operation.peer->round_trips, &channel->remote,
                            scheduler_now_ns(&thread_context_of(channel)->scheduler) - channel->connected_ns);
    } else {
        payload_release(message);
    }
    channel_progress(channel);
    operation_wake(&channel->operation);
}

void channel_remote_finished(struct channel *channel)
{
    if (channel->kind == HANDLER_CALL && !channel->sole_message)
        channel_fail(channel, FAILURE_DISCONNECTED, "the peer closed the call without an answer");
    channel->remote_finished = true;
    operation_wake(&channel->operation);
}

void channel_sent(struct channel *channel, size_t bytes)
{
    channel->unsent_bytes -= MIN(bytes, channel->unsent_bytes);
    if (bytes > frame_weight(NULL))
        channel_progress(channel);
    if ((channel->wants_writable && has_room(channel)) ||
        (channel->inbound && channel->finished && channel->unsent_bytes == 0))
        operation_wake(&channel->operation);
}

static void close_channel(struct channel *channel)
{
    struct outcome outcome = outcome_of(channel->operation.failure);
    outcome.detail = channel->detail ? channel->detail : outcome.detail;
    if (channel->wire)
        backend_of(channel)->detach(channel, outcome.failure == FAILURE_NONE);
    if (is_counted(channel)) {
        bool is_usual = channel->reader.ends_by_cancel &&
                        (outcome.failure == FAILURE_CANCELLED || outcome.failure == FAILURE_DISCONNECTED);
        if (!channel->inbound)
            thread_context_of(channel)->traffic.failures[is_usual ? FAILURE_NONE : outcome.failure]++;
        operation_report(&channel->operation, (struct activity){.name = channel->name,
                                                                .remote = &channel->remote,
                                                                .link_id = channel->link_id,
                                                                .inbound = channel->inbound});
    }
    operation_end(&channel->operation);
    if (channel->done)
        channel->done(channel->reader.context, outcome, outcome.failure ? NULL : channel->sole_message);
    else if (channel->reader.events)
        channel->reader.events->closed(channel->reader.context, outcome);
    while (has_undelivered(channel))
        payload_release(channel->inbox.items[channel->inbox_next++]);
    payload_release(channel->sole_message);
    release_destination(channel);
    free(channel->inbox.items);
    free(channel->detail);
    free(channel);
}

static void call_handler(struct channel *channel)
{
    const struct handler *handler = peer_find_handler(channel->operation.peer, span_of_text(channel->name));
    channel->handler_called = true;
    if (!handler) {
        channel_fail(channel, FAILURE_UNSUPPORTED, NULL);
        return;
    }
    struct request request = {channel->operation.id, &channel->remote, channel->sole_message};
    handler->run(handler->context, &request);
    payload_release(channel->sole_message);
    channel->sole_message = NULL;
    if (channel->kind == HANDLER_STREAM && !channel->reader.events && !channel->finished)
        channel_fail(channel, FAILURE_CANCELLED, NULL);
}

// Messages that came before the other side failed are still delivered; after a failure on this side, none is.
static bool may_deliver(const struct channel *channel)
{
    enum failure failure = channel->operation.failure;
    return failure != FAILURE_CANCELLED && failure != FAILURE_STOPPED && !(channel->inbound && channel->finished);
}

// A tunnel's inbox may never be empty, so this does not wait for that.
static void drop_delivered(struct channel *channel)
{
    size_t left = channel->inbox.count - channel->inbox_next;
    if (channel->inbox_next < left)
        return;
    for (size_t i = 0; i < left; i++)
        channel->inbox.items[i] = channel->inbox.items[channel->inbox_next + i];
    channel->inbox.count = left;
    channel->inbox_next = 0;
}

static void deliver(struct channel *channel)
{
    const struct stream_events *events = channel->reader.events;
    void *context = channel->reader.context;
    while (has_undelivered(channel) && channel->credit_bytes > 0 && may_deliver(channel)) {
        struct payload *message = channel->inbox.items[channel->inbox_next++];
        channel->credit_bytes -= (int64_t)message->size;
        channel->undelivered_bytes -= message->size;
        if (events->message)
            events->message(context, message);
        payload_release(message);
    }
    drop_delivered(channel);
    if (is_live(channel) && channel->inbound && !channel->finished && channel->remote_finished &&
        !has_undelivered(channel) && !channel->end_delivered) {
        channel->end_delivered = true;
        if (events->ended)
            events->ended(context);
    }
    if (is_live(channel) && channel->wants_writable && has_room(channel)) {
        channel->wants_writable = false;
        if (events->writable)
            events->writable(context);
    }
    if (is_live(channel) && channel->wire && (channel_wants_more(channel) || channel->is_tunnel))
        backend_of(channel)->resume(channel);
}

static bool is_complete(const struct channel *channel)
{
    return channel->inbound ? channel->finished && channel->unsent_bytes == 0
                            : channel->remote_finished && !has_undelivered(channel);
}

static int64_t deadline_of(const struct channel *channel)
{
    return time_after(channel->progress_ns,
                      channel->reader.round_trips ? channel->patience.timeout_ns : channel->reader.idle_timeout_ns);
}

static int64_t next_check_of(const struct channel *channel)
{
    int64_t deadline_ns = deadline_of(channel);
    return channel->reader.round_trips ? MIN(deadline_ns, channel->patience.next_look_ns) : deadline_ns;
}

static void look_at_link(struct channel *channel, int64_t now_ns)
{
    struct link_stats stats = world_link_stats(&channel->operation.peer->world, &channel->remote);
    if (patience_look(&channel->patience, stats, channel->reader.round_trips, channel->operation.started_ns, now_ns))
        channel->progress_ns = now_ns;
}

// Schedules the channel's task for its timeout. Returns false if that has passed already.
static bool await_deadline(struct channel *channel)
{
    struct scheduler *scheduler = &thread_context_of(channel)->scheduler;
    if (!channel_awaits_remote(channel))
        return true;
    int64_t now_ns = scheduler_now_ns(scheduler);
    if (channel->reader.round_trips && next_check_of(channel) <= now_ns)
        look_at_link(channel, now_ns);
    if (deadline_of(channel) <= now_ns && channel->wire && backend_of(channel)->is_moving &&
        backend_of(channel)->is_moving(channel))
        channel_progress(channel);
    if (deadline_of(channel) <= now_ns)
        return false;
    if (!task_is_scheduled(&channel->operation.task))
        scheduler_at(scheduler, &channel->operation.task, next_check_of(channel));
    return true;
}

static void run_channel(struct task *task)
{
    struct channel *channel = CONTAINER_OF(task, struct channel, operation.task);
    if (operation_park(&channel->operation))
        return;
    if (is_live(channel) && channel->inbound && !channel->handler_called &&
        (channel->kind == HANDLER_STREAM || channel->sole_message))
        call_handler(channel);
    if (channel->reader.events)
        deliver(channel);
    if (is_live(channel) && !is_complete(channel) && !await_deadline(channel))
        channel->operation.failure = FAILURE_TIMEOUT;
    if (!is_live(channel) || is_complete(channel))
        close_channel(channel);
}

static struct channel *create(struct peer *peer, const struct peer_id *remote, const char *name, enum handler_kind kind)
{
    struct channel *channel = allocate(sizeof *channel);
    *channel = (struct channel){.remote = *remote, .name = name, .kind = kind};
    operation_begin(&channel->operation, peer, OPERATION_CHANNEL, run_channel);
    channel->progress_ns = channel->operation.started_ns;
    return channel;
}

struct channel *channel_inbound(struct peer *peer, const struct handler *handler, const struct peer_id *from)
{
    struct channel *channel = create(peer, from, handler->name, handler->kind);
    channel->inbound = channel->is_connected = true;
    channel->reader.idle_timeout_ns = INBOUND_IDLE_TIMEOUT_NS;
    operation_wake(&channel->operation);
    return channel;
}

static void start_outbound(struct channel *channel)
{
    if (is_live(channel) && peer_id_equal(&channel->remote, &channel->operation.peer->world.self))
        channel_fail(channel, FAILURE_UNREACHABLE, "a peer cannot call itself");
    if (!is_live(channel))
        return;
    channel->patience = patience_start(channel->reader.idle_timeout_ns, channel->progress_ns);
    scheduler_at(&thread_context_of(channel)->scheduler, &channel->operation.task, next_check_of(channel));
    backend_of(channel)->open(channel);
}

static void transmit(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    size_t size = payload ? payload->size : 0;
    if (size > (channel->kind == HANDLER_CALL ? CALL_MAX_BYTES : STREAM_MESSAGE_MAX_BYTES))
        channel_fail(channel, FAILURE_TOO_LARGE, NULL);
    if (!is_live(channel) || !channel->wire) {
        payload_release(payload);
        return;
    }
    if (payload && is_counted(channel)) {
        thread_context_of(channel)->traffic.messages += bundle_messages(channel->reader.bundle, size);
        thread_context_of(channel)->traffic.bytes_sent += size;
    }
    if (channel->inbound && channel->unsent_bytes == 0 && (size > 0 || channel->kind == HANDLER_CALL)) {
        // The wait for the other side starts now, however long this side took.
        channel_progress(channel);
        operation_wake(&channel->operation);
    }
    channel->unsent_bytes += frame_weight(payload);
    backend_of(channel)->send(channel, kind, payload);
}

struct channel *channel_find(struct world *world, handle id)
{
    struct operation *operation = operation_find(world, id);
    return operation && operation->kind == OPERATION_CHANNEL ? CONTAINER_OF(operation, struct channel, operation)
                                                             : NULL;
}

static struct channel *find_stream(struct world *world, handle id)
{
    struct channel *channel = channel_find(world, id);
    return channel && channel->kind == HANDLER_STREAM ? channel : NULL;
}

// Returns NULL unless the handle names a channel of that kind that can still send.
static struct channel *find_sender(struct world *world, handle id, enum handler_kind kind)
{
    struct channel *channel = channel_find(world, id);
    return is_live(channel) && channel->kind == kind && !channel->finished ? channel : NULL;
}

handle world_call(struct world *world, const struct call *call)
{
    struct channel *channel = create(peer_of(world), call->to, call->name, HANDLER_CALL);
    channel->done = call->done;
    channel->reader = (struct stream_reader){
        .context = call->context, .idle_timeout_ns = call->timeout_ns, .round_trips = call->round_trips};
    channel->fresh_connection = call->fresh_connection;
    channel->measures_round_trip = call->measures_round_trip;
    channel->finished = true;
    start_outbound(channel);
    transmit(channel, FRAME_MESSAGE, call->request);
    return channel->operation.id;
}

static void send_last(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    channel->finished = true;
    transmit(channel, kind, payload);
    operation_wake(&channel->operation);
}

void world_refuse(struct world *world, handle request, const char *reason)
{
    struct channel *channel = find_sender(world, request, HANDLER_CALL);
    channel = channel ? channel : find_sender(world, request, HANDLER_STREAM);
    if (channel && channel->inbound)
        send_last(channel, FRAME_ERROR, payload_copy_of(span_of_text(reason)));
}

void world_reply(struct world *world, handle request, struct payload *reply)
{
    struct channel *channel = find_sender(world, request, HANDLER_CALL);
    if (channel && reply->size <= CALL_MAX_BYTES) {
        send_last(channel, FRAME_MESSAGE, reply);
        return;
    }
    payload_release(reply);
    if (channel)
        world_refuse(world, request, "the reply is larger than the 4 MiB that a unary call carries");
}

static void set_reader(struct channel *channel, const struct stream_reader *reader)
{
    channel->reader = *reader;
    channel->credit_bytes = (int64_t)MIN(reader->credit_bytes, INT64_MAX / 2);
}

handle world_open(struct world *world, const struct peer_id *to, const char *name, const struct stream_reader *reader)
{
    struct channel *channel = create(peer_of(world), to, name, HANDLER_STREAM);
    set_reader(channel, reader);
    start_outbound(channel);
    operation_wake(&channel->operation); // so that the backend grants the initial credit
    return channel->operation.id;
}

void world_accept(struct world *world, handle stream, const struct stream_reader *reader)
{
    struct channel *channel = find_stream(world, stream);
    if (!channel || !channel->inbound || channel->reader.events)
        return;
    struct stream_bundle bundle = channel->reader.bundle;
    set_reader(channel, reader);
    channel->reader.round_trips = 0;
    channel->reader.bundle = bundle;
}

enum send_result world_send(struct world *world, handle stream, struct payload *message)
{
    struct channel *channel = find_sender(world, stream, HANDLER_STREAM);
    if (!channel) {
        payload_release(message);
        return SEND_CLOSED;
    }
    if (!has_room(channel)) {
        channel->wants_writable = true;
        return SEND_FULL;
    }
    transmit(channel, FRAME_MESSAGE, message);
    return is_live(channel) ? SEND_QUEUED : SEND_CLOSED;
}

void world_receive_into(struct world *world, handle stream, struct slice destination)
{
    struct channel *channel = find_stream(world, stream);
    if (!channel || destination.size == 0)
        return;
    assert(!channel->destination.block);
    block_retain(destination.block);
    channel->destination = destination;
    for (size_t i = channel->inbox_next; i < channel->inbox.count; i++)
        channel->inbox.items[i] = move_to_destination(channel, channel->inbox.items[i]);
    if (channel->wire && backend_of(channel)->receive_into)
        backend_of(channel)->receive_into(channel);
}

void world_grant(struct world *world, handle stream, size_t credit_bytes)
{
    struct channel *channel = find_stream(world, stream);
    if (!channel)
        return;
    if (channel->credit_bytes <= 0) {
        channel_progress(channel);
        operation_wake(&channel->operation);
    }
    channel->credit_bytes = MIN(channel->credit_bytes + (int64_t)MIN(credit_bytes, INT64_MAX / 2), INT64_MAX / 2);
}

void world_finish(struct world *world, handle stream)
{
    struct channel *channel = find_sender(world, stream, HANDLER_STREAM);
    if (!channel)
        return;
    channel->finished = true;
    if (channel->inbound)
        operation_wake(&channel->operation);
    else
        transmit(channel, FRAME_END, NULL);
}

bool world_has_stream(struct world *world, const struct peer_id *peer)
{
    LIST_EACH (operation, &peer_of(world)->operations, struct operation, link) {
        if (operation->kind != OPERATION_CHANNEL)
            continue;
        const struct channel *channel = CONTAINER_OF(operation, struct channel, operation);
        if (channel->kind == HANDLER_STREAM && is_live(channel) && is_counted(channel) && channel->is_connected &&
            peer_id_equal(&channel->remote, peer))
            return true;
    }
    return false;
}
