// yamux: many byte streams with credit over one connection.
//
// Frames are read and written on any I/O thread, which notes the streams that have changed. Only the loop's thread
// opens, reports and releases streams. All of it is under the connection's lock, unless noted.
#pragma once

#include "base/list.h"
#include "base/rope.h"
#include "base/table.h"
#include "net/real/admission.h"

#include <pthread.h>

struct connection;

struct yamux {
    struct table streams;
    struct list senders; // streams with bytes and credit, served in turn
    uint32_t next_id;
    atomic_bool remote_went_away;
    bool remote_refused; // this peer as such, so that another connection would fare no better

    // What the next report will tell.
    struct list changed;
    size_t unreported_bytes; // that count against the limit on queued bytes
    size_t refused_streams;
    bool is_urgent; // somebody may be waiting for it

    // The data frame that is being read. These belong to the reader.
    uint32_t frame_stream_id, frame_left_bytes;
    uint16_t frame_flags;
    uint32_t frame_code; // of a reset

    struct yamux_stream *placing; // the socket is being read into its place, without the lock
    pthread_cond_t has_placed;
};

// yamux's part of a stream. The layer above (stream.h) embeds it and hears of what arrives.
struct yamux_stream {
    struct connection *connection; // NULL until it has one. Only the loop's thread changes it
    uint32_t id;
    struct list in_senders, in_changed;
    struct rope outgoing, incoming;
    struct rope unacknowledged; // sent before the other side accepted the stream, and kept for a retry
    size_t send_window, receive_window;
    size_t granted_bytes; // the receive window after the latest update
    uint64_t last_batch;  // the writer's batch that takes the latest of its data
    uint16_t pending_flags;
    enum refusal refusal; // for its reset
    bool acknowledged, finishing, finished;
    bool is_new; // it has come in and has not been reported, so it is not acknowledged yet
    bool remote_finished, is_reset;
    uint32_t reset_code;
    // Since the latest report.
    bool has_received, has_ended;
    size_t sent_bytes;
};

void yamux_init(struct yamux *yamux, bool dialed);
// Parses what it can of the input.
void yamux_read(struct connection *connection, struct rope *input);
// Without the lock. Gives where the connection's next bytes belong, if they can be read straight there; else empty.
struct slice yamux_begin_placing(struct connection *connection);
// That many were. Until this call, the stream cannot be released.
void yamux_end_placing(struct connection *connection, size_t size);
// Fills the connection's output with frames, up to about that size.
void yamux_write(struct connection *connection, size_t output_bytes);
// Tells the streams' channels what has changed, and gives the bytes that may have been queued since the last report.
size_t yamux_report(struct connection *connection);

// These two are for a connection that is pinned to the loop's thread, and need no lock.
void yamux_go_away(struct connection *connection, enum refusal refusal);
// Tells every stream that the connection is lost.
void yamux_close(struct connection *connection, const char *fault);
// Without the lock.
bool yamux_can_open(const struct yamux *yamux);

void yamux_open(struct connection *connection, struct yamux_stream *stream);
// There is more in `outgoing`, or `finishing` was set: FIN then goes with the last byte.
void yamux_send(struct yamux_stream *stream);
// Tops the other side's credit up to `window_bytes`, once half of that is used.
void yamux_grant(struct yamux_stream *stream, size_t window_bytes);
// Ends the stream with FIN or RST, and drops what is unsent. Later frames for it are ignored. It may give up the lock
// while it waits for a read into the stream's place.
void yamux_release(struct yamux_stream *stream, bool graceful);
