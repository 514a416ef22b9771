// yamux, libp2p's stream multiplexer: many byte streams with flow control over one connection. It follows libp2p/specs,
// yamux/README.md. A frame has a 12-byte header, and is DATA, WINDOW (more credit), PING or GO_AWAY.
//
//   a stream's state  entered by                   meaning
//   ----------------  ---------------------------  -------------------------------------------------------------
//   opened            SYN on its first frame       the opener may send at once, and keeps the bytes for a retry
//   acknowledged      ACK on the first frame back  the other side has seen it, so it is never retried
//   half closed       FIN                          that side sends no more; the stream is over after both FINs
//   reset             RST                          it is over at once; the length field may hold an enum refusal
//
// Each side of a stream starts with 256 KiB of credit. After GO_AWAY no stream is opened. Pings are answered, and never
// sent. yamux has no deadlines of its own: the channel and the connection have them.
//
// Frames are read and written on any I/O thread, which marks the streams that have changed. Only the loop's thread
// opens, reports and releases streams. Every function needs the connection's lock, unless noted.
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
    bool remote_refused; // the other side does not allow this peer, so another connection would fare no better

    // What the next yamux_report will pass on.
    struct list changed;
    size_t unreported_bytes; // these count against the limit on queued bytes
    size_t refused_streams;
    bool is_urgent; // protocol code may be waiting for the report

    // The data frame that is being read. Only the reading half uses these fields.
    uint32_t frame_stream_id, frame_left_bytes;
    uint16_t frame_flags;
    uint32_t frame_code; // the refusal code of a reset

    // The stream whose destination the socket is being read into without the lock, or NULL.
    struct yamux_stream *direct_read_stream;
    pthread_cond_t direct_read_ended;
};

// yamux's part of a stream. `struct stream` (stream.h) embeds it, and is called when something arrives.
struct yamux_stream {
    struct connection *connection; // NULL until it has one. Only the loop's thread changes it
    uint32_t id;
    struct list in_senders, in_changed;
    struct rope outgoing, incoming;
    struct rope unacknowledged; // sent before the other side accepted the stream, and kept for a retry
    size_t send_window, receive_window;
    size_t granted_bytes; // the receive window after the latest update
    uint64_t last_batch;  // the number of the writer's batch that holds its latest data
    uint16_t pending_flags;
    enum refusal refusal; // the code to send if it is reset
    bool acknowledged, finishing, finished;
    bool is_new; // inbound and not reported yet, so no ACK has been sent
    bool remote_finished, is_reset;
    bool reports_at_once; // its sender queues little, and must hear whenever some has left
    uint32_t reset_code;
    // What has happened since the last report.
    bool has_received, has_ended;
    size_t sent_bytes;
};

void yamux_init(struct yamux *yamux, bool dialed);
// Parses what it can of the input.
void yamux_read(struct connection *connection, struct rope *input);
// Call this without the lock. Returns where the connection's next bytes belong if the socket can be read straight into
// a stream's destination, and else an empty slice.
struct slice yamux_begin_direct_read(struct connection *connection);
// Ends the direct read, which brought `size` bytes. Until this call, the stream cannot be released.
void yamux_end_direct_read(struct connection *connection, size_t size);
// Appends frames to the connection's output until that holds about `output_bytes`.
void yamux_write(struct connection *connection, size_t output_bytes);
// Passes what has changed on to the streams' channels. Returns how many bytes may have been queued since the last call.
size_t yamux_report(struct connection *connection);

// These two are for a connection that is pinned to the loop's thread, and need no lock.
void yamux_go_away(struct connection *connection, enum refusal refusal);
// Tells every stream that the connection is lost.
void yamux_close(struct connection *connection, const char *fault);
// This needs no lock.
bool yamux_can_open(const struct yamux *yamux);

void yamux_open(struct connection *connection, struct yamux_stream *stream);
// Call this after adding to `outgoing` or setting `finishing`. In the second case, FIN follows the last byte.
void yamux_send(struct yamux_stream *stream);
// Tops the other side's credit up to `window_bytes`, once half of that is used.
void yamux_grant(struct yamux_stream *stream, size_t window_bytes);
// Ends the stream with FIN or RST, and drops what is unsent. Later frames for it are ignored. It may release the lock
// for a while, to wait for a direct read into the stream's destination.
void yamux_release(struct yamux_stream *stream, bool graceful);
