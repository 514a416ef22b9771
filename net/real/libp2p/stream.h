// Carries one channel (a call or stream of world.h) over one yamux stream. The handler's name is negotiated as a libp2p
// protocol id (libp2p/specs, connections/README.md), and then messages are framed.
//
//   state        what happens
//   -----------  --------------------------------------------------------------------------------------
//   dialing      outbound only: it waits for dialer.h to find a connection
//   negotiating  multistream.h agrees on the name; a caller sends its messages without waiting for that
//   open         messages pass in the formats of framing.h
//   discarding   inbound only: no name was agreed, so input is dropped and FIN is sent
//
// The deadline is the channel's timeout. If the connection is lost before the other side has seen the stream, it is
// retried on another connection, up to 3 times.
#pragma once

#include "net/core/channel.h"
#include "net/real/libp2p/frame_reader.h"
#include "net/real/libp2p/multistream.h"
#include "net/real/libp2p/yamux.h"

// Once a stream has a connection, that connection's lock guards it. Only the loop's thread may touch the channel.
struct stream {
    struct yamux_stream yamux;
    struct channel *channel; // NULL until an inbound stream has named its handler
    struct list in_dial;     // linked while it waits for a connection
    struct multistream negotiation;
    bool negotiated;
    bool is_discarding; // its proposal was refused, and what followed was not another proposal
    bool has_borrowed;  // some message that it has sent refers to borrowed memory
    bool sends_bytes;   // its messages go without their lengths
    uint8_t retries;
    size_t tunnel_window_bytes;
    int64_t granted_ns;         // when a tunnel's window was last topped up
    struct frame_reader reader; // used once it is negotiated
};

// These implement `struct world_backend`. They take the connection's lock themselves.
void stream_open(struct channel *channel);
void stream_send(struct channel *channel, enum frame_kind kind, struct payload *payload);
void stream_resume(struct channel *channel);
void stream_receive_into(struct channel *channel);
void stream_detach(struct channel *channel, bool graceful);

// The connection that a call or stream is on, or NULL.
struct connection *stream_connection(struct real_peer *peer, handle id);
// Whether the stream's outgoing bytes are answers to the other side, which only the limit on queued bytes bounds.
bool stream_holds_answers(const struct stream *stream);

// The dialer calls these for streams that have no connection yet. stream_fail frees the stream.
void stream_start(struct stream *stream, struct connection *connection);
void stream_fail(struct stream *stream, enum failure failure, const char *detail);

// yamux calls the next three, on any I/O thread.
struct yamux_stream *stream_accept(void);
// More bytes are in `incoming`, or `direct_bytes` more in the destination. Returns true if the loop's thread has
// something to do.
bool stream_on_data(struct yamux_stream *yamux, size_t direct_bytes);
// Returns where the stream's next bytes belong if the socket can be read straight there, and else an empty slice.
struct slice stream_destination(struct yamux_stream *yamux);

// yamux calls the rest on the loop's thread. A result of false means that the stream has been freed.
void stream_report_sent(struct yamux_stream *yamux);
bool stream_report_received(struct yamux_stream *yamux);
bool stream_report_finished(struct yamux_stream *yamux);
// yamux has dropped the stream. It is freed, unless the other side has not seen it and it can be retried.
void stream_on_lost(struct yamux_stream *yamux, struct connection *connection, const char *fault, bool unseen);
