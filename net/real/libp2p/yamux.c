#include "net/real/libp2p/yamux.h"

#include "base/keyed_hash.h"
#include "net/real/addresses/address_book.h"
#include "net/real/libp2p/connection.h"
#include "net/real/libp2p/stream.h"

#include <stdlib.h>

#define HEADER_BYTES 12
#define DATA_MAX_BYTES (1 * MIB)
// A frame may grow by this much to avoid a small remainder, which would wait behind the other streams' frames.
#define STRETCH_BYTES (1 * KIB)
// A stock mixture of experts opens one stream for each row of a batch.
#define STREAMS_MAX 8192
// A sender that waits for room is woken at the latest when this much has left.
#define SENT_REPORT_BYTES (CHANNEL_WINDOW_BYTES / 4)

enum frame_type {
    TYPE_DATA,
    TYPE_WINDOW,
    TYPE_PING,
    TYPE_GO_AWAY,
};

enum {
    FLAG_SYN = 1,
    FLAG_ACK = 2,
    FLAG_FIN = 4,
    FLAG_RST = 8,
};

void yamux_init(struct yamux *yamux, bool dialed)
{
    *yamux = (struct yamux){.next_id = dialed ? 1 : 2, .direct_read_ended = PTHREAD_COND_INITIALIZER};
    list_init(&yamux->senders);
    list_init(&yamux->changed);
}

bool yamux_can_open(const struct yamux *yamux)
{
    return !yamux->remote_went_away && yamux->next_id < UINT32_MAX - 2;
}

static void write_header(struct connection *connection, enum frame_type type, unsigned flags, uint32_t id,
                         size_t length)
{
    uint8_t header[HEADER_BYTES] = {0, (uint8_t)type};
    write_big_endian(header + 2, 2, flags);
    write_big_endian(header + 4, 4, id);
    write_big_endian(header + 8, 4, length);
    rope_append_copy(&connection->output, span_of(header, sizeof header));
}

// Whichever frame goes first carries the SYN or ACK.
static void write_stream_header(struct yamux_stream *stream, enum frame_type type, unsigned flags, size_t length)
{
    write_header(stream->connection, type, flags | stream->pending_flags, stream->id, length);
    stream->pending_flags = 0;
}

static bool has_id(const void *stream, const void *id)
{
    return ((const struct yamux_stream *)stream)->id == *(const uint32_t *)id;
}

static struct yamux_stream *find(struct yamux *yamux, uint32_t id)
{
    return table_find(&yamux->streams, KEYED_HASH_OF(id), has_id, &id);
}

// Adds the stream to the next report. A change that is not urgent is mere progress, which the idle timeouts need only
// now and then.
static void mark_changed(struct yamux_stream *stream, bool is_urgent)
{
    struct yamux *yamux = &stream->connection->yamux;
    if (!list_is_linked(&stream->in_changed))
        list_append(&yamux->changed, &stream->in_changed);
    yamux->is_urgent |= is_urgent;
}

static void add(struct connection *connection, struct yamux_stream *stream, uint32_t id, uint16_t first_flag)
{
    stream->connection = connection;
    stream->id = id;
    stream->pending_flags = first_flag;
    stream->acknowledged = stream->is_new = first_flag == FLAG_ACK;
    stream->send_window = stream->receive_window = stream->granted_bytes = CHANNEL_FIRST_WINDOW_BYTES;
    table_add(&connection->yamux.streams, KEYED_HASH_OF(id), stream);
}

static void forget(struct yamux_stream *stream)
{
    table_remove(&stream->connection->yamux.streams, KEYED_HASH_OF(stream->id), stream);
    list_remove(&stream->in_senders);
    list_remove(&stream->in_changed);
    stream->connection = NULL;
}

void yamux_open(struct connection *connection, struct yamux_stream *stream)
{
    add(connection, stream, connection->yamux.next_id, FLAG_SYN);
    connection->yamux.next_id += 2;
    yamux_send(stream);
}

static bool has_frame(const struct yamux_stream *stream)
{
    return stream->pending_flags ||
           (stream->outgoing.size ? stream->send_window > 0 : stream->finishing && !stream->finished);
}

void yamux_send(struct yamux_stream *stream)
{
    if (!stream->connection || stream->is_new || stream->is_reset || !has_frame(stream))
        return;
    if (!list_is_linked(&stream->in_senders))
        list_append(&stream->connection->yamux.senders, &stream->in_senders);
    connection_flush(stream->connection);
}

void yamux_write(struct connection *connection, size_t output_bytes)
{
    struct yamux_stream *stream;
    while (connection->output.size + HEADER_BYTES < output_bytes &&
           (stream = LIST_POP(&connection->yamux.senders, struct yamux_stream, in_senders))) {
        size_t room = MIN(output_bytes - connection->output.size - HEADER_BYTES, DATA_MAX_BYTES);
        size_t size = MIN(stream->outgoing.size, stream->send_window);
        size = size > room + STRETCH_BYTES ? room : size;
        // FIN gets a frame of its own. Go's yamux acts on a frame's flags before it stores the data, so its reader
        // would now and then see the end of the stream first.
        stream->finished = stream->finishing && stream->outgoing.size == 0;
        write_stream_header(stream, size ? TYPE_DATA : TYPE_WINDOW, stream->finished ? FLAG_FIN : 0, size);
        if (!stream->acknowledged)
            rope_append_front_of(&stream->unacknowledged, &stream->outgoing, size);
        rope_move(&connection->output, &stream->outgoing, size);
        stream->send_window -= size;
        if (has_frame(stream))
            list_append(&connection->yamux.senders, &stream->in_senders);
        stream->sent_bytes += size;
        // A callee's stream closes once all has left, so that is urgent. A caller's stream waits for the callee.
        bool is_callee = stream->id % 2 != connection->dialed;
        if (size) {
            stream->last_batch = connection->writer.batches_taken + 1;
            mark_changed(stream, stream->reports_at_once || stream->sent_bytes >= SENT_REPORT_BYTES ||
                                     (is_callee && stream->outgoing.size == 0));
        }
    }
}

void yamux_grant(struct yamux_stream *stream, size_t window_bytes)
{
    if (!stream->connection || stream->is_reset || stream->receive_window > window_bytes / 2)
        return;
    write_stream_header(stream, TYPE_WINDOW, 0, window_bytes - stream->receive_window);
    stream->receive_window = stream->granted_bytes = window_bytes;
    connection_flush(stream->connection);
}

void yamux_release(struct yamux_stream *stream, bool graceful)
{
    struct connection *connection = stream->connection;
    if (connection && connection->yamux.direct_read_stream == stream) {
        stream->remote_finished = true; // so that the reader drops what follows, and starts no new direct read
        while (connection->yamux.direct_read_stream == stream)
            pthread_cond_wait(&connection->yamux.direct_read_ended, &connection->lock);
    }
    if (connection && !stream->is_reset && stream->pending_flags != FLAG_SYN && !(graceful && stream->finished)) {
        write_stream_header(stream, TYPE_WINDOW, graceful ? FLAG_FIN : FLAG_RST, stream->refusal);
        // Nobody waits for the FIN with which a caller answers the callee's.
        if (graceful && stream->id % 2 == connection->dialed)
            connection_flush_lazily(connection);
        else
            connection_flush(connection);
    }
    if (connection)
        forget(stream);
    rope_clear(&stream->outgoing);
    rope_clear(&stream->incoming);
    rope_clear(&stream->unacknowledged);
}

void yamux_go_away(struct connection *connection, enum refusal refusal)
{
    write_header(connection, TYPE_GO_AWAY, 0, 0, refusal);
}

// Puts the unacknowledged bytes back in front of `outgoing`, so that the stream can be opened again.
static void rewind_stream(struct yamux_stream *stream)
{
    rope_move(&stream->unacknowledged, &stream->outgoing, stream->outgoing.size);
    rope_move(&stream->outgoing, &stream->unacknowledged, stream->unacknowledged.size);
    stream->finished = false;
}

void yamux_close(struct connection *connection, const char *fault)
{
    struct yamux *yamux = &connection->yamux;
    TABLE_EACH (stream, &yamux->streams, struct yamux_stream) {
        // A peer acknowledges a stream before it acts on it, and frames keep their order.
        bool unseen = stream->pending_flags == FLAG_SYN || (yamux->remote_went_away && !stream->acknowledged);
        list_remove(&stream->in_senders);
        stream->connection = NULL;
        if (unseen)
            rewind_stream(stream);
        stream_on_lost(stream, connection, fault, unseen);
    }
    table_free(&yamux->streams);
    pthread_cond_destroy(&yamux->direct_read_ended);
}

static void accept_stream(struct connection *connection, uint32_t id)
{
    if (id == 0 || id % 2 == connection->dialed || find(&connection->yamux, id)) {
        connection_fail(connection, "the peer opened a yamux stream with a wrong id");
    } else if (connection->yamux.streams.count >= STREAMS_MAX) {
        write_header(connection, TYPE_WINDOW, FLAG_RST, id, REFUSAL_STREAMS);
        connection->yamux.refused_streams++;
        connection->yamux.is_urgent = true;
        connection_flush(connection);
    } else {
        struct yamux_stream *stream = stream_accept();
        add(connection, stream, id, FLAG_ACK);
        connection->yamux.unreported_bytes += STREAM_OVERHEAD_BYTES;
        mark_changed(stream, true);
    }
}

static void end_frame(struct connection *connection)
{
    struct yamux *yamux = &connection->yamux;
    struct yamux_stream *stream =
        yamux->frame_flags & (FLAG_RST | FLAG_FIN) ? find(yamux, yamux->frame_stream_id) : NULL;
    if (!stream || stream->is_reset)
        return;
    if (yamux->frame_flags & FLAG_RST) {
        stream->is_reset = true;
        stream->reset_code = yamux->frame_code;
        list_remove(&stream->in_senders);
    } else {
        stream->has_ended = true;
    }
    stream->remote_finished = true;
    mark_changed(stream, true);
}

static void begin_stream_frame(struct connection *connection, enum frame_type type, uint32_t length)
{
    struct yamux *yamux = &connection->yamux;
    if (yamux->frame_flags & FLAG_SYN)
        accept_stream(connection, yamux->frame_stream_id);
    struct yamux_stream *stream = find(yamux, yamux->frame_stream_id);
    if (stream && !stream->acknowledged) {
        stream->acknowledged = true;
        rope_clear(&stream->unacknowledged);
    }
    if (stream && type == TYPE_WINDOW) {
        stream->send_window = MIN(stream->send_window + length, UINT32_MAX);
        yamux_send(stream);
    } else if (stream && length > stream->receive_window) {
        connection_fail(connection, "the peer sent more than its yamux credit");
    }
    yamux->frame_code = type == TYPE_WINDOW ? length : 0;
    yamux->frame_left_bytes = type == TYPE_DATA ? length : 0;
    if (yamux->frame_left_bytes == 0)
        end_frame(connection);
}

static void read_header(struct connection *connection, struct rope *input)
{
    uint8_t header[HEADER_BYTES];
    rope_drop(input, rope_peek(input, header, sizeof header));
    struct yamux *yamux = &connection->yamux;
    yamux->frame_flags = (uint16_t)read_big_endian(header + 2, 2);
    yamux->frame_stream_id = (uint32_t)read_big_endian(header + 4, 4);
    uint32_t length = (uint32_t)read_big_endian(header + 8, 4);
    if (header[0] != 0 || header[1] > TYPE_GO_AWAY) {
        connection_fail(connection, "the peer sent a malformed yamux frame");
    } else if (header[1] == TYPE_GO_AWAY && refusal_text(length)) {
        yamux->remote_refused = length == REFUSAL_NOT_LISTED;
        connection_fail(connection, refusal_text(length));
    } else if (header[1] == TYPE_GO_AWAY) {
        yamux->remote_went_away = true;
    } else if (header[1] != TYPE_PING) {
        begin_stream_frame(connection, header[1], length);
    } else if (yamux->frame_flags & FLAG_SYN) {
        write_header(connection, TYPE_PING, FLAG_ACK, 0, length);
        connection_flush(connection);
    }
}

// Returns the stream of the current frame, or NULL if the frame's bytes are to be dropped.
static struct yamux_stream *find_receiver(struct yamux *yamux)
{
    struct yamux_stream *stream = find(yamux, yamux->frame_stream_id);
    return stream && !stream->remote_finished ? stream : NULL;
}

// Accounts for `size` bytes that are now in the stream's `incoming`, or in its destination.
static void take_data(struct yamux_stream *stream, size_t size, size_t direct_bytes)
{
    stream->receive_window -= size;
    stream->has_received = true;
    bool needs_report = stream_on_data(stream, direct_bytes);
    bool needs_credit =
        stream->granted_bytes == CHANNEL_FIRST_WINDOW_BYTES || stream->receive_window <= stream->granted_bytes / 2;
    mark_changed(stream, needs_report || needs_credit);
}

static void advance_frame(struct connection *connection, size_t size)
{
    connection->yamux.frame_left_bytes -= (uint32_t)size;
    if (connection->yamux.frame_left_bytes == 0)
        end_frame(connection);
}

static void read_data(struct connection *connection, struct rope *input)
{
    struct yamux_stream *stream = find_receiver(&connection->yamux);
    size_t size = MIN(connection->yamux.frame_left_bytes, input->size);
    if (stream) {
        rope_move(&stream->incoming, input, size);
        take_data(stream, size, 0);
    } else {
        rope_drop(input, size);
    }
    advance_frame(connection, size);
}

struct slice yamux_begin_direct_read(struct connection *connection)
{
    struct yamux *yamux = &connection->yamux;
    if (yamux->frame_left_bytes == 0)
        return (struct slice){0};
    pthread_mutex_lock(&connection->lock);
    struct yamux_stream *stream = find_receiver(yamux);
    struct slice destination = stream ? stream_destination(stream) : (struct slice){0};
    destination.size = MIN(destination.size, yamux->frame_left_bytes);
    yamux->direct_read_stream = destination.size ? stream : NULL;
    pthread_mutex_unlock(&connection->lock);
    return destination;
}

void yamux_end_direct_read(struct connection *connection, size_t size)
{
    struct yamux *yamux = &connection->yamux;
    if (!yamux->direct_read_stream)
        return;
    if (size) {
        take_data(yamux->direct_read_stream, size, size);
        advance_frame(connection, size);
    }
    yamux->direct_read_stream = NULL;
    pthread_cond_signal(&yamux->direct_read_ended);
}

void yamux_read(struct connection *connection, struct rope *input)
{
    struct yamux *yamux = &connection->yamux;
    size_t size_before = input->size;
    while (!connection->fault && input->size >= (yamux->frame_left_bytes ? 1 : HEADER_BYTES)) {
        if (yamux->frame_left_bytes)
            read_data(connection, input);
        else
            read_header(connection, input);
    }
    yamux->unreported_bytes += size_before - input->size;
}

// Reports in the order of cause and effect: what this side has sent, what has come, and how the other side has ended.
static void report_stream(struct connection *connection, struct yamux_stream *stream)
{
    bool has_received = stream->has_received, has_ended = stream->has_ended;
    stream->has_received = stream->has_ended = false;
    if (stream->is_new) {
        stream->is_new = false;
        yamux_send(stream);
    }
    if (stream->sent_bytes)
        stream_report_sent(stream);
    stream->sent_bytes = 0;
    if ((has_received && !stream_report_received(stream)) || (has_ended && !stream_report_finished(stream)) ||
        !stream->is_reset)
        return;
    forget(stream);
    const char *cause = refusal_text(stream->reset_code);
    stream_on_lost(stream, connection, cause ? cause : "the peer reset the stream", false);
}

size_t yamux_report(struct connection *connection)
{
    struct yamux *yamux = &connection->yamux;
    for (struct yamux_stream *stream; (stream = LIST_POP(&yamux->changed, struct yamux_stream, in_changed));)
        report_stream(connection, stream);
    for (; yamux->refused_streams; yamux->refused_streams--)
        admission_record_refusal(&connection->peer->admission, REFUSAL_STREAMS, &connection->remote->id);
    size_t queued_bytes = yamux->unreported_bytes;
    yamux->unreported_bytes = 0;
    yamux->is_urgent = false;
    return queued_bytes;
}
