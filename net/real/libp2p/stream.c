#include "net/real/libp2p/stream.h"

#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/dialer.h"
#include "net/real/nat/relayed.h"

#include <assert.h>
#include <stdlib.h>

#define RETRIES_MAX 3
// A tunnel's window doubles while half of it is used up within this many round trips, or within the time after that.
#define GROWTH_ROUND_TRIPS 2
#define GROWTH_MIN_NS (20 * NS_PER_MS)

static struct stream *stream_of(struct yamux_stream *yamux)
{
    return CONTAINER_OF(yamux, struct stream, yamux);
}

static struct real_peer *owner_of(const struct channel *channel)
{
    return real_peer_of(channel->operation.peer);
}

// libp2p's own protocols are delimited messages that end with FIN.
static bool is_libp2p(const struct channel *channel)
{
    return channel->name[0] == '/';
}

bool stream_holds_answers(const struct stream *stream)
{
    return stream->channel->inbound && (stream->channel->kind == HANDLER_CALL || is_libp2p(stream->channel));
}

struct connection *stream_connection(struct real_peer *peer, handle id)
{
    const struct channel *channel = channel_find(&peer->core.world, id);
    const struct stream *stream = channel ? channel->wire : NULL;
    return stream ? stream->yamux.connection : NULL;
}

// Locks the stream's connection and returns it. Returns NULL if the stream has none yet.
static struct connection *lock(const struct stream *stream)
{
    struct connection *connection = stream->yamux.connection;
    if (connection)
        pthread_mutex_lock(&connection->lock);
    return connection;
}

static void unlock(struct connection *connection)
{
    if (connection)
        connection_unlock(connection);
}

// Frees the stream. `connection` is the one that it has or has just lost, or NULL.
static void release(struct stream *stream, struct connection *connection, bool graceful)
{
    if (stream->channel) {
        stream->channel->wire = NULL;
        if (stream->yamux.connection)
            connection_drop_user(stream->yamux.connection);
    }
    list_remove(&stream->in_dial);
    yamux_release(&stream->yamux, graceful);
    if (connection && stream->has_borrowed && stream->yamux.last_batch > connection->writer.batches_released)
        connection->must_copy_borrowed = true;
    frame_reader_free(&stream->reader);
    free(stream);
}

void stream_fail(struct stream *stream, enum failure failure, const char *detail)
{
    if (stream->channel)
        channel_fail(stream->channel, failure, detail);
    release(stream, stream->yamux.connection, false);
}

void stream_detach(struct channel *channel, bool graceful)
{
    struct connection *connection = lock(channel->wire);
    release(channel->wire, connection, graceful);
    unlock(connection);
    if (!connection || channel->operation.failure != FAILURE_TIMEOUT)
        return;
    liveness_doubt(connection);
    if (connection->tunnel)
        relayed_retire(connection->tunnel);
}

static enum framing_kind framing_of(const struct channel *channel)
{
    if (channel->kind == HANDLER_CALL || !is_libp2p(channel))
        return channel->kind == HANDLER_CALL ? FRAMING_CALL : FRAMING_MARKED;
    if (strcmp(channel->name, HOP_PROTOCOL) == 0 || strcmp(channel->name, STOP_PROTOCOL) == 0)
        return FRAMING_OPENING;
    return strcmp(channel->name, PING_PROTOCOL) == 0 ? FRAMING_BYTES : FRAMING_DELIMITED;
}

static void attach(struct stream *stream, struct channel *channel)
{
    stream->channel = channel;
    channel->wire = stream;
    stream->reader.kind = framing_of(channel);
    stream->sends_bytes = stream->reader.kind == FRAMING_BYTES;
    stream->yamux.reports_at_once = channel->is_tunnel = stream->reader.kind == FRAMING_OPENING;
    stream->tunnel_window_bytes = CHANNEL_FIRST_WINDOW_BYTES;
    stream->reader.is_callee = channel->inbound;
}

void stream_open(struct channel *channel)
{
    struct stream *stream = NEW(struct stream);
    attach(stream, channel);
    multistream_write(&stream->negotiation, &stream->yamux.outgoing, channel->name);
    dialer_connect(owner_of(channel), stream);
}

static void bind_channel(struct stream *stream, const struct peer_id *caller, const struct peer_id *callee)
{
    stream->channel->link_id = peer_id_hash(peer_id_hash(stream->yamux.id, caller), callee);
    connection_add_user(stream->yamux.connection);
}

// Everything in a tunnel waits in one line, so its window is only as large as its rate needs, and covers what waits
// for delivery too.
static void grant_to_tunnel(struct stream *stream)
{
    size_t waiting_bytes = stream->channel->undelivered_bytes;
    if (!stream->yamux.connection || waiting_bytes + stream->yamux.receive_window > stream->tunnel_window_bytes / 2)
        return;
    int64_t now_ns = world_now_ns(&owner_of(stream->channel)->core.world);
    int64_t round_trip_ns = connection_stats(stream->yamux.connection).round_trip_ns;
    if (now_ns - stream->granted_ns < MAX(GROWTH_ROUND_TRIPS * round_trip_ns, GROWTH_MIN_NS))
        stream->tunnel_window_bytes = MIN(2 * stream->tunnel_window_bytes, CHANNEL_WINDOW_BYTES);
    stream->granted_ns = now_ns;
    yamux_grant(&stream->yamux, stream->tunnel_window_bytes - waiting_bytes);
}

static void grant(struct stream *stream)
{
    const struct channel *channel = stream->channel;
    if (channel->is_tunnel) {
        grant_to_tunnel(stream);
        return;
    }
    // Most calls fit the first window and need no window update. Streams carry bulk data, and get theirs at once.
    bool expects_bulk = channel->kind == HANDLER_STREAM ? !is_libp2p(channel) : stream->yamux.incoming.size > 16 * KIB;
    if (channel_wants_more(channel) && !channel->remote_finished)
        yamux_grant(&stream->yamux, expects_bulk ? CHANNEL_WINDOW_BYTES : CHANNEL_FIRST_WINDOW_BYTES);
}

void stream_start(struct stream *stream, struct connection *connection)
{
    assert(stream->channel);
    struct tunnel *tunnel = connection->tunnel;
    if (tunnel && stream->channel->reader.avoids_relays) {
        channel_fail(stream->channel, FAILURE_UNREACHABLE, "that peer is itself behind a relay");
        return;
    }
    if (tunnel && (relayed_holds(tunnel, stream) || !relayed_admits(tunnel, stream, stream->yamux.outgoing.size)))
        return;
    channel_connected(stream->channel);
    pthread_mutex_lock(&connection->lock);
    yamux_open(connection, &stream->yamux);
    bind_channel(stream, &connection->peer->identity.id, &stream->channel->remote);
    grant(stream);
    pthread_mutex_unlock(&connection->lock);
}

static void write_frame(struct stream *stream, struct frame frame)
{
    struct channel *channel = stream->channel;
    struct rope *output = &stream->yamux.outgoing;
    if (channel->kind == HANDLER_CALL && channel->inbound) {
        framing_write_response(output, stream->reader.call_id, frame);
        stream->yamux.finishing = true;
    } else if (channel->kind == HANDLER_CALL) {
        random_bytes(&owner_of(channel)->random, stream->reader.call_id, sizeof stream->reader.call_id);
        framing_write_request(output, stream->reader.call_id, &channel->remote, channel->name, frame.payload);
    } else if (!is_libp2p(channel)) {
        framing_write_marked(output, frame);
    } else if (frame.kind == FRAME_MESSAGE && frame.payload) {
        if (!stream->sends_bytes)
            delimited_write_length(output, frame.payload->size);
        stream->sends_bytes |= channel->is_tunnel;
        rope_append_payload(output, frame.payload);
    } else {
        stream->yamux.finishing = true;
    }
}

void stream_send(struct channel *channel, enum frame_kind kind, struct payload *payload)
{
    struct stream *stream = channel->wire;
    bool is_answer = stream_holds_answers(stream);
    if (is_answer)
        admission_add_queued(owner_of(channel), frame_weight(payload));
    struct connection *connection = lock(stream);
    stream->has_borrowed |= payload && payload_has_borrowed(payload);
    bool fits = !connection || !connection->tunnel || relayed_admits(connection->tunnel, stream, frame_weight(payload));
    if (fits && !(is_answer && connection && connection->fault))
        write_frame(stream, (struct frame){kind, payload});
    yamux_send(&stream->yamux);
    unlock(connection);
    payload_release(payload);
}

void stream_report_sent(struct yamux_stream *yamux)
{
    struct channel *channel = stream_of(yamux)->channel;
    // `outgoing` includes framing, so at first it is larger than the channel's unsent_bytes.
    if (channel)
        channel_sent(channel, channel->unsent_bytes - MIN(channel->unsent_bytes, yamux->outgoing.size));
}

void stream_resume(struct channel *channel)
{
    struct connection *connection = lock(channel->wire);
    grant(channel->wire);
    unlock(connection);
}

void stream_receive_into(struct channel *channel)
{
    struct stream *stream = channel->wire;
    struct connection *connection = lock(stream);
    frame_reader_set_destination(&stream->reader, channel->destination);
    unlock(connection);
}

struct yamux_stream *stream_accept(void)
{
    struct stream *stream = NEW(struct stream);
    multistream_write_header(&stream->negotiation, &stream->yamux.outgoing);
    return &stream->yamux;
}

static void answer_proposal(struct stream *stream, const char *name)
{
    struct connection *connection = stream->yamux.connection;
    const struct handler *handler = peer_find_handler(&connection->peer->core, span_of_text(name));
    multistream_write(&stream->negotiation, &stream->yamux.outgoing, handler ? name : MULTISTREAM_REFUSAL);
    yamux_send(&stream->yamux);
    if (!handler)
        return;
    stream->negotiated = true;
    attach(stream, channel_inbound(&connection->peer->core, handler, &connection->remote->id));
    // A callee that finishes without a message must not close before this answer has left.
    if (handler->kind == HANDLER_STREAM)
        stream->channel->unsent_bytes = stream->yamux.outgoing.size;
    bind_channel(stream, &connection->remote->id, &connection->peer->identity.id);
}

// Returns false if the stream has been freed.
static bool negotiate(struct stream *stream)
{
    char token[MULTISTREAM_TOKEN_MAX_BYTES];
    while (!stream->negotiated) {
        enum parsed parsed = multistream_read(&stream->negotiation, &stream->yamux.incoming, token);
        if (parsed == PARSED_PARTLY)
            return true;
        if (parsed == PARSED_WHOLE && !stream->channel) {
            answer_proposal(stream, token);
        } else if (parsed == PARSED_WHOLE && strcmp(token, stream->channel->name) == 0) {
            stream->negotiated = true;
        } else if (!stream->channel) {
            // This is most likely the request of a caller that did not wait for our refusal. Send FIN, because a reset
            // could make the caller lose the refusal.
            rope_clear(&stream->yamux.incoming);
            stream->is_discarding = stream->yamux.finishing = true;
            yamux_send(&stream->yamux);
            return true;
        } else {
            stream_fail(stream, parsed == PARSED_WHOLE ? FAILURE_UNSUPPORTED : FAILURE_MALFORMED, NULL);
            return false;
        }
    }
    return true;
}

struct slice stream_destination(struct yamux_stream *yamux)
{
    return frame_reader_destination(&stream_of(yamux)->reader);
}

static void pass_up(struct channel *channel, struct frame frame)
{
    if (frame.kind == FRAME_MESSAGE) {
        channel_receive(channel, frame.payload);
    } else if (frame.kind == FRAME_END) {
        channel_remote_finished(channel);
    } else {
        struct arena arena = {0};
        channel_remote_error(channel, payload_flatten(frame.payload, &arena));
        arena_free(&arena);
        payload_release(frame.payload);
    }
}

bool stream_on_data(struct yamux_stream *yamux, size_t direct_bytes)
{
    struct stream *stream = stream_of(yamux);
    if (stream->is_discarding)
        rope_clear(&yamux->incoming);
    if (!stream->negotiated) // negotiation reads the peer's handlers, so it needs the loop's thread
        return !stream->is_discarding;
    size_t count_before = stream->reader.frames.count;
    frame_reader_read(&stream->reader, &yamux->incoming, direct_bytes);
    yamux->connection->yamux.unreported_bytes += (stream->reader.frames.count - count_before) * MESSAGE_OVERHEAD_BYTES;
    return stream->reader.frames.count || stream->reader.is_malformed;
}

bool stream_report_received(struct yamux_stream *yamux)
{
    struct stream *stream = stream_of(yamux);
    if (!stream->negotiated) {
        if (!negotiate(stream))
            return false;
        if (!stream->negotiated)
            return true;
        stream_on_data(yamux, 0);
    }
    assert(stream->channel);
    for (size_t i = 0; i < stream->reader.frames.count; i++)
        pass_up(stream->channel, stream->reader.frames.items[i]);
    stream->reader.frames.count = 0;
    if (stream->reader.is_malformed) {
        yamux->refusal = REFUSAL_BAD_FRAME;
        admission_record_refusal(&yamux->connection->peer->admission, REFUSAL_BAD_FRAME, &stream->channel->remote);
        stream_fail(stream, FAILURE_MALFORMED, "the peer sent a frame that is malformed or too large");
        return false;
    }
    channel_progress(stream->channel);
    grant(stream);
    return true;
}

bool stream_report_finished(struct yamux_stream *yamux)
{
    struct stream *stream = stream_of(yamux);
    struct channel *channel = stream->channel;
    const char *fault = NULL;
    if (!channel || !stream->negotiated || yamux->incoming.size > 0 || stream->reader.arriving_bytes)
        fault = "the peer closed the stream in mid-message";
    else if (!channel->inbound || is_libp2p(channel))
        channel_remote_finished(channel);
    else if (!channel->finished || channel->unsent_bytes > 0)
        fault = "the caller has gone"; // this is how hivemind cancels
    if (fault)
        stream_fail(stream, FAILURE_DISCONNECTED, fault);
    return !fault;
}

void stream_on_lost(struct yamux_stream *yamux, struct connection *connection, const char *fault, bool unseen)
{
    struct stream *stream = stream_of(yamux);
    struct channel *channel = stream->channel;
    if (channel)
        connection_drop_user(connection);
    if (channel && unseen && !channel->operation.failure && !is_libp2p(channel) && stream->retries++ < RETRIES_MAX) {
        dialer_connect(connection->peer, stream);
        return;
    }
    bool is_complete =
        channel && (channel->inbound ? channel->finished && channel->unsent_bytes == 0 : channel->remote_finished);
    if (channel && !is_complete)
        channel_fail(channel, connection->yamux.remote_refused ? FAILURE_REFUSED : FAILURE_DISCONNECTED, fault);
    release(stream, connection, is_complete);
}
