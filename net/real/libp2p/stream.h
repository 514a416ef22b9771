// A call or stream of the seam, carried by a yamux stream: it agrees on the handler's name, then frames messages.
#pragma once

#include "net/core/channel.h"
#include "net/real/libp2p/frame_reader.h"
#include "net/real/libp2p/multistream.h"
#include "net/real/libp2p/yamux.h"

// Once it has a connection, that connection's lock guards it. Only the loop's thread looks at the channel.
struct stream {
    struct yamux_stream yamux;
    struct channel *channel; // NULL until a stream that came in has named its handler
    struct list in_dial;     // while it waits for a connection
    struct multistream negotiation;
    bool negotiated;
    bool is_discarding; // its proposal was refused, and what followed was not another
    bool has_borrowed;  // in some message that it has sent
    uint8_t retries;
    struct frame_reader reader; // once it is negotiated
};

// For the table of `struct world_backend`. They take the lock.
void stream_open(struct channel *channel);
void stream_send(struct channel *channel, enum frame_kind kind, struct payload *payload);
void stream_resume(struct channel *channel);
void stream_receive_into(struct channel *channel);
void stream_detach(struct channel *channel, bool graceful);

// Whether what it has to send are answers that nothing but this peer's limit on queued bytes holds back.
bool stream_holds_answers(const struct stream *stream);

// For the dialer, whose streams have no connection yet. A failed stream is freed.
void stream_start(struct stream *stream, struct connection *connection);
void stream_fail(struct stream *stream, enum failure failure, const char *detail);

// For yamux, on any I/O thread.
struct yamux_stream *stream_accept(void);
// There is more in `incoming`, or that many bytes more in the place. True if the loop's thread has something to do.
bool stream_on_data(struct yamux_stream *yamux, size_t placed_bytes);
// Where the stream's next bytes belong, if they can be read straight there; else empty.
struct slice stream_place(struct yamux_stream *yamux);

// For yamux, on the loop's thread. False means that the stream has been freed.
void stream_report_sent(struct yamux_stream *yamux);
bool stream_report_received(struct yamux_stream *yamux);
bool stream_report_finished(struct yamux_stream *yamux);
// yamux has let go of the stream, which is freed. But if the other side has not seen it, it may be opened again.
void stream_on_lost(struct yamux_stream *yamux, struct connection *connection, const char *fault, bool unseen);
